package monitor

import (
	"context"
	"net/http"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/events"
)

// shiftWallClock adds d to the wall clock reading of original, and keeps its monotonic reading.
// Package time cannot do that, and a test must not set the system's clock.
func shiftWallClock(t *testing.T, original time.Time, d time.Duration) time.Time {
	type timeLayout struct {
		wall      uint64
		monotonic int64
	}
	shifted := original.Add(d)
	(*timeLayout)(unsafe.Pointer(&shifted)).monotonic = (*timeLayout)(unsafe.Pointer(&original)).monotonic
	require.Zero(t, shifted.Sub(original))
	require.Equal(t, d, shifted.Round(0).Sub(original))
	return shifted
}

func TestWallClockStepWhileRunningChangesNoInterval(t *testing.T) {
	for _, step := range []time.Duration{-404 * day, -time.Hour, time.Hour, 404 * day} {
		web := newImmediateCheck("web", newCriticalProbe())
		web.Remind = 30 * time.Minute
		cfg := newConfig(new(fakeAction), web, Check{Name: "job", Probe: Heartbeat{30 * time.Minute, "sesame"}})
		cfg.Logger = discardLogger
		m, err := newMonitor(cfg)
		require.NoError(t, err)
		m.runLoop(context.Background(), func() { // Virtual times have no monotonic reading.
			f := fixture{m, t}
			recheck := func(name string) CheckStatus {
				return callOffLoop(f, func(ctx context.Context) (CheckStatus, error) { return f.Recheck(ctx, name) })
			}
			f.sendRequest(http.MethodPost, "/heartbeat/job?token=sesame")
			recheck("job")
			recheck("web")
			f.silenceChecks("job", 30*time.Minute)

			// After a step, every earlier time has a wall clock reading that is wrong by -step.
			job, incident := f.env.checksByName["job"], f.env.checksByName["web"].Incident
			job.LastSignal = new(*job.LastSignal) // A running probe may read the old value.
			notified := incident.Notified[f.notifier.outboxes[0].Name]
			for _, earlier := range []*time.Time{&job.LastSignal.Time, &job.Silence.Until, &job.silenceSeenTime, &incident.Began, &incident.Timeline[0].Time, &notified.Time} {
				*earlier = shiftWallClock(t, *earlier, -step)
			}
			incident.Notified[f.notifier.outboxes[0].Name] = notified
			require.NoError(t, f.runHousekeeping(events.Event{}))

			assert.Nil(t, recheck("job").Incident)
			recheck("web")
			assert.Equal(t, 1, incident.NoticeCount, "no reminder is due")
			now, saved := time.Now().Round(0), f.snapshotState().Checks
			assert.WithinDuration(t, now, saved["web"].Incident.Began, 5*time.Minute)
			assert.WithinDuration(t, now, saved["web"].Incident.Timeline[0].Time, 5*time.Minute)
			assert.WithinDuration(t, now, saved["job"].LastSignal.Time, 5*time.Minute)
			assert.WithinDuration(t, now.Add(30*time.Minute), saved["job"].Silence.Until, 5*time.Minute)
			assert.WithinDuration(t, now, saved["web"].Incident.Notified[f.notifier.outboxes[0].Name].Time, 5*time.Minute)
		})
		require.NoError(t, m.closeErr)
	}
}
