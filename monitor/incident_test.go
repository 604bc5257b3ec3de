package monitor

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestThresholdsApplyToRaisingAndClearing(t *testing.T) {
	// One character per run: . is ok, w warning, c critical. Raising takes 3, clearing 2.
	for _, tc := range []struct{ results, levels, notices string }{
		{"cc.cc.c.", "........", ""},
		{"ccc.c.c..", "..cccccc.", "alarm web critical, recovery web ok"},
		{"wcwcc..", "..wwww.", "alarm web warning, recovery web ok"},
		{"wwwcccww..", "..wwwccww.", "alarm web warning, change web critical, change web warning, recovery web ok"},
		{"cccw..", "..ccw.", "alarm web critical, recovery web ok"},
	} {
		web, receiver := new(fakeProbe), new(fakeAction)
		setResult := func(i int) { web.setLevel(Level(strings.IndexByte(".wc", tc.results[i%len(tc.results)]))) }
		setResult(0)
		runWithVirtualTime(t, newConfig(receiver, Check{Name: "web", Probe: web}), func(f fixture) {
			levels := ""
			f.advanceTime(0)
			for i := range tc.results {
				setResult(i)
				if i > 0 {
					f.advanceTime(30 * time.Second)
				}
				levels += string(".wc"[toLevel(f.env.checksByName["web"].Incident.severity())])
			}
			assert.Equal(t, tc.levels, levels, tc.results)
		})
		assert.Equal(t, tc.notices, receiver.takeSummary(), tc.results)
		ids := map[string]bool{}
		for _, n := range receiver.notices {
			assert.Equal(t, receiver.notices[0].Incident, n.Incident)
			assert.Equal(t, "it is "+n.Level.String(), n.Cause)
			ids[n.ID] = true
		}
		assert.Len(t, ids, len(receiver.notices))
	}
}

func TestAckStopsRemindersUntilEscalation(t *testing.T) {
	web, receiver := new(fakeProbe), new(fakeAction)
	web.setLevel(Warning)
	c := newImmediateCheck("web", web)
	c.Remind = 10 * time.Minute
	runWithVirtualTime(t, newConfig(receiver, c), func(f fixture) {
		f.advanceTime(25 * time.Minute)
		assert.Equal(t, "alarm web warning, reminder web warning, reminder web warning", receiver.takeSummary())
		assert.Equal(t, 1, f.ackIncidents("web"))
		f.advanceTime(time.Hour)
		assert.Empty(t, receiver.takeSummary())
		assert.Equal(t, []string{"acknowledged by ann (on it)"}, f.getCheckStatus("web").Remarks())
		web.setLevel(Critical)
		f.advanceTime(11 * time.Minute)
		assert.Equal(t, "change web critical, reminder web critical", receiver.takeSummary())
	})
}

func TestSilenceSuppressesAlarmsButNotRecoveries(t *testing.T) {
	notified, transient, persistent, receiver := newCriticalProbe(), new(fakeProbe), new(fakeProbe), new(fakeAction)
	runWithVirtualTime(t, newConfig(receiver, newImmediateCheck("db-notified", notified), newImmediateCheck("db-transient", transient), newImmediateCheck("db-persistent", persistent)), func(f fixture) {
		f.advanceTime(10 * time.Second)
		assert.Equal(t, "alarm db-notified critical", receiver.takeSummary())
		assert.Equal(t, 3, f.silenceChecks("db-*", time.Hour))
		transient.setLevel(Critical)
		persistent.setLevel(Critical)
		f.advanceTime(10 * time.Minute)
		assert.Equal(t, []string{"silenced until 01:00:10 by ann"}, f.getCheckStatus("db-transient").Remarks())
		notified.setLevel(OK)
		transient.setLevel(OK)
		f.advanceTime(49 * time.Minute)
		assert.Equal(t, "recovery db-notified ok", receiver.takeSummary())
		f.advanceTime(2 * time.Minute)
		assert.Equal(t, "alarm db-persistent critical", receiver.takeSummary())
	})
}

