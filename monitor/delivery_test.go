package monitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/monitor/internal/delivery"
)

func TestNoticesAreRetriedInOrderPerDestination(t *testing.T) {
	web, reachable, unreachable := newCriticalProbe(), new(fakeAction), &fakeAction{down: true}
	c := newImmediateCheck("web", web)
	c.Remind = 4 * time.Minute
	cfg := newConfig(reachable, c)
	cfg.Notify = append(cfg.Notify, Destination{Action: unreachable})
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(5 * time.Minute)
		web.setLevel(OK)
		f.advanceTime(time.Hour)
		assert.Equal(t, "alarm web critical, reminder web critical, recovery web ok", reachable.takeSummary())
		assert.Equal(t, []string{"cannot deliver to fakeaction-2 (2 waiting): unreachable"}, f.buildStatus(Query{}).Faults)
		unreachable.setDown(false)
		f.advanceTime(delivery.MaxBackoff)
		assert.Equal(t, "alarm web critical, recovery web ok", unreachable.takeSummary())
		assert.Empty(t, f.buildStatus(Query{}).Faults)
	})
}

func TestDestinationsGetOnlyWhatIsRoutedToThem(t *testing.T) {
	db, pager := new(fakeProbe), new(fakeAction)
	db.setLevel(Warning)
	cfg := Config{Checks: []Check{newImmediateCheck("db1", db), newImmediateCheck("web", newCriticalProbe())},
		Notify: []Destination{{Action: pager, MinLevel: Critical, Checks: []string{"db*"}}}}
	runWithVirtualTime(t, cfg, func(f fixture) {
		for _, l := range []Level{Warning, Critical, Warning, OK} {
			db.setLevel(l)
			f.advanceTime(time.Minute)
		}
		assert.Equal(t, "alarm db1 critical, change db1 warning, recovery db1 ok", pager.takeSummary())
	})
}

func TestFullOutboxDefersAlarmsAndKeepsRecoveries(t *testing.T) {
	early, late, receiver := newCriticalProbe(), new(fakeProbe), &fakeAction{down: true}
	runWithVirtualTime(t, newConfig(receiver, newImmediateCheck("early", early), newImmediateCheck("late", late)), func(f fixture) {
		f.advanceTime(10 * time.Second)
		queue := f.notifier.outboxes[0].queue
		queue.Restore(delivery.State[queuedNotice]{Pending: slices.Repeat(queue.Snapshot().Pending, delivery.MaxPending)})
		early.setLevel(OK)
		late.setLevel(Critical)
		f.advanceTime(5 * time.Minute)
		pending := queue.Snapshot().Pending
		require.Len(t, pending, delivery.MaxPending+1)
		queue.Restore(delivery.State[queuedNotice]{Pending: pending[delivery.MaxPending-1:]})
		receiver.setDown(false)
		f.advanceTime(2 * time.Minute)
		assert.Equal(t, "alarm late critical, alarm early critical, recovery early ok", receiver.takeSummary())
	})
}

type fakeRefresher struct {
	fakeAction
	refreshes fakeAction
}

func (r *fakeRefresher) Refresh(ctx context.Context, open []Notice) error {
	for _, n := range open {
		r.refreshes.Do(ctx, n)
	}
	return nil
}

func TestRefresherGetsOpenIncidentsEachMinute(t *testing.T) {
	receiver := new(fakeRefresher)
	runWithVirtualTime(t, Config{Checks: []Check{newImmediateCheck("a", new(fakeProbe)), newImmediateCheck("b", newCriticalProbe())}, Notify: []Destination{{Action: receiver}}}, func(f fixture) {
		f.advanceTime(2 * time.Minute)
		assert.Equal(t, "alarm b critical", receiver.takeSummary())
		assert.Equal(t, "reminder b critical, reminder b critical", receiver.refreshes.takeSummary())
	})
}

