package storage

import (
	"slices"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
	"github.com/bartender/bartender/monitor/internal/history"
	"github.com/bartender/bartender/monitor/internal/timefmt"
	"github.com/bartender/bartender/monitor/internal/wait"
)

const (
	retentionPeriod    = 400 * timefmt.Day
	maxInMemoryRecords = 10_000          // retained when there is no history database
	maxCoverageGap     = 3 * time.Minute // the longest interval between calls of ExtendCoverage that counts as covered
	startupExpiryDelay = 3 * time.Minute // before the first expiry, which scans the whole index
)

// Record is a closed incident.
type Record interface {
	// HistoryEntry returns the incident's entry, without its Record field.
	HistoryEntry() history.Incident

	// MarshalRecord returns the value of the entry's Record field.
	MarshalRecord() ([]byte, error)
}

// RecorderOptions has the dependencies of a Recorder.
type RecorderOptions struct {
	History *HistoryFile // if nil, records are retained in memory
	Saver   *Saver
	OnGap   func(from, to time.Time) // called with an interval in which the monitor did not run
	OnError func(error)              // called for the first of consecutive write failures
}

// Recorder buffers closed incidents, and the intervals in which the monitor ran,
// and writes them to the history in the background. Only its loop may use it.
//
// The buffer is part of the state file, so an incident is saved by the write that
// closes it. A crash before the history is written repeats that write, which is
// idempotent, so no incident is lost or duplicated.
type Recorder[R Record] struct {
	c       *bartender.Context
	options RecorderOptions

	records  []R            // snapshots share it, so its elements are never overwritten
	coverage []history.Span // ExtendCoverage extends the last span

	checks                  map[string]int64 // the argument of SetChecks
	checksGeneration        uint64           // incremented by SetChecks
	writtenChecksGeneration uint64

	flushDue       bool
	flushRequested *bartender.Cond
	lastExpiryTime time.Time
	err            error
}

// StartRecorder returns an empty Recorder. Call BeginCoverage before the first yield.
func StartRecorder[R Record](c *bartender.Context, options RecorderOptions) *Recorder[R] {
	r := &Recorder[R]{c: c, options: options, flushRequested: bartender.NewCond(c)}
	if options.History != nil {
		c.GoPriority(events.Timer, r.runFlushLoop).SetName("monitor: history")
	}
	return r
}

// Err returns the error of the last write.
func (r *Recorder[R]) Err() error { return r.err }

// Snapshot returns the buffered records and coverage. Any goroutine may read
// them, and none may overwrite the elements of records.
func (r *Recorder[R]) Snapshot() (records []R, coverage []history.Span) {
	return slices.Clip(r.records), slices.Clone(r.coverage)
}

// Restore loads the buffer from a state file.
func (r *Recorder[R]) Restore(records []R, coverage []history.Span) {
	r.records, r.coverage = records, append(coverage, r.coverage...)
}

// SetChecks sets the configured checks. It maps each name to the Unix time at which it was added.
func (r *Recorder[R]) SetChecks(checks map[string]int64) {
	r.checks = checks
	r.checksGeneration++
	r.RequestFlush()
}

// Add buffers a closed incident.
func (r *Recorder[R]) Add(record R) {
	r.records = append(r.records, record)
	if r.options.History == nil && len(r.records) > maxInMemoryRecords {
		evictedUntil := r.records[0].HistoryEntry().Ended // The uptime before this time becomes unknown.
		r.records = r.records[1:]
		for i := range r.coverage {
			r.coverage[i].From = min(max(r.coverage[i].From, evictedUntil), r.coverage[i].To)
		}
	}
	r.RequestFlush()
}

// BeginCoverage starts a new interval in which the monitor is running.
func (r *Recorder[R]) BeginCoverage() {
	now := r.c.Now()
	r.options.OnGap(CoverageEnd(r.coverage), now)
	r.coverage = append(r.coverage, history.Span{From: now.Unix(), To: now.Unix()})
}

// ExtendCoverage records that the monitor is running now. It uses the wall clock,
// which unlike the monotonic clock advances while the machine is suspended. If that
// clock has been set back, a new interval begins, so that open downtime continues to be counted.
func (r *Recorder[R]) ExtendCoverage() {
	current, now := &r.coverage[len(r.coverage)-1], r.c.Now().Unix()
	if now < current.To || now-current.To > int64(maxCoverageGap/time.Second) {
		r.BeginCoverage()
		return
	}
	current.To = now
}

// CoverageEnd returns the end of the last span, or the zero time if coverage is empty.
func CoverageEnd(coverage []history.Span) time.Time {
	if len(coverage) == 0 {
		return time.Time{}
	}
	return time.Unix(coverage[len(coverage)-1].To, 0)
}

// RequestFlush schedules a write of the buffer.
func (r *Recorder[R]) RequestFlush() {
	r.flushDue = true
	r.flushRequested.Broadcast()
}

// FlushBlocking writes the buffer on the calling goroutine. Call it only after the loop has ended.
func (r *Recorder[R]) FlushBlocking() error { return r.writeUpdate(r.buildUpdate(), r.records) }

// buildUpdate returns the pending update, without its Incidents.
func (r *Recorder[R]) buildUpdate() history.Update {
	update := history.Update{Now: r.c.Now().Unix(), Coverage: slices.Clone(r.coverage)}
	if r.checksGeneration != r.writtenChecksGeneration {
		update.Configured = r.checks
	}
	return update
}

// writeUpdate encodes records into update, and writes it. Any goroutine.
func (r *Recorder[R]) writeUpdate(update history.Update, records []R) (err error) {
	for _, record := range records {
		entry := record.HistoryEntry()
		entry.Record, err = record.MarshalRecord()
		if err != nil {
			return err
		}
		update.Incidents = append(update.Incidents, entry)
	}
	return r.options.History.Write(update)
}

// runFlushLoop writes the history until its fiber is cancelled. Notices never wait for it.
func (r *Recorder[R]) runFlushLoop() {
	startTime := r.c.Now()
	for wait.Until(r.flushRequested, func() bool { return r.flushDue }) == nil {
		r.flushDue = false
		update, records, generation, now := r.buildUpdate(), r.records, r.checksGeneration, r.c.Now()
		expiryDue := now.Sub(r.lastExpiryTime) >= timefmt.Day && now.Sub(startTime) >= startupExpiryDelay
		if expiryDue {
			update.Retention = int64(retentionPeriod / time.Second)
		}
		r.options.Saver.WaitForSave(r.options.Saver.revision, now)
		err := offloadWrite(r.c, func() error { return r.writeUpdate(update, records) })
		if r.c.Err() != nil {
			return
		}
		if err != nil && r.err == nil {
			r.options.OnError(err)
		}
		r.err = err
		if err == nil {
			r.writtenChecksGeneration = generation
			r.records = slices.Clone(r.records[len(records):])
			r.coverage = r.coverage[len(update.Coverage)-1:]
			if expiryDue {
				r.lastExpiryTime = now
			}
		}
		r.c.Sleep(time.Second) // This batches the incidents that close together into one write.
	}
}
