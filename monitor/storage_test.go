package monitor

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"

	"github.com/bartender/bartender/monitor/internal/history"
	"github.com/bartender/bartender/monitor/internal/match"
)

// Every release must open this file. Add a fixture for a new format; never edit this one.
//
//go:embed testdata/state-v1.json
var stateV1 []byte

func newV1Config(shop Probe, receiver *fakeAction) Config {
	return Config{Notify: []Destination{{Name: "webhook", Action: receiver}}, Checks: []Check{
		newImmediateCheck("shop", shop), newImmediateCheck("größe", newCriticalProbe()), {Name: "backup", Probe: Heartbeat{200 * 365 * 24 * time.Hour, "sesame"}},
	}}
}

func TestVersionOneStateOpens(t *testing.T) {
	shop, receiver := newCriticalProbe(), new(fakeAction)
	cfg := withStateFile(t, newV1Config(shop, receiver))
	require.NoError(t, os.WriteFile(cfg.State, stateV1, 0o600))
	opened := time.Date(2026, 12, 30, 8, 15, 0, 0, time.UTC)
	runWithVirtualTime(t, cfg, func(f fixture) {
		assert.Empty(t, f.buildStatus(Query{}).Faults)
		assert.Equal(t, &Incident{ID: "k3xq7m2vd5wz4tna", Level: Critical, Opened: opened, Began: opened, Since: opened,
			Cause: "status 503 Service Unavailable, expected 200", Ack: &Note{"ann", "rolling back"}, Attempts: 2}, f.getCheckStatus("shop").Incident)
		assert.Equal(t, Note{"bo", "disk ordered"}, f.getCheckStatus("größe").Silence.Note)
		assert.Equal(t, 41, f.env.checksByName["backup"].LastSignal.Count)
		f.advanceTime(5 * time.Minute)
		shop.setLevel(OK)
		f.advanceTime(time.Minute)
	})
	assert.Equal(t, "alarm shop critical, recovery shop ok", receiver.takeSummary())
	assert.Equal(t, []string{"k3xq7m2vd5wz4tna-1", "k3xq7m2vd5wz4tna-2"}, []string{receiver.notices[0].ID, receiver.notices[1].ID})
}

func TestStateWithBOMAndCRLFOpens(t *testing.T) {
	s, err := decodeState(append([]byte("\ufeff"), bytes.ReplaceAll(stateV1, []byte("\n"), []byte("\r\n"))...))
	require.NoError(t, err)
	assert.Len(t, s.Checks, 3)
}

func TestChangeOfKindClearsTheLastHeartbeat(t *testing.T) {
	cfg := withStateFile(t, Config{Checks: []Check{newImmediateCheck("backup", new(fakeProbe))}})
	require.NoError(t, os.WriteFile(cfg.State, stateV1, 0o600))
	runWithVirtualTime(t, cfg, func(f fixture) { assert.Empty(t, f.snapshotState().Checks) })
}

func TestRestartNeitherRepeatsNorLosesANotice(t *testing.T) {
	web, receiver, remedyAction := newCriticalProbe(), new(fakeAction), new(fakeAction)
	c := newImmediateCheck("web", web)
	c.Remedy = &Remedy{Action: remedyAction, Attempts: 1, Cooldown: 1}
	cfg := withStateFile(t, newConfig(receiver, c))
	runOnce := func() string {
		runWithVirtualTime(t, cfg, func(f fixture) { f.advanceTime(3 * time.Minute) })
		return receiver.takeSummary()
	}
	assert.Equal(t, "alarm web critical, remedy web critical", runOnce())
	assert.Empty(t, runOnce())
	web.setLevel(OK)
	receiver.setDown(true)
	assert.Empty(t, runOnce())
	receiver.setDown(false)
	assert.Equal(t, "recovery web ok", runOnce())
	assert.Empty(t, runOnce())
	assert.Equal(t, receiver.notices[0].Incident, receiver.notices[2].Incident)
	assert.Len(t, remedyAction.notices, 1)
}

