package storage

import (
	"context"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/events"
	"github.com/bartender/bartender/monitor/internal/wait"
)

// saveTimeout bounds WaitForSave, so that a hung disk cannot block the alarm that reports it.
const saveTimeout = 2 * time.Second

// Saver writes the state file in the background when the state has changed. Only its loop may use it.
type Saver struct {
	c                 *bartender.Context
	enabled           bool            // false without a state file
	revision          uint64          // incremented by MarkDirty
	attemptedRevision uint64          // the revision of the last completed write, successful or not
	revisionChanged   *bartender.Cond // broadcast when revision or attemptedRevision rises
	throttleAlarmSet  bool            // MarkDirtyThrottled has scheduled a call of MarkDirty
	err               error
}

// StartSaver returns a Saver that writes the result of snapshot to files, and calls
// onError for the first of consecutive failures. If files is nil, it saves nothing.
func StartSaver[S any](c *bartender.Context, files *Files[S], snapshot func() S, onError func(error)) *Saver {
	s := &Saver{c: c, enabled: files != nil, revisionChanged: bartender.NewCond(c)}
	if s.enabled {
		c.GoPriority(events.Exception, func() { runSaveLoop(s, files, snapshot, onError) }).SetName("monitor: state file")
	}
	return s
}

// Err returns the error of the last write.
func (s *Saver) Err() error { return s.err }

// MarkDirty schedules a write, and returns the revision that contains the caller's change.
func (s *Saver) MarkDirty() (revision uint64) {
	if s.enabled {
		s.revision++
		s.revisionChanged.Broadcast()
	}
	return s.revision
}

// MarkDirtyThrottled calls MarkDirty within a second, and at most once a second.
func (s *Saver) MarkDirtyThrottled() {
	if !s.throttleAlarmSet {
		s.throttleAlarmSet = true
		s.c.After(time.Second, func() {
			s.throttleAlarmSet = false
			s.MarkDirty()
		})
	}
}

// WaitForSave waits until a write of revision has completed, successfully or not,
// or until saveTimeout after changeTime. It returns false on timeout. Can wait.
func (s *Saver) WaitForSave(revision uint64, changeTime time.Time) bool {
	isAttempted := func() bool { return s.attemptedRevision >= revision }
	wait.UntilOrTimeout(s.c, s.revisionChanged, min(saveTimeout-s.c.Now().Sub(changeTime), saveTimeout), isAttempted)
	return isAttempted()
}

// runSaveLoop writes snapshots until its fiber is cancelled. The changes made during one write are coalesced into the next.
func runSaveLoop[S any](s *Saver, files *Files[S], snapshot func() S, onError func(error)) {
	for wait.Until(s.revisionChanged, func() bool { return s.revision > s.attemptedRevision }) == nil {
		startTime, revision, state := s.c.Now(), s.revision, snapshot()
		err := offloadWrite(s.c, func() error { return files.Save(state) })
		if s.c.Err() != nil {
			return
		}
		if err != nil && s.err == nil {
			onError(err)
		}
		s.attemptedRevision, s.err = revision, err
		s.revisionChanged.Broadcast()
		// Sleep in proportion to the write's duration, so that frequent changes cannot saturate a core.
		s.c.Sleep(min(4*s.c.Now().Sub(startTime), saveTimeout/4))
	}
}

// offloadWrite runs write on a goroutine. Can wait.
func offloadWrite(c *bartender.Context, write func() error) error {
	_, err := bartender.Offload(c, func(context.Context) (struct{}, error) { return struct{}{}, write() })
	return err
}