func TestReloadKeepsIncidentsAndNotifiesNewDestinations(t *testing.T) {
	first, second := new(fakeAction), new(fakeAction)
	cfg := newConfig(first, newImmediateCheck("kept", newCriticalProbe()), newImmediateCheck("gone", newCriticalProbe()))
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(10 * time.Second)
		assert.Equal(t, "alarm kept critical, alarm gone critical", first.takeSummary())
		assert.ErrorContains(t, f.Reload(t.Context(), Config{Checks: []Check{{Name: "bad"}}}), "checks.0: no probe is given")
		assert.ErrorContains(t, f.Reload(t.Context(), Config{State: "elsewhere"}), "takes a restart")
		cfg.Checks, cfg.Notify = cfg.Checks[:1], append(cfg.Notify, Destination{Action: second})
		f.reloadConfig(cfg)
		f.advanceTime(5 * time.Minute)
		assert.Equal(t, "recovery gone ok", first.takeSummary())
		assert.Equal(t, "alarm kept critical", second.takeSummary())
		assert.Equal(t, first.notices[0].Incident, second.notices[0].Incident)
	})
}

func TestCloseDeliversAnExceptionJustReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		receiver := new(fakeAction)
		m := startMonitor(t, newConfig(receiver, Check{Name: "app", Probe: Exceptions{}}))
		require.NoError(t, m.Report("app", errors.New("fatal")))
		require.NoError(t, m.Close())
		assert.Equal(t, "alarm app critical", receiver.takeSummary())
		assert.ErrorIs(t, m.Report("app", errors.New("late")), bartender.ErrClosed)
		_, err := m.Status(t.Context(), Query{})
		assert.ErrorIs(t, err, bartender.ErrClosed)
	})
}

// fakeDigester is a Digester for people. It records each message, unless filter is set and returns an error for one of its notices.
type fakeDigester struct {
	mu       sync.Mutex
	messages [][]Notice
	filter   func(Notice) error
}

func (d *fakeDigester) ForPeople() bool { return true }

func (d *fakeDigester) Do(ctx context.Context, n Notice) error { return d.Digest(ctx, []Notice{n}) }

func (d *fakeDigester) Digest(_ context.Context, notices []Notice) error {
	for _, n := range notices {
		if d.filter != nil && d.filter(n) != nil {
			return d.filter(n)
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.messages = append(d.messages, notices)
	return nil
}

func newRefusalFilter(word string) func(Notice) error {
	return func(n Notice) error {
		if strings.Contains(n.Check+n.Cause, word) {
			return &DeliveryError{Err: errors.New("no " + word + " here"), Refused: true}
		}
		return nil
	}
}

func TestBurstIsBatchedOnlyForDigestDestinations(t *testing.T) {
	sharedProbe, digestAction, plainAction, digestDisabledAction := new(fakeProbe), new(fakeDigester), new(fakeAction), new(fakeDigester)
	cfg := Config{Notify: []Destination{{Action: digestAction}, {Action: plainAction}, {Action: digestDisabledAction, Digest: new(false)}}}
	for i := range 200 {
		cfg.Checks = append(cfg.Checks, Check{Name: fmt.Sprint("web", i), Probe: sharedProbe, Every: time.Second})
	}
	cfg.Checks = append(cfg.Checks, newChildCheck("leaf", new(fakeProbe), "web150"))
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(2 * time.Second)
		sharedProbe.setLevel(Critical)
		f.advanceTime(6 * time.Second)
		sharedProbe.setLevel(OK)
		f.advanceTime(10 * time.Second)
	})
	assert.Len(t, plainAction.notices, 400)
	assert.Len(t, digestDisabledAction.messages, 400)
	require.Len(t, digestAction.messages, 2)
	for _, message := range digestAction.messages {
		assert.Len(t, message, 200)
		assert.Equal(t, "web150", message[0].Check, "others depend on it")
	}
}

func TestContinuousBurstIsSentAfterMaxDelayAndOnClose(t *testing.T) {
	digestAction := new(fakeDigester)
	cfg := Config{Notify: []Destination{{Action: digestAction}}}
	for i := range 45 { // Their first runs are 1 s apart.
		cfg.Checks = append(cfg.Checks, newImmediateCheck(fmt.Sprint(i), newCriticalProbe()))
	}
	runWithVirtualTime(t, cfg, func(f fixture) { f.advanceTime(44 * time.Second) })
	require.Len(t, digestAction.messages, 2)
	assert.Len(t, slices.Concat(digestAction.messages...), 45)
}