func TestNoticeIsOnDiskBeforeItIsSent(t *testing.T) {
	cfg := withStateFile(t, Config{Checks: []Check{newImmediateCheck("web", newCriticalProbe())}})
	var onDisk persistentState
	cfg.Notify = []Destination{{Name: "spy", Action: ActionFunc(func(context.Context, Notice) error {
		data, _ := os.ReadFile(cfg.State)
		onDisk, _ = decodeState(data)
		return nil
	})}}
	runWithVirtualTime(t, cfg, func(f fixture) { f.advanceTime(time.Second) })
	require.Len(t, onDisk.Pending["spy"], 1)
	assert.Equal(t, onDisk.Checks["web"].Incident.ID, onDisk.Pending["spy"][0].Incident)
}

func TestHeartbeatIsSavedWithinASecondAndAgesAcrossARestart(t *testing.T) {
	receiver := new(fakeAction)
	cfg := withStateFile(t, newConfig(receiver, Check{Name: "job", Probe: Heartbeat{8 * time.Second, "sesame"}}))
	var stateAtCrash []byte
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(5 * time.Second)
		f.sendRequest("POST", "/heartbeat/job?token=sesame")
		f.advanceTime(time.Second)
		stateAtCrash, _ = os.ReadFile(cfg.State)
	})
	require.NoError(t, os.WriteFile(cfg.State, stateAtCrash, 0o600))
	runWithStartOffset(t, 8*time.Second, cfg, func(f fixture) {
		f.advanceTime(5 * time.Second)
		assert.Empty(t, receiver.takeSummary())
		f.advanceTime(time.Second)
		assert.Equal(t, "alarm job critical", receiver.takeSummary())
	})
}

func TestHeartbeatMissedWhileStoppedSaysSo(t *testing.T) {
	cfg := withStateFile(t, Config{Checks: []Check{{Name: "job", Probe: Heartbeat{10 * time.Minute, "sesame"}}}})
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.sendRequest("POST", "/heartbeat/job?token=sesame")
		f.advanceTime(2 * time.Minute)
	})
	runWithStartOffset(t, 5*time.Minute, cfg, func(fixture) {})
	runWithStartOffset(t, 9*time.Minute, cfg, func(f fixture) {
		f.advanceTime(2 * time.Minute)
		assert.Equal(t, "no heartbeat for 11m; the limit is 10m; the monitor was stopped for 7m of that time, and may have missed one", f.getCheckStatus("job").Cause)
		f.sendRequest("POST", "/heartbeat/job?token=sesame")
		f.advanceTime(11*time.Minute + 30*time.Second)
		assert.Equal(t, "no heartbeat for 11m; the limit is 10m", f.getCheckStatus("job").Cause)
	})
}

func TestTimesInTheFuturePostponeNothing(t *testing.T) {
	web, receiver, remedyAction := newCriticalProbe(), new(fakeAction), new(fakeAction)
	c := newImmediateCheck("web", web)
	c.Remind, c.Remedy = 8*time.Minute, &Remedy{Action: remedyAction, Attempts: 2}
	cfg := withStateFile(t, newConfig(receiver, c, newImmediateCheck("muted", new(fakeProbe)), Check{Name: "app", Probe: Exceptions{Quiet: time.Minute}},
		Check{Name: "job", Probe: Heartbeat{10 * time.Minute, "sesame"}}, Check{Name: "late", Probe: Heartbeat{time.Minute, "sesame"}}))
	runWithStartOffset(t, 404*day, cfg, func(f fixture) {
		require.NoError(t, f.Report("app", errors.New("once")))
		f.silenceChecks("muted", 10*time.Minute)
		f.advanceTime(3 * time.Minute)
	})
	receiver.takeSummary()
	runWithVirtualTime(t, cfg, func(f fixture) {
		assert.WithinDuration(t, epoch.Add(7*time.Minute), f.getCheckStatus("muted").Silence.Until, time.Second)
		f.advanceTime(14 * time.Minute)
		assert.Equal(t, "remedy web critical, alarm job critical, reminder web critical", receiver.takeSummary())
		web.setLevel(OK)
		f.advanceTime(time.Minute)
		h := f.queryHistory(HistoryQuery{Check: "web"})
		assert.Equal(t, 15*time.Minute, h.Incidents[0].Length(h.Time))
		assert.EqualValues(t, 15*60, h.Uptime.Day.Down)
	})
}