func TestLongPeriodCheckAlarmsWithinAMinuteOfItsSilenceEnding(t *testing.T) {
	daily, receiver := new(fakeProbe), new(fakeAction)
	c := newImmediateCheck("daily", daily)
	c.Every = 24 * time.Hour
	runWithVirtualTime(t, newConfig(receiver, c), func(f fixture) {
		f.advanceTime(time.Hour)
		f.silenceChecks("daily", 72*time.Hour)
		daily.setLevel(Critical)
		f.advanceTime(24 * time.Hour)
		assert.Empty(t, receiver.takeSummary())
		f.silenceChecks("daily", 0)
		f.advanceTime(time.Minute)
		assert.Equal(t, "alarm daily critical", receiver.takeSummary())
	})
}

func TestOneOutageSendsOneAlarm(t *testing.T) {
	// The children detect the outage first, because their parent's period is 10 times theirs.
	network, router, receiver := new(fakeProbe), new(fakeProbe), new(fakeAction)
	cfg := newConfig(receiver, Check{Name: "router", Probe: router, Every: 5 * time.Minute})
	for i := range 50 {
		cfg.Checks = append(cfg.Checks, Check{Name: fmt.Sprint("host", i), Probe: network, DependsOn: []string{"router"}})
	}
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Minute)
		network.setLevel(Critical)
		router.setLevel(Critical)
		f.advanceTime(15 * time.Minute)
		assert.Equal(t, "alarm router critical", receiver.takeSummary())
		host := f.getCheckStatus("host7")
		assert.Equal(t, "router is down", host.Held)
		assert.EqualValues(t, 32, host.Runs)

		router.setLevel(OK)
		for f.env.checksByName["router"].Incident != nil {
			f.advanceTime(time.Second)
		}
		f.advanceTime(35 * time.Second) // The hosts recover later than the router.
		network.setLevel(OK)
		f.advanceTime(5 * time.Minute)
		assert.Equal(t, "recovery router ok", receiver.takeSummary())
	})
}

func TestChildAlarmsWhileItsParentPasses(t *testing.T) {
	db, web, receiver := new(fakeProbe), new(fakeProbe), new(fakeAction)
	parent, child := newImmediateCheck("db", db), newImmediateCheck("web", web)
	parent.Every, child.DependsOn = 10*time.Minute, []string{"db"}
	runWithVirtualTime(t, newConfig(receiver, parent, child), func(f fixture) {
		f.advanceTime(10 * time.Second)
		web.setLevel(Critical)
		f.advanceTime(time.Minute)
		assert.Equal(t, "alarm web critical", receiver.takeSummary(), "at once, after a recheck of db")
		web.setLevel(OK)
		f.advanceTime(time.Minute)
		db.setLevel(Critical)
		web.setLevel(Critical)
		f.advanceTime(time.Minute)
		assert.Equal(t, "recovery web ok, alarm db critical", receiver.takeSummary())
		db.setLevel(OK)
		f.advanceTime(10 * time.Minute)
		assert.Equal(t, "recovery db ok, alarm web critical", receiver.takeSummary())
	})
}

func TestTransientFailureOfALongPeriodParentDoesNotSuppressItsChild(t *testing.T) {
	db, web, receiver := newCriticalProbe(), newCriticalProbe(), new(fakeAction)
	child := newImmediateCheck("web", web)
	child.DependsOn = []string{"db"}
	runWithVirtualTime(t, newConfig(receiver, Check{Name: "db", Probe: db, Every: 24 * time.Hour}, child), func(f fixture) {
		f.advanceTime(10 * time.Second)
		assert.Empty(t, receiver.takeSummary())
		db.setLevel(OK)
		f.advanceTime(time.Minute)
		assert.Equal(t, "alarm web critical", receiver.takeSummary())
	})
}