func TestBacklogSendsOpenIncidentsFirstAndTimestampsLateNotices(t *testing.T) {
	recovered, recurring, failing, receiver := newCriticalProbe(), newCriticalProbe(), new(fakeProbe), &fakeAction{down: true}
	runWithVirtualTime(t, newConfig(receiver, newImmediateCheck("over", recovered), newImmediateCheck("again", recurring), newImmediateCheck("live", failing)), func(f fixture) {
		f.advanceTime(10 * time.Second)
		recovered.setLevel(OK)
		recurring.setLevel(OK)
		f.advanceTime(time.Hour)
		recurring.setLevel(Warning)
		failing.setLevel(Critical)
		f.advanceTime(5 * time.Minute)
		receiver.setDown(false)
		f.advanceTime(time.Minute)
	})
	assert.Equal(t, "alarm live critical, alarm again critical, recovery again ok, alarm again warning, alarm over critical, recovery over ok", receiver.takeSummary())
	assert.Regexp(t, `^CRITICAL: over on here \(at (2000-01-01|1999-12-31) \d\d:\d\d:00 \S+\)$`, receiver.notices[4].Title())
}

func TestRefusedNoticeIsResentWithoutItsCause(t *testing.T) {
	receiver := &fakeDigester{filter: newRefusalFilter("SELECT")}
	cfg := Config{Checks: []Check{newImmediateCheck("db", &fakeProbe{result: Critical.Resultf("slow: SELECT 1")})}, Notify: []Destination{{Action: receiver}}}
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Minute)
		assert.Empty(t, f.buildStatus(Query{}).Faults)
	})
	require.Len(t, receiver.messages, 1)
	assert.Equal(t, "the cause is left out, because the receiver refused it", receiver.messages[0][0].Cause)
}

func TestPermanentlyRefusedNoticeIsDeadLetteredAndReported(t *testing.T) {
	receiver := &fakeDigester{filter: newRefusalFilter("casino")}
	cfg := withStateFile(t, Config{Notify: []Destination{{Name: "chat", Action: receiver}},
		Checks: []Check{newImmediateCheck("a", newCriticalProbe()), newImmediateCheck("casino", newCriticalProbe()), newImmediateCheck("b", newCriticalProbe()), newChildCheck("table", newCriticalProbe(), "casino")}})
	runWithVirtualTime(t, cfg, func(f fixture) { f.advanceTime(5 * time.Minute) })
	var notifiedChecks []string
	for _, n := range slices.Concat(receiver.messages...) {
		notifiedChecks = append(notifiedChecks, n.Check)
	}
	assert.Equal(t, []string{"a", "b", "table"}, notifiedChecks, "a parent whose alarm was refused suppresses no child")
	runWithVirtualTime(t, cfg, func(f fixture) {
		s := f.buildStatus(Query{})
		assert.Zero(t, s.Destinations[0].Pending)
		require.Len(t, s.Destinations[0].SetAside, 1)
		assert.Equal(t, "it is critical", s.Destinations[0].SetAside[0].Notice.Cause)
		assert.Regexp(t, `^notices to chat were set aside \(1 in the last day\).*casino.*: no casino here$`, s.Faults[0])
		assert.Regexp(t, `(?s)1 fault in the monitor.*Notices set aside.*chat: no casino here`, f.getPage("/"))
	})
}

func TestRetryAfterIsObeyedUpToALimit(t *testing.T) {
	for retryAfter, expectedDelay := range map[time.Duration]time.Duration{5 * time.Minute: 5 * time.Minute, day: delivery.MaxRetryAfter} {
		var calls atomic.Int32
		cfg := Config{Checks: []Check{newImmediateCheck("web", newCriticalProbe())}, Notify: []Destination{{Action: ActionFunc(func(context.Context, Notice) error {
			calls.Add(1)
			return &DeliveryError{Err: errors.New("slow down"), RetryAfter: retryAfter}
		})}}}
		runWithVirtualTime(t, cfg, func(f fixture) {
			f.advanceTime(time.Second)
			f.reloadConfig(cfg)
			f.advanceTime(expectedDelay - 2*time.Second)
			assert.EqualValues(t, 1, calls.Load())
			f.advanceTime(time.Second)
			assert.EqualValues(t, 2, calls.Load())
		})
	}
}

// fakeMailer is a Divisible with two recipients. It defers bo while bo is down.
type fakeMailer struct{ ann, bo fakeAction }