func TestClockThatRunsAheadErasesNoHistory(t *testing.T) {
	cfg := withStateFile(t, Config{})
	writeStateFile(t, cfg, []incidentRecord{newOutageRecord("web", epoch.Add(-300*day), time.Hour)})
	runWithStartOffset(t, 404*day, cfg, func(f fixture) { f.advanceTime(5 * time.Minute) })
	runWithVirtualTime(t, cfg, func(f fixture) { assert.Len(t, f.queryHistory(HistoryQuery{}).Incidents, 1) })
}

func TestUnwritableStateIsReportedAndBlocksNoAlarm(t *testing.T) {
	receiver := new(fakeAction)
	cfg := withStateFile(t, newConfig(receiver, newImmediateCheck("disk", newCriticalProbe())))
	require.NoError(t, os.MkdirAll(cfg.State+".new/obstacle", 0o700))
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Second)
		assert.Equal(t, "alarm disk critical", receiver.takeSummary())
		assert.Contains(t, f.getPage("/"), "cannot save the state")
		assert.Contains(t, f.getPage("/metrics"), "\nbarwatch_state_save_failing 1\n")
		require.NoError(t, os.RemoveAll(cfg.State+".new"))
		f.advanceTime(time.Minute)
		assert.Empty(t, f.buildStatus(Query{}).Faults)
		assert.FileExists(t, cfg.State)
	})
}

func TestMissingStateDirectoryIsReportedAndBlocksNoAlarm(t *testing.T) {
	for _, condition := range []string{"missing", "a regular file", "mounted later"} {
		t.Run(condition, func(t *testing.T) {
			receiver, directory := new(fakeAction), filepath.Join(t.TempDir(), "volume")
			cfg := newConfig(receiver, newImmediateCheck("disk", newCriticalProbe()))
			cfg.State = filepath.Join(directory, "state")
			if condition == "a regular file" {
				require.NoError(t, os.WriteFile(directory, nil, 0o600))
			}
			runWithVirtualTime(t, cfg, func(f fixture) {
				f.advanceTime(time.Second)
				assert.Equal(t, "alarm disk critical", receiver.takeSummary())
				assert.Contains(t, f.getPage("/"), "cannot save the state")
				assert.Len(t, f.queryHistory(HistoryQuery{}).Incidents, 1)
				require.NoError(t, os.RemoveAll(directory))
				require.NoError(t, os.Mkdir(directory, 0o700))
				if condition != "mounted later" {
					f.advanceTime(time.Minute)
					assert.Empty(t, f.buildStatus(Query{}).Faults)
					return
				}
				require.NoError(t, os.WriteFile(cfg.State, stateV1, 0o600))
				f.advanceTime(time.Minute)
				assert.Contains(t, f.getPage("/"), "the state file was not accessible at start")
				renamedPaths, _ := filepath.Glob(cfg.State + ".damaged-*")
				require.Len(t, renamedPaths, 1)
				data, _ := os.ReadFile(renamedPaths[0])
				assert.Equal(t, stateV1, data)
			})
			assert.FileExists(t, cfg.State)
		})
	}
}

func TestCorruptStateIsRenamedAndReported(t *testing.T) {
	for _, content := range []string{"", string(stateV1[:300]), "{}", `{"version":1,"checks":{"a":{"incident":{}}}}`, `{"version":1,"outbox":{"a":[null]}}`} {
		cfg := withStateFile(t, Config{})
		require.NoError(t, os.WriteFile(cfg.State, []byte(content), 0o600))
		runWithVirtualTime(t, cfg, func(f fixture) { assert.Contains(t, f.getPage("/"), "the state file was damaged") })
		renamedPaths, _ := filepath.Glob(cfg.State + ".damaged-*")
		require.Len(t, renamedPaths, 1)
		data, _ := os.ReadFile(renamedPaths[0])
		assert.Equal(t, content, string(data))
	}
}