func TestLongPeriodChildAlarmsSoonAfterItsParentRecovers(t *testing.T) {
	for _, parentEvery := range []time.Duration{time.Minute, 24 * time.Hour} { // a confirmed outage; a transient failure
		db, receiver := newCriticalProbe(), new(fakeAction)
		parent, child := Check{Name: "db", Probe: db, Every: parentEvery}, newImmediateCheck("backup", newCriticalProbe())
		child.Every, child.DependsOn = 24*time.Hour, []string{"db"}
		if parentEvery == time.Minute {
			parent.RaiseAfter = 1
		}
		runWithVirtualTime(t, newConfig(receiver, parent, child), func(f fixture) {
			f.advanceTime(10 * time.Second)
			assert.NotContains(t, receiver.takeSummary(), "backup")
			db.setLevel(OK)
			f.advanceTime(5 * time.Minute)
			assert.Contains(t, receiver.takeSummary(), "alarm backup critical", parentEvery)
		})
	}
}

func TestHeartbeatsObeyMaintenanceAndReminders(t *testing.T) {
	receiver := new(fakeAction)
	cfg := newConfig(receiver, Check{Name: "nightly/übung", Probe: Heartbeat{10 * time.Minute, "sesame"}, Remind: 20 * time.Minute})
	runWithVirtualTime(t, cfg, func(f fixture) {
		cfg.Maintenance = []Window{{From: f.env.c.Now().UTC().Format("15:04"), Zone: "UTC", For: time.Hour, Checks: []string{"night*"}}}
		f.reloadConfig(cfg)
		f.advanceTime(58 * time.Minute)
		assert.Empty(t, receiver.takeSummary())
		assert.Equal(t, "in maintenance", f.getCheckStatus("nightly/übung").Held)
		f.advanceTime(25 * time.Minute)
		assert.Equal(t, "alarm nightly/übung critical, reminder nightly/übung critical", receiver.takeSummary())

		const path = "/heartbeat/nightly/%C3%BCbung"
		for _, target := range []string{path, path + "?token=wrong", "/heartbeat/other?token=", "/heartbeat/other?token=sesame"} {
			assert.Equal(t, http.StatusUnauthorized, f.sendRequest("POST", target).Code, target)
		}
		f.advanceTime(0)
		assert.Empty(t, receiver.takeSummary())
		assert.Equal(t, http.StatusNoContent, f.sendRequest("POST", path, "Authorization", "bearer sesame").Code)
		f.advanceTime(0)
		assert.Equal(t, "recovery nightly/übung ok", receiver.takeSummary())
		f.advanceTime(9 * time.Minute)
		assert.Equal(t, http.StatusNoContent, f.sendRequest("GET", path+"?token=sesame").Code)
		f.advanceTime(9 * time.Minute)
		assert.Empty(t, receiver.takeSummary())
	})
}

func TestBurstOfExceptionsIsOneIncident(t *testing.T) {
	receiver := new(fakeAction)
	runWithVirtualTime(t, newConfig(receiver, Check{Name: "app", Probe: Exceptions{}}), func(f fixture) {
		f.advanceTime(time.Second)
		assert.NoError(t, f.Report("app", errors.New("first")))
		f.advanceTime(0)
		assert.Equal(t, "alarm app critical", receiver.takeSummary(), "without waiting for the schedule")
		assert.Equal(t, "first", receiver.notices[0].Cause)
		for range 999 {
			assert.NoError(t, f.Report("app", errors.New("again")))
		}
		f.advanceTime(4 * time.Minute)
		assert.Equal(t, "1000 exceptions; the last: again", f.getCheckStatus("app").Cause)
		f.advanceTime(2 * time.Minute)
		assert.Equal(t, "recovery app ok", receiver.takeSummary())
		assert.ErrorIs(t, f.Report("nope", errors.New("lost")), ErrNoCheck)
	})
}