func (m *fakeMailer) Only(string) Action { return &m.bo }

func (m *fakeMailer) Do(ctx context.Context, n Notice) error {
	if err := m.ann.Do(ctx, n); err != nil {
		return err
	}
	if err := m.bo.Do(ctx, n); err != nil {
		return &DeliveryError{Err: err, Deferred: []string{"bo"}}
	}
	return nil
}

func TestDeferredRecipientBlocksNoOtherAndIsRetried(t *testing.T) {
	web, mailer := newCriticalProbe(), &fakeMailer{bo: fakeAction{down: true}}
	cfg := withStateFile(t, Config{Checks: []Check{newImmediateCheck("web", web)}, Notify: []Destination{{Action: mailer}}})
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Minute)
		web.setLevel(OK)
		f.advanceTime(5 * time.Minute)
		assert.Equal(t, []string{"cannot deliver to bo of fakemailer (2 waiting): unreachable"}, f.buildStatus(Query{}).Faults)
	})
	mailer.bo.setDown(false)
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Minute)
		assert.Empty(t, f.buildStatus(Query{}).Faults)
	})
	assert.Equal(t, "alarm web critical, recovery web ok", mailer.ann.takeSummary())
	assert.Equal(t, "alarm web critical, recovery web ok", mailer.bo.takeSummary())
}

func TestDeferredNoticeIsDeadLetteredAfterMaxAge(t *testing.T) {
	c := newImmediateCheck("web", newCriticalProbe())
	c.Every = day
	runWithVirtualTime(t, Config{Checks: []Check{c}, Notify: []Destination{{Action: &fakeMailer{bo: fakeAction{down: true}}}}}, func(f fixture) {
		f.advanceTime(delivery.MaxDeferredAge + time.Minute)
		s := f.buildStatus(Query{})
		require.Len(t, s.Faults, 1)
		assert.Equal(t, "not delivered to bo: unreachable", s.Destinations[0].SetAside[0].Reason)
	})
}

func TestUndeliverableRecipientIsAFault(t *testing.T) {
	// An ActionFunc is not a Divisible, so a deferred recipient cannot be retried separately.
	for _, deliveryErr := range []DeliveryError{{Undeliverable: []string{"bo"}}, {Deferred: []string{"bo"}}} {
		deliveryErr.Err = errors.New("no mailbox")
		ann := new(fakeAction)
		mailer := ActionFunc(func(ctx context.Context, n Notice) error { return cmp.Or[error](ann.Do(ctx, n), &deliveryErr) })
		cfg := withStateFile(t, Config{Notify: []Destination{{Name: "mail", Action: mailer}},
			Checks: []Check{newImmediateCheck("db", newCriticalProbe()), newChildCheck("web", newCriticalProbe(), "db")}})
		for range 2 { // The fault survives a restart.
			runWithVirtualTime(t, cfg, func(f fixture) {
				f.advanceTime(5 * time.Minute)
				s := f.buildStatus(Query{})
				require.Len(t, s.Faults, 1)
				assert.Contains(t, s.Faults[0], "not delivered to bo: no mailbox")
				assert.Regexp(t, `(?s)1 fault in the monitor.*mail: not delivered to bo`, f.getPage("/"))
				assert.Regexp(t, `(?s)notices_set_aside\{destination="mail"\} 1\n.*barwatch_faults 1\n`, f.getPage("/metrics"))
			})
		}
		assert.Equal(t, "alarm db critical", ann.takeSummary(), "the others get it once, and it suppresses the child")
	}
}

func TestRemovedCheckIsReportedAsRemoved(t *testing.T) {
	receiver := new(fakeAction)
	cfg := withStateFile(t, newConfig(receiver, newImmediateCheck("old", newCriticalProbe())))
	runWithVirtualTime(t, cfg, func(f fixture) { f.advanceTime(time.Minute) })
	cfg.Checks = []Check{newImmediateCheck("new", new(fakeProbe))}
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Second)
		assert.True(t, f.queryHistory(HistoryQuery{Match: "old"}).Incidents[0].Removed)
		assert.Contains(t, f.getPage("/check?name=old"), "no longer in the configuration")
	})
	assert.Equal(t, "REMOVED: old on here is no longer watched", receiver.notices[1].Title())
	assert.Equal(t, "the check was renamed or removed from the configuration while it was critical", receiver.notices[1].Cause)
}