func TestNewerOrNonRegularStateFileIsRejectedUnmodified(t *testing.T) {
	cfg, newer := withStateFile(t, Config{}), `{"version":2,"checks":[]}`
	require.NoError(t, os.WriteFile(cfg.State, []byte(newer), 0o600))
	_, err := Start(cfg)
	assert.ErrorContains(t, err, "written by a newer release: format 2")
	data, _ := os.ReadFile(cfg.State)
	assert.Equal(t, newer, string(data))
	_, err = Start(Config{State: t.TempDir()})
	assert.ErrorContains(t, err, "not a regular file")
}

func TestSecondMonitorOnOneFileIsRefused(t *testing.T) {
	cfg := withStateFile(t, Config{})
	require.NoError(t, startMonitor(t, cfg).Close())
	startMonitor(t, cfg)
	link := cfg.State + "-link"
	require.NoError(t, os.Symlink(cfg.State, link))
	for _, path := range []string{cfg.State, link} {
		_, err := Start(Config{State: path})
		assert.ErrorIs(t, err, ErrLocked)
	}
}

// FuzzState checks that every state that decodeState accepts can be restored,
// rendered and saved, and that decodeState accepts the saved state.
func FuzzState(f *testing.F) {
	f.Add(stateV1)
	f.Add([]byte(`{"version":1,"checks":{"shop":{"incident":{"id":"x","level":"warning","told":{"webhook":{}}}},"gone":{"incident":{"id":"y","level":"critical"}}}}`))
	f.Add([]byte(`{"version":1,"checks":{"backup":{"signal":{"time":"9999-12-31T23:59:59Z","count":-1}}},"outbox":{"x":null}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := decodeState(data)
		if err != nil {
			return
		}
		runWithVirtualTime(t, Config{}, func(f fixture) {
			f.restoreState(s)
			f.reloadConfig(newV1Config(newCriticalProbe(), new(fakeAction)))
			f.advanceTime(time.Minute)
			assert.Contains(t, f.getPage("/"), "</html>")
			assert.True(t, json.Valid([]byte(f.getPage("/status.json"))))
			encoded, err := json.Marshal(f.snapshotState())
			require.NoError(t, err)
			_, err = decodeState(encoded)
			assert.NoError(t, err)
		})
	})
}

var epoch = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC) // the start of virtual time

func formatTimeline(i PastIncident) (lines []string) {
	for _, e := range i.Timeline {
		lines = append(lines, fmt.Sprintf("%s %s: %s", e.Time.UTC().Format(time.TimeOnly), e.What, e.Text))
	}
	return lines
}

func TestHistoryRecordsTimelineUptimeAndGaps(t *testing.T) {
	web := new(fakeProbe)
	cfg := withStateFile(t, Config{Checks: []Check{{Name: "web", Probe: web}}})
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(10*time.Minute - time.Second)
		web.setLevel(Warning)
		f.advanceTime(5 * time.Minute)
		web.setLevel(Critical)
		f.advanceTime(5*time.Minute + time.Second)
		i := f.getCheckStatus("web").Incident
		assert.Equal(t, []time.Time{epoch.Add(10 * time.Minute), epoch.Add(15 * time.Minute)}, []time.Time{i.Began, i.Since})
		assert.Regexp(t, `(?s)since 00:15:00.*first failure at 00:10:00`, f.getPage("/"))
		f.ackIncidents("web")
	})
	cfg.Checks = append(cfg.Checks, newImmediateCheck("newer", new(fakeProbe)))
	runWithStartOffset(t, time.Hour, cfg, func(f fixture) {
		f.advanceTime(10*time.Minute - time.Second)
		assert.Zero(t, f.queryHistory(HistoryQuery{}).Incidents[0].Ended, "it is listed while it is open")
		web.setLevel(OK)
		f.advanceTime(20*time.Minute + time.Second)
		h := f.queryHistory(HistoryQuery{})
		require.Len(t, h.Incidents, 1)
		assert.Equal(t, []string{
			"00:10:00 first failure: it is warning", "00:11:00 warning: it is warning", "00:16:00 critical: it is critical",
			"00:20:00 acknowledged: by ann (on it)", "01:10:00 recovered: it is ok",
		}, formatTimeline(h.Incidents[0]))
		assert.Equal(t, time.Hour, h.Incidents[0].Length(h.Time))
		assert.Equal(t, []Period{{epoch.Add(20 * time.Minute), epoch.Add(time.Hour)}}, h.Unwatched)
		assert.Equal(t, CheckUptime{"web", Uptimes{
			Uptime{2100, 900, 86400 - 3000}, Uptime{2100, 900, 7*86400 - 3000}, Uptime{2100, 900, 30*86400 - 3000}, Uptime{2100, 900, 365*86400 - 3000},
		}}, h.Checks[0])
		assert.Equal(t, Uptime{1800, 0, 86400 - 1800}, h.Checks[1].Day)
		assert.Empty(t, f.snapshotState().ClosedIncidents, "the incident has been written to the history")

		assert.Regexp(t, `(?s)70.00%<small>97% unknown.*not running.*first failure.*acknowledged.*recovered`, f.getPage("/check?name=web"))
		assert.Contains(t, f.getPage("/history?since=00:30"), "it is critical")
		assert.NotContains(t, f.getPage("/history?since=10m"), "it is critical")
		assert.Contains(t, f.getPage("/history.json?match=WEB"), `"day":{"up":2100,"down":900,"unknown":83400}`)
		assert.Equal(t, http.StatusBadRequest, f.sendRequest("GET", "/history?since=then").Code)
		assert.Equal(t, http.StatusNotFound, f.sendRequest("GET", "/check?name=nope").Code)
	})
}

func TestHistoryNeedsNoStateFile(t *testing.T) {
	runWithVirtualTime(t, Config{Checks: []Check{{Name: "web", Probe: newCyclicProbe("cc.")}}}, func(f fixture) {
		f.advanceTime(6 * time.Hour)
		h := f.queryHistory(HistoryQuery{})
		require.Len(t, h.Incidents, 1)
		assert.Equal(t, Uptime{2 * 3600, 4 * 3600, 18 * 3600}, h.Uptime.Day, "a flapping check is down only while it fails")
	})
}

// writeStateFile writes a state file with the closed incidents ended, and coverage until epoch.
func writeStateFile(t *testing.T, cfg Config, ended []incidentRecord) {
	data, err := json.Marshal(persistentState{Version: 1, ClosedIncidents: ended, Coverage: []history.Span{{From: 1, To: epoch.Unix()}}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(cfg.State, data, 0o600))
}

func newOutageRecord(check string, began time.Time, length time.Duration) incidentRecord {
	ended := began.Add(length)
	return incidentRecord{
		PastIncident{ID: fmt.Sprint(check, began.Unix()), Check: check, Level: Critical, Began: began, Opened: began, Ended: ended},
		[]history.Span{{From: began.Unix(), To: ended.Unix(), Down: int64(length.Seconds())}},
	}
}

func TestCrashBetweenStateAndHistoryWritesDuplicatesNoIncident(t *testing.T) {
	cfg := withStateFile(t, Config{Checks: []Check{newImmediateCheck("web", new(fakeProbe))}})
	runWithVirtualTime(t, cfg, func(fixture) {})
	for range 2 {
		writeStateFile(t, cfg, []incidentRecord{newOutageRecord("web", epoch.Add(time.Second), 9*time.Second)})
		runWithVirtualTime(t, cfg, func(f fixture) {
			assert.Len(t, f.queryHistory(HistoryQuery{}).Incidents, 1)
			f.advanceTime(time.Minute)
			h := f.queryHistory(HistoryQuery{})
			assert.Len(t, h.Incidents, 1)
			assert.EqualValues(t, 9, h.Uptime.Day.Down)
		})
	}
}

func TestIncidentsAreKeptFor400Days(t *testing.T) {
	cfg := withStateFile(t, Config{Checks: []Check{newImmediateCheck("web", new(fakeProbe))}})
	writeStateFile(t, cfg, []incidentRecord{newOutageRecord("old", epoch.Add(-402*day), day), newOutageRecord("long", epoch.Add(-500*day), 101*day)})
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(5 * time.Minute)
		h := f.queryHistory(HistoryQuery{})
		require.Len(t, h.Incidents, 1)
		assert.Equal(t, "long", h.Incidents[0].Check)
	})
}

func TestHistoryQueriesMatchALinearScan(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var ended []incidentRecord // the latest first
	for i := range 500 {
		ended = append(ended, newOutageRecord(fmt.Sprint("c", random.IntN(20)), epoch.Add(-time.Duration(i+100)*time.Hour), time.Duration(random.IntN(99))*time.Hour))
	}
	cfg := withStateFile(t, Config{})
	writeStateFile(t, cfg, ended)
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Minute)
		for range 50 {
			q := HistoryQuery{Match: []string{"", "c1", "c7"}[random.IntN(3)], Limit: 1 + random.IntN(30)}
			q.Since = epoch.Add(-time.Duration(random.IntN(700)) * time.Hour)
			q.Until = q.Since.Add(time.Duration(random.IntN(300)) * time.Hour)
			var expected, actual []string
			for _, s := range ended {
				if match.ParseTerms(q.Match).Matches(s.Check) && !s.Ended.Before(q.Since) && !s.Began.After(q.Until) {
					expected = append(expected, s.ID)
				}
			}
			h := f.queryHistory(q)
			for _, i := range h.Incidents {
				actual = append(actual, i.ID)
			}
			assert.Equal(t, expected[:min(len(expected), q.Limit)], actual)
			assert.Equal(t, len(expected), len(actual)+h.Omitted)
		}
	})
}

func TestHistoryPageLinksToEarlierIncidents(t *testing.T) {
	cfg := withStateFile(t, Config{})
	writeStateFile(t, cfg, []incidentRecord{newOutageRecord("a", epoch.Add(-time.Hour), 0), newOutageRecord("b", epoch.Add(-2*time.Hour), 0), newOutageRecord("c", epoch.Add(-3*time.Hour), 0)})
	runWithVirtualTime(t, cfg, func(f fixture) {
		assert.Contains(t, f.getPage("/history?limit=2"), `"?limit=2&amp;until=1999-12-31T22%3A00%3A00Z">1 earlier`)
		assert.Contains(t, f.getPage("/history?limit=1"), `"?limit=10">2 earlier`)
	})
}

// Every release must open this file. Add a fixture for a new format; never replace this one.
//
//go:embed testdata/history-v1.bolt
var historyV1 []byte

func TestVersionOneHistoryOpens(t *testing.T) {
	cfg := withStateFile(t, Config{Checks: []Check{newImmediateCheck("größe", new(fakeProbe))}})
	require.NoError(t, os.WriteFile(cfg.State+".history", historyV1, 0o600))
	runWithStartOffset(t, 2*time.Hour, cfg, func(f fixture) {
		h := f.queryHistory(HistoryQuery{})
		require.Len(t, h.Incidents, 1)
		assert.Equal(t, []string{"00:00:00 critical: it is critical", "00:09:30 acknowledged: by ann (on it)", "00:10:00 recovered: it is ok"}, formatTimeline(h.Incidents[0]))
		assert.Equal(t, Uptime{3000, 600, 82800}, h.Uptime.Day)
	})
}

func TestCorruptHistoryIsRenamedAndANewerFormatIsRejected(t *testing.T) {
	cfg := withStateFile(t, Config{})
	path := cfg.State + ".history"
	runWithVirtualTime(t, cfg, func(fixture) {})
	validContent, err := os.ReadFile(path)
	require.NoError(t, err)
	for i, content := range [][]byte{[]byte("words"), make([]byte, 1<<16), validContent[:2*os.Getpagesize()]} {
		require.NoError(t, os.WriteFile(path, content, 0o600))
		runWithVirtualTime(t, cfg, func(f fixture) { assert.Contains(t, f.getPage("/history"), "the history was damaged") })
		renamedPaths, _ := filepath.Glob(path + ".damaged-*")
		assert.Len(t, renamedPaths, i+1)
	}
	db, err := bolt.Open(path, 0o600, nil)
	require.NoError(t, err)
	require.NoError(t, db.Update(func(tx *bolt.Tx) error { return tx.Bucket([]byte("meta")).Put([]byte("version"), []byte("2")) }))
	require.NoError(t, db.Close())
	_, err = Start(cfg)
	assert.ErrorContains(t, err, "written by a newer release: format 2")
}

func TestHistoryTruncatedWhileRunningIsDescribed(t *testing.T) {
	cfg := withStateFile(t, newConfig(new(fakeAction), newImmediateCheck("web", new(fakeProbe))))
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(10 * time.Second)
		require.NoError(t, os.Truncate(cfg.State+".history", 0))
		assert.Contains(t, f.getPage("/history?match=503"), "name, group or description matches")
		assert.Contains(t, f.getPage("/"), "the history was damaged: a page is beyond the end of the file")
	})
}

func TestUptimeRoundsDown(t *testing.T) {
	assert.Equal(t, "99.99%", Uptime{Up: 1e9, Down: 1}.String())
	assert.Equal(t, "unknown", Uptime{Unknown: 1}.String())
	assert.Equal(t, "<1% unknown", Uptime{Up: 1e9, Unknown: 1}.Doubt())
}

// barwatch at commit 8bc44d9 wrote the files in testdata/released, and printed history.json from them. Never edit them.
func TestFilesOfTheReleasedCommitOpenWhole(t *testing.T) {
	directory := t.TempDir()
	require.NoError(t, os.CopyFS(directory, os.DirFS("testdata/released")))
	readFile := func(name string) []byte {
		data, err := os.ReadFile(filepath.Join(directory, name))
		require.NoError(t, err)
		return data
	}
	var expected History
	require.NoError(t, json.Unmarshal(readFile("history.json"), &expected))
	state, err := decodeState(readFile("barwatch.state"))
	require.NoError(t, err)
	encoded, err := json.Marshal(state)
	require.NoError(t, err)
	assert.JSONEq(t, string(readFile("barwatch.state")), string(encoded))

	shop, working, failing, refusing, mailer := newCriticalProbe(), new(fakeAction), new(fakeAction), new(fakeAction), new(fakeMailer)
	cfg := Config{State: filepath.Join(directory, "barwatch.state"),
		Checks: []Check{{Name: "shop", Group: "web", Probe: shop}, {Name: "größe", Probe: new(fakeProbe)}, {Name: "backup", Probe: Heartbeat{day, "sesame"}}},
		Notify: []Destination{{Name: "working", Action: working}, {Name: "failing", Action: failing}, {Name: "refusing", Action: refusing}, {Name: "mail", Action: mailer}}}
	runWithStartOffset(t, expected.Time.Sub(epoch), cfg, func(f fixture) {
		actual := f.queryHistory(HistoryQuery{})
		require.Len(t, actual.Incidents, 2)
		expected.Incidents[1].Group = "web" // A stopped monitor does not know the group of an open incident.
		assert.Equal(t, expected.Incidents, actual.Incidents)
		assert.Equal(t, expected.Checks, actual.Checks)
		f.advanceTime(time.Minute)
		assert.Equal(t, StateOK, f.getCheckStatus("backup").State)
		assert.Equal(t, 2126, f.getCheckStatus("größe").Silence.Until.Year())
		assert.Empty(t, f.files.ListFaults())
	})
	const backlog = "alarm shop critical, remedy shop critical, alarm größe critical, recovery größe ok"
	assert.Empty(t, working.takeSummary()+mailer.ann.takeSummary())
	assert.Equal(t, backlog, failing.takeSummary())
	assert.Equal(t, backlog, mailer.bo.takeSummary())
	assert.Equal(t, "alarm shop critical", refusing.takeSummary())
}