func TestRemedyHasACooldownAndAnAttemptLimit(t *testing.T) {
	web, receiver, remedyAction := newCriticalProbe(), new(fakeAction), new(fakeAction)
	c := newImmediateCheck("web", web)
	c.Remedy = &Remedy{Action: remedyAction, Cooldown: 10 * time.Minute, Attempts: 2}
	runWithVirtualTime(t, newConfig(receiver, c), func(f fixture) {
		f.advanceTime(9 * time.Minute)
		assert.Len(t, remedyAction.notices, 1)
		web.setLevel(OK)
		f.advanceTime(time.Hour)
		web.setLevel(Critical) // After the flap window, a new incident starts with zero attempts.
		f.advanceTime(time.Hour)
		assert.Equal(t, "alarm web critical, remedy web critical, recovery web ok, alarm web critical, remedy web critical, remedy web critical", receiver.takeSummary())
		require.Len(t, remedyAction.notices, 3)
		assert.Equal(t, 10*time.Minute, remedyAction.notices[2].Time.Sub(remedyAction.notices[1].Time))
		assert.Equal(t, "attempt 2 of 2 ran", receiver.notices[5].Cause)
	})
}

func TestRemedyDoesNotRunWhileWarningAcknowledgedOrSuppressed(t *testing.T) {
	web, remedyAction := new(fakeProbe), new(fakeAction)
	web.setLevel(Warning)
	c := newImmediateCheck("web", web)
	c.Remedy = &Remedy{Action: remedyAction}
	runWithVirtualTime(t, newConfig(new(fakeAction), c), func(f fixture) {
		f.advanceTime(10 * time.Minute)
		f.silenceChecks("web", 10*time.Minute)
		web.setLevel(Critical)
		f.advanceTime(5 * time.Minute)
		f.ackIncidents("web")
		f.advanceTime(time.Hour)
		assert.Empty(t, remedyAction.takeSummary())
	})
}

func TestRemedyWaitsForAResultThatBeganAfterIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The probe and the remedy block until the test sends on these channels.
		probeStart, probeEnd, remedyEnd := make(chan bool), make(chan bool), make(chan bool)
		receiver := make(chan Notice, 10)
		waitForRelease := func(ctx context.Context, ch chan bool) {
			select {
			case <-ch:
			case <-ctx.Done():
			}
		}
		m := startMonitor(t, Config{Notify: []Destination{{Action: newChannelAction(receiver)}}, Checks: []Check{{
			Name: "web", Every: time.Hour, Timeout: time.Hour, RaiseAfter: 1,
			Probe: Func(func(ctx context.Context) error {
				waitForRelease(ctx, probeStart)
				waitForRelease(ctx, probeEnd)
				return errors.New("down")
			}),
			Remedy: &Remedy{Cooldown: 1, Action: ActionFunc(func(ctx context.Context, _ Notice) error { waitForRelease(ctx, remedyEnd); return nil })},
		}}})
		attempts := make(chan int)
		recheckWeb := func() {
			s, err := m.Recheck(t.Context(), "web")
			assert.NoError(t, err)
			attempts <- s.Incident.Attempts
		}
		probeStart <- true
		probeEnd <- true
		assert.Equal(t, Alarm, (<-receiver).Kind)
		synctest.Wait()
		go recheckWeb()
		probeStart <- true // begins while the remedy runs
		remedyEnd <- true
		assert.Equal(t, Remedied, (<-receiver).Kind)
		time.Sleep(time.Second) // The cooldown is over.
		probeEnd <- true
		assert.Equal(t, 1, <-attempts)
		go recheckWeb()
		probeStart <- true
		probeEnd <- true
		<-attempts
		remedyEnd <- true
		assert.Equal(t, "attempt 2 of 3 ran", (<-receiver).Cause)
	})
}