func TestGroupsSelectChecks(t *testing.T) {
	receiver := new(fakeAction)
	cfg := Config{Checks: []Check{newImmediateCheck("a", newCriticalProbe()), newImmediateCheck("b", newCriticalProbe()), newImmediateCheck("c", newCriticalProbe())},
		Notify:      []Destination{{Action: receiver, Groups: []string{"web", "lab"}}},
		Maintenance: []Window{{From: "00:00", For: day, Groups: []string{"lab"}}}}
	cfg.Checks[0].Group, cfg.Checks[0].Description, cfg.Checks[1].Group = "web", "The\nshop", "lab"
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Minute)
		s := f.buildStatus(Query{Group: "lab"})
		require.Len(t, s.Checks, 1)
		assert.Equal(t, "in maintenance", s.Checks[0].Held)
		assert.Equal(t, "web: 1 critical", s.Groups[1].Name+": "+s.Groups[1].Summary())
	})
	assert.Equal(t, "alarm a critical", receiver.takeSummary())
	assert.Equal(t, "web, The shop", receiver.notices[0].Group+", "+receiver.notices[0].Description)
}

func TestMinimalFormIsDeliveredDespiteARateLimit(t *testing.T) {
	var overQuota atomic.Bool // The receiver rate-limits every second request.
	receiver := new(fakeAction)
	rateLimited := ActionFunc(func(ctx context.Context, n Notice) error {
		overQuota.Store(!overQuota.Load())
		if !overQuota.Load() {
			return &DeliveryError{Err: errors.New("slow down"), RetryAfter: time.Second}
		}
		if err := cmp.Or(newRefusalFilter("casino")(n), newRefusalFilter("SELECT")(n)); err != nil {
			return err
		}
		return receiver.Do(ctx, n)
	})
	cfg := Config{Notify: []Destination{{Action: rateLimited}},
		Checks: []Check{newImmediateCheck("db", &fakeProbe{result: Critical.Resultf("SELECT 1")}), newImmediateCheck("casino", newCriticalProbe()), newImmediateCheck("web", newCriticalProbe())}}
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Minute)
		assert.Equal(t, "alarm db critical, alarm web critical", receiver.takeSummary())
		deadLetters := f.buildStatus(Query{}).Destinations[0].SetAside
		require.Len(t, deadLetters, 1)
		assert.Equal(t, "no casino here", deadLetters[0].Reason)
	})
}

func TestDeferredNoticesStayInOrderAcrossAServerOutage(t *testing.T) {
	web, mailer := newCriticalProbe(), &fakeMailer{bo: fakeAction{down: true}}
	runWithVirtualTime(t, Config{Checks: []Check{newImmediateCheck("web", web)}, Notify: []Destination{{Action: mailer}}}, func(f fixture) {
		f.advanceTime(10 * time.Second)
		mailer.ann.setDown(true)
		web.setLevel(OK)
		f.advanceTime(5 * time.Minute)
		mailer.ann.setDown(false)
		mailer.bo.setDown(false)
		f.advanceTime(5 * time.Minute)
	})
	assert.Equal(t, "alarm web critical, recovery web ok", mailer.bo.takeSummary())
}

func TestCloseReturnsWhenTheLastDeliveryEndsOrAtItsTimeout(t *testing.T) {
	// The first duration is not a multiple of any plausible polling interval.
	for _, deliveryDuration := range []time.Duration{1234567 * time.Microsecond, 20 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			slowAction := ActionFunc(func(ctx context.Context, _ Notice) error {
				select {
				case <-time.After(deliveryDuration):
				case <-ctx.Done():
				}
				return ctx.Err()
			})
			m := startMonitor(t, Config{Checks: []Check{{Name: "app", Probe: Exceptions{}}}, Notify: []Destination{{Action: slowAction}}})
			startTime := time.Now()
			require.NoError(t, m.Report("app", errors.New("fatal")))
			require.NoError(t, m.Close())
			assert.Equal(t, min(deliveryDuration, shutdownTimeout), time.Since(startTime))
		})
	}
}

// newSwitchedAction returns an Action that fails with failure while broken is true, and otherwise calls receiver.
func newSwitchedAction(broken *atomic.Bool, failure DeliveryError, receiver Action) Action {
	broken.Store(true)
	failure.Err = errors.New("rejected")
	return ActionFunc(func(ctx context.Context, n Notice) error {
		if broken.Load() {
			return &failure
		}
		return receiver.Do(ctx, n)
	})
}

func TestSetAsideAlarmIsSentAgain(t *testing.T) {
	for trigger, expected := range map[string]string{
		"interval": "alarm web critical", "reload": "alarm web critical", "restart": "alarm web critical",
		"change": "alarm web warning", "recovery": "alarm web critical, recovery web ok",
	} {
		var broken atomic.Bool
		web, receiver := newCriticalProbe(), new(fakeAction)
		cfg := withStateFile(t, Config{Checks: []Check{newImmediateCheck("web", web)},
			Notify: []Destination{{Action: newSwitchedAction(&broken, DeliveryError{Refused: true}, receiver)}}})
		runWithVirtualTime(t, cfg, func(f fixture) {
			f.advanceTime(2*resendInterval + 2*time.Minute)
			destination := f.buildStatus(Query{}).Destinations[0]
			assert.EqualValues(t, 3, destination.Failures, "one attempt in each resendInterval")
			assert.Len(t, destination.SetAside, 1, "each attempt supersedes the last")
			broken.Store(false)
			switch trigger {
			case "interval":
				f.advanceTime(resendInterval)
			case "reload":
				f.reloadConfig(cfg)
			case "change":
				web.setLevel(Warning)
			case "recovery":
				web.setLevel(OK)
			case "restart":
				return
			}
			f.advanceTime(time.Minute + time.Second)
			assert.Empty(t, f.buildStatus(Query{}).Faults, trigger)
		})
		if trigger == "restart" {
			runWithStartOffset(t, 33*time.Minute, cfg, func(f fixture) { f.advanceTime(time.Second) })
		}
		require.Equal(t, expected, receiver.takeSummary(), trigger)
		assert.Equal(t, OK, receiver.notices[0].Previous, trigger)
	}
}

func TestForbiddenContentBlocksNoOtherCheck(t *testing.T) {
	for _, digest := range []bool{false, true} {
		later := new(fakeProbe)
		receiver := &fakeDigester{filter: func(n Notice) error {
			if strings.Contains(n.Check+n.Cause, "SELECT") {
				return &DeliveryError{Err: errors.New("status 403"), MaybeRefused: true}
			}
			return nil
		}}
		cfg := Config{Notify: []Destination{{Action: receiver, Digest: &digest}},
			Checks: []Check{newImmediateCheck("SELECT", newCriticalProbe()), newImmediateCheck("later", later)}}
		runWithVirtualTime(t, cfg, func(f fixture) {
			f.advanceTime(10*time.Minute + 30*time.Second)
			assert.Equal(t, 1, f.buildStatus(Query{}).Destinations[0].Pending, "the destination may be at fault")
			later.result = Warning.Resultf("SELECT 1 failed")
			f.advanceTime(37 * time.Second)
			require.Len(t, receiver.messages, 1)
			assert.Equal(t, "later", receiver.messages[0][0].Check)
			f.advanceTime(time.Minute)
			destination := f.buildStatus(Query{}).Destinations[0]
			assert.Zero(t, destination.Pending)
			assert.Len(t, destination.SetAside, 1)
		})
	}
}

func TestForbiddenDestinationLosesNoNotice(t *testing.T) {
	var broken atomic.Bool
	broken.Store(true)
	sharedProbe := newCriticalProbe()
	receiver := &fakeDigester{filter: func(Notice) error {
		if broken.Load() {
			return &DeliveryError{Err: errors.New("status 403"), MaybeRefused: true}
		}
		return nil
	}}
	cfg := Config{Notify: []Destination{{Action: receiver}}}
	for i := range 30 {
		cfg.Checks = append(cfg.Checks, newImmediateCheck(fmt.Sprint("web", i), sharedProbe))
	}
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(10 * time.Minute)
		sharedProbe.setLevel(OK)
		f.advanceTime(time.Hour)
		assert.Less(t, f.buildStatus(Query{}).Destinations[0].Failures, uint64(250))
		broken.Store(false)
		f.advanceTime(2 * time.Minute)
		assert.Empty(t, f.buildStatus(Query{}).Faults)
	})
	assert.Less(t, len(receiver.messages), 15, "the backlog is sent in digests")
	kinds := map[string][]Kind{}
	for _, n := range slices.Concat(receiver.messages...) {
		kinds[n.Check] = append(kinds[n.Check], n.Kind)
		assert.Contains(t, n.Cause, "it is")
	}
	for _, c := range cfg.Checks {
		assert.Equal(t, []Kind{Alarm, Recovery}, kinds[c.Name])
	}
}