func TestFlappingCheckKeepsOneIncident(t *testing.T) {
	for _, tc := range []struct {
		pattern string
		clear   int
		notices string
	}{
		{"cc.", 2, "alarm web critical"},
		{"cc.", 1, "alarm web critical"},
		{"c.", 2, "alarm web critical"},
		{"c..", 2, ""},
		{"cc.......", 2, ""},
		{"cccc....", 2, "alarm web critical, recovery web ok, alarm web critical"},
		{"cccwww", 2, "alarm web critical, change web warning, change web critical"},
	} {
		receiver, remedyAction := new(fakeAction), new(fakeAction)
		c := Check{Name: "web", Probe: newCyclicProbe(tc.pattern), ClearAfter: tc.clear, Remedy: &Remedy{Action: remedyAction, Cooldown: 1}}
		runWithVirtualTime(t, newConfig(receiver, c), func(f fixture) { f.advanceTime(3 * time.Hour) })
		assert.Equal(t, tc.notices, strings.ReplaceAll(receiver.takeSummary(), ", remedy web critical", ""), tc.pattern)
		assert.LessOrEqual(t, len(remedyAction.notices), 3, tc.pattern)
	}
}

func TestRandomFailuresOfTwoInThreeAlarmAtMostTwice(t *testing.T) {
	for seed := range uint64(10) {
		random, receiver := rand.New(rand.NewPCG(seed, 0)), new(fakeAction)
		probe := probeFunc(func(context.Context) Result {
			return []Level{OK, Critical, Critical}[random.IntN(3)].Resultf("by chance")
		})
		runWithVirtualTime(t, newConfig(receiver, Check{Name: "web", Probe: probe}), func(f fixture) { f.advanceTime(3 * time.Hour) })
		assert.Regexp(t, "^(alarm web critical, recovery web ok, )?alarm web critical$", receiver.takeSummary(), seed)
	}
}

func TestFlappingIncidentInheritsTheAckAndClosesAfterTheFlapWindow(t *testing.T) {
	web, receiver := newCriticalProbe(), new(fakeAction)
	runWithVirtualTime(t, newConfig(receiver, Check{Name: "web", Probe: web, Remind: 5 * time.Minute}), func(f fixture) {
		f.advanceTime(2 * time.Minute)
		f.ackIncidents("web")
		for range 10 {
			web.setLevel(OK)
			f.advanceTime(3 * time.Minute)
			web.setLevel(Critical)
			f.advanceTime(3 * time.Minute)
		}
		assert.Equal(t, "alarm web critical, recovery web ok, alarm web critical", receiver.takeSummary())
		assert.Equal(t, "CRITICAL: web on here, flapping", receiver.notices[2].Title())
		web.setLevel(OK)
		f.advanceTime(9 * time.Minute)
		assert.Equal(t, []string{"flapping, and passing now", "last failure: it is critical", "acknowledged by ann (on it)"}, f.getCheckStatus("web").Remarks())
		f.advanceTime(time.Minute)
		assert.Equal(t, "recovery web ok", receiver.takeSummary())
		f.advanceTime(time.Minute)
		assert.Empty(t, f.snapshotState().Checks, "a stable check has no persistent state")
	})
}

func TestLongPeriodCheckIsConfirmedInAMinute(t *testing.T) {
	daily, receiver := newCriticalProbe(), new(fakeAction)
	runWithVirtualTime(t, newConfig(receiver, Check{Name: "daily", Probe: daily, Every: day}), func(f fixture) {
		f.advanceTime(time.Minute)
		assert.Equal(t, "alarm daily critical", receiver.takeSummary())
		daily.setLevel(OK)
		f.advanceTime(day)
		assert.Equal(t, "recovery daily ok", receiver.takeSummary())
		f.advanceTime(time.Hour)
		assert.EqualValues(t, 5, f.getCheckStatus("daily").Runs, "there are no other extra runs")
	})
}

func TestCountOfFailuresSurvivesACrash(t *testing.T) {
	receiver := new(fakeAction)
	cfg := withStateFile(t, newConfig(receiver, Check{Name: "daily", Probe: newCriticalProbe(), Every: day}))
	for _, expected := range []string{"", "", "alarm daily critical"} {
		var stateAtCrash []byte
		runWithVirtualTime(t, cfg, func(f fixture) {
			f.advanceTime(2 * time.Second)
			stateAtCrash, _ = os.ReadFile(cfg.State)
		})
		require.NoError(t, os.WriteFile(cfg.State, stateAtCrash, 0o600))
		assert.Equal(t, expected, receiver.takeSummary())
	}
}

func TestChildIsSuppressedOnlyForDestinationsOfItsParent(t *testing.T) {
	var all, web, edge fakeAction
	cfg := Config{
		Checks: []Check{newImmediateCheck("router", newCriticalProbe()), newChildCheck("db", newCriticalProbe(), "router"), newChildCheck("web", newCriticalProbe(), "db")},
		Notify: []Destination{{Action: &all}, {Action: &web, Checks: []string{"web"}}, {Action: &edge, Checks: []string{"router", "web"}}},
	}
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(10 * time.Minute)
		assert.Equal(t, "alarm router critical", all.takeSummary())
		assert.Equal(t, "alarm router critical", edge.takeSummary(), "a destination that gets the root cause's alarm gets no other")
		assert.Equal(t, "alarm web critical", web.takeSummary())
		assert.Equal(t, []string{"root cause: router"}, f.getCheckStatus("web").Remarks())
	})
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.silenceChecks("db", time.Hour)
		f.advanceTime(59 * time.Minute)
		assert.Empty(t, web.takeSummary(), "a silenced parent suppresses its child")
		f.advanceTime(2 * time.Minute)
		assert.Equal(t, "alarm web critical", web.takeSummary())
	})
}

func TestFlappingParentDoesNotSuppressItsChild(t *testing.T) {
	for _, pattern := range []string{"cc.", "cccc...", "ccccc."} {
		db, web, receiver := newCyclicProbe(pattern), new(fakeProbe), new(fakeAction)
		runWithVirtualTime(t, newConfig(receiver, Check{Name: "db", Probe: db}, Check{Name: "web", Probe: web, Every: 90 * time.Second, DependsOn: []string{"db"}}), func(f fixture) {
			f.advanceTime(time.Hour)
			assert.True(t, f.getCheckStatus("db").Incident.Flapping, pattern)
			receiver.takeSummary()
			web.setLevel(Critical)
			f.advanceTime(10 * time.Minute)
			assert.Equal(t, "alarm web critical", receiver.takeSummary(), pattern)
		})
	}
}

func TestChildrenCauseNoExtraRunsOfAFlappingParentThatIsDown(t *testing.T) {
	network, receiver := newCriticalProbe(), new(fakeAction)
	cfg := newConfig(receiver, newImmediateCheck("router", network))
	for i := range 20 {
		cfg.Checks = append(cfg.Checks, newChildCheck(fmt.Sprint("host", i), network, "router"))
	}
	runWithVirtualTime(t, cfg, func(f fixture) {
		for _, level := range []Level{OK, Critical} {
			f.advanceTime(3*time.Minute - 10*time.Second)
			network.setLevel(level)
		}
		f.advanceTime(3 * time.Minute)
		runs := f.getCheckStatus("router").Runs
		f.advanceTime(time.Hour)
		assert.Equal(t, runs+60, f.getCheckStatus("router").Runs)
		assert.Equal(t, "alarm router critical, recovery router ok, alarm router critical", receiver.takeSummary())
	})
}