func TestMisconfiguredDestinationIsRetriedSlowlyAndAfterReload(t *testing.T) {
	var broken atomic.Bool
	receiver := new(fakeAction)
	cfg := Config{Checks: []Check{newImmediateCheck("web", newCriticalProbe())},
		Notify: []Destination{{Action: newSwitchedAction(&broken, DeliveryError{Misconfigured: true, RetryAfter: 5 * time.Second}, receiver)}}}
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(50 * time.Minute)
		assert.EqualValues(t, 4, f.buildStatus(Query{}).Destinations[0].Failures)
		broken.Store(false)
		f.reloadConfig(cfg)
		f.advanceTime(time.Second)
		assert.Equal(t, "alarm web critical", receiver.takeSummary())
	})
}

func TestServerErrorForOneMessageBlocksNoOtherCheck(t *testing.T) {
	for _, digest := range []bool{false, true} {
		later := new(fakeProbe)
		receiver := &fakeDigester{filter: func(n Notice) error {
			if strings.Contains(n.Check+n.Cause, "Ü") {
				return errors.New("status 500")
			}
			return nil
		}}
		cfg := Config{Notify: []Destination{{Action: receiver, Digest: &digest}}, Checks: []Check{
			newImmediateCheck("Ü1", newCriticalProbe()), newImmediateCheck("Ü2", newCriticalProbe()),
			newImmediateCheck("bad cause", &fakeProbe{result: Critical.Resultf("Ü")}),
			newImmediateCheck("minor", &fakeProbe{result: Warning.Resultf("slow")}), newImmediateCheck("later", later)}}
		runWithVirtualTime(t, cfg, func(f fixture) {
			getCauses := func() map[string]string {
				causes := map[string]string{}
				for _, n := range slices.Concat(receiver.messages...) {
					causes[n.Check] = n.Cause
				}
				return causes
			}
			f.advanceTime(10*time.Minute + 30*time.Second)
			assert.Equal(t, "slow", getCauses()["minor"])
			assert.Contains(t, getCauses()["bad cause"], "the cause is left out")
			later.setLevel(Warning)
			f.advanceTime(45 * time.Second)
			assert.Equal(t, "it is warning", getCauses()["later"])
			f.advanceTime(time.Hour)
			destination := f.buildStatus(Query{}).Destinations[0]
			assert.Equal(t, 2, destination.Pending)
			assert.Empty(t, destination.SetAside)
			assert.Less(t, destination.Failures, uint64(200))
		})
	}
}

func TestUnreliableReceiverLosesNoNoticeAndKeepsEachChecksOrder(t *testing.T) {
	for seed := range uint64(10) {
		random, sharedProbe, receiver := rand.New(rand.NewPCG(seed, 0)), newCriticalProbe(), new(fakeAction)
		cfg := Config{Notify: []Destination{{Action: ActionFunc(func(ctx context.Context, n Notice) error {
			if random.IntN(3) > 0 {
				return errors.New("status 502")
			}
			return receiver.Do(ctx, n)
		})}}}
		for i := range 8 {
			cfg.Checks = append(cfg.Checks, newImmediateCheck(fmt.Sprint("web", i), sharedProbe))
		}
		runWithVirtualTime(t, cfg, func(f fixture) {
			f.advanceTime(30 * time.Second)
			sharedProbe.setLevel(OK)
			f.advanceTime(time.Hour)
			assert.Empty(t, f.buildStatus(Query{}).Faults)
		})
		kinds := map[string][]Kind{}
		for _, n := range receiver.notices {
			kinds[n.Check] = append(kinds[n.Check], n.Kind)
		}
		for _, c := range cfg.Checks {
			assert.Equal(t, []Kind{Alarm, Recovery}, kinds[c.Name], "seed %d", seed)
		}
	}
}