func TestAdvisorySuppressesNothingAndEscalatesToAnOutage(t *testing.T) {
	site, receiver, remedyAction := &fakeProbe{result: Result{Level: Critical, Cause: "the certificate expires", Advisory: true}}, new(fakeAction), new(fakeAction)
	parent := newImmediateCheck("site", site)
	parent.Remedy = &Remedy{Action: remedyAction}
	runWithVirtualTime(t, newConfig(receiver, parent, newChildCheck("web", newCriticalProbe(), "site")), func(f fixture) {
		f.advanceTime(10 * time.Minute)
		assert.Equal(t, "alarm site critical, alarm web critical", receiver.takeSummary())
		assert.Empty(t, remedyAction.takeSummary())
		assert.Zero(t, f.queryHistory(HistoryQuery{Check: "site"}).Uptime.Day.Down)
		f.ackIncidents("site")
		site.setLevel(Critical)
		f.advanceTime(time.Minute)
		assert.Equal(t, "change site critical, remedy site critical", receiver.takeSummary())
	})
}

func TestLongPeriodParentIsRecheckedWhileItSuppressesAChild(t *testing.T) {
	db, web, receiver := newCriticalProbe(), new(fakeProbe), new(fakeAction)
	runWithVirtualTime(t, newConfig(receiver, Check{Name: "db", Probe: db, Every: day}, newChildCheck("web", web, "db")), func(f fixture) {
		f.advanceTime(time.Hour)
		assert.Equal(t, "alarm db critical", receiver.takeSummary())
		assert.EqualValues(t, 3, f.getCheckStatus("db").Runs, "a parent that suppresses no alarm has no extra runs")
		db.setLevel(OK)
		web.setLevel(Critical)
		f.advanceTime(5 * time.Minute)
		assert.Equal(t, "recovery db ok, alarm web critical", receiver.takeSummary())
	})
}

func TestFailureIsConfirmedAfterARestartRegardlessOfStaggering(t *testing.T) {
	receiver := new(fakeAction)
	cfg := withStateFile(t, newConfig(receiver, Check{Name: "daily", Probe: newCriticalProbe(), Every: day}))
	runWithVirtualTime(t, cfg, func(f fixture) { f.advanceTime(2 * time.Second) })
	for i := range 300 { // Their first runs are 1 s apart.
		cfg.Checks = slices.Insert(cfg.Checks, i, Check{Name: fmt.Sprint(i), Probe: new(fakeProbe), Every: day})
	}
	runWithVirtualTime(t, cfg, func(f fixture) { f.advanceTime(time.Minute) })
	assert.Equal(t, "alarm daily critical", receiver.takeSummary())
}

func TestTimelineRecordsChangedCausesAndEndedSilences(t *testing.T) {
	web := &fakeProbe{result: Critical.Resultf("status 503 after 980 ms")}
	runWithVirtualTime(t, Config{Checks: []Check{newImmediateCheck("web", web)}}, func(f fixture) {
		f.advanceTime(0)
		for _, cause := range []string{"status 503 after 1.2 s", "status 500 after 1.2 s", "dial 10.0.0.1:40001: refused", "dial 10.0.0.1:40002: refused"} {
			web.result.Cause = cause
			f.advanceTime(time.Minute)
		}
		f.silenceChecks("web", 0) // There is no silence to lift.
		f.silenceChecks("web", time.Hour)
		f.silenceChecks("web", 0)
		f.silenceChecks("web", 30*time.Second)
		f.advanceTime(time.Minute)
		assert.Equal(t, []string{
			"00:00:00 critical: status 503 after 980 ms", "00:02:00 cause changed: status 500 after 1.2 s", "00:03:00 cause changed: dial 10.0.0.1:40001: refused",
			"00:04:00 silenced: for 60m by ann", "00:04:00 silence lifted: by ann", "00:04:00 silenced: for 30s by ann", "00:05:00 silence ended: ",
		}, formatTimeline(f.queryHistory(HistoryQuery{}).Incidents[0]))
		for i := range 2 * maxTimelineEvents {
			web.result.Cause = []string{"refused", "reset"}[i%2]
			f.advanceTime(time.Minute)
		}
		assert.Len(t, f.queryHistory(HistoryQuery{}).Incidents[0].Timeline, 5+maxCauseEvents)
	})
}
