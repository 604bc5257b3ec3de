package main

import (
	"cmp"
	"container/list"
	"os"
	"path/filepath"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
)

const (
	// The log is compacted when it exceeds both defaultMinCompactionSize and twice its size after
	// the previous compaction.
	defaultMinCompactionSize = 64 << 20
	// compactionStepSize is the number of bytes that a compaction copies between two commits.
	compactionStepSize = 256 << 10
	compactionSuffix   = ".new"
	// maxRepliesPerTurn limits the clients that one turn of the loop resumes after a commit. A read
	// that arrives meanwhile then waits for that many replies, and not for all of them.
	maxRepliesPerTurn = 16
	// maxRetainedBuffer is the largest capacity of a buffer that is reused.
	maxRetainedBuffer = 1 << 20
)

// A commitLog makes the changes of a store durable. Commands append records to pending, and the
// fiber in run commits them as one frame. Each record has a sequence number, so that a reply waits
// only for the changes that it depends on.
type commitLog struct {
	loop              *bartender.Context
	name              string
	file              logFile
	compactedSize     int64 // file.size after the latest compaction
	minCompactionSize int64

	pending         []byte
	lastSequence    uint64 // of the latest record
	deleteSequence  uint64 // of the latest recordDelete, on which the absence of any key depends
	durableSequence uint64
	hasPending      *bartender.Cond
	committed       *bartender.Cond
	replySlots      *bartender.Semaphore // of maxRepliesPerTurn

	// During a compaction, the entries that newFile lacks have an earlier generation, and are at
	// the front of entries.
	entries    list.List // of *entry
	generation uint64
	newFile    logFile // its File is nil unless a compaction is in progress
	newPending []byte  // records for newFile
}

// An entryLogState is the part of an entry that only a store with a log needs.
type entryLogState struct {
	key        string
	deadline   int64  // as in a record
	sequence   uint64 // of the entry's latest record
	generation uint64
	element    *list.Element // in commitLog.entries
}

type logFile struct {
	*fiberfs.File
	size int64
}

func (f *logFile) queueFrame(payload []byte) error {
	header := encodeFrameHeader(f.size, payload)
	f.size += int64(len(header) + len(payload))
	return f.Queue(header, payload)
}

func newCommitLog(loop *bartender.Context, name string, file logFile) *commitLog {
	return &commitLog{
		loop: loop, name: name, file: file, minCompactionSize: defaultMinCompactionSize,
		hasPending: bartender.NewCond(loop), committed: bartender.NewCond(loop), replySlots: bartender.NewSemaphore(loop, maxRepliesPerTurn),
	}
}

func (l *commitLog) trackEntry(key string, e *entry) {
	e.logState = &entryLogState{key: key, generation: l.generation, element: l.entries.PushBack(e)}
}

// appendRecord logs r, which has just been applied to e, with the deadline of e. It never waits.
// It does nothing if l is nil.
func (l *commitLog) appendRecord(e *entry, r record) {
	if l == nil {
		return
	}
	r.deadline = e.logState.deadline
	l.pending = r.appendTo(l.pending)
	l.lastSequence++
	e.logState.sequence = l.lastSequence
	l.hasPending.Signal()
	switch {
	case l.newFile.File == nil:
	case e.logState.generation == l.generation:
		l.newPending = r.appendTo(l.newPending)
	case r.kind != recordDelete:
		l.copyEntry(e)
	}
	if r.kind == recordDelete {
		l.deleteSequence = l.lastSequence
		l.entries.Remove(e.logState.element)
	}
}

// waitUntilDurable waits for the commit of the record with the given sequence number.
func (l *commitLog) waitUntilDurable(sequence uint64) error {
	for l.durableSequence < sequence {
		if err := l.committed.Wait(); err != nil {
			return err
		}
	}
	return l.replySlots.Do(l.loop.Yield)
}

// run commits and compacts until it is cancelled or the disk fails. The store must not be used
// afterwards, since it may have changes that are not durable.
func (l *commitLog) run() (err error) {
	for err == nil {
		switch {
		case l.newFile.File != nil:
			err = l.continueCompaction()
		case l.file.size > max(l.minCompactionSize, 2*l.compactedSize):
			err = l.beginCompaction()
		case len(l.pending) == 0:
			err = l.hasPending.Wait()
		}
		if err == nil && len(l.pending) > 0 {
			err = l.commit()
		}
	}
	return err
}

// takeBuffer returns the content of buffer and empties it. The result is valid until the next
// append.
func takeBuffer(buffer *[]byte) []byte {
	content := *buffer
	*buffer = content[:0]
	if cap(content) > maxRetainedBuffer {
		*buffer = nil
	}
	return content
}

func (l *commitLog) commit() error {
	sequence := l.lastSequence
	if err := cmp.Or(l.file.queueFrame(takeBuffer(&l.pending)), l.file.Sync()); err != nil {
		return err
	}
	l.markDurable(sequence)
	return nil
}

func (l *commitLog) markDurable(sequence uint64) {
	l.durableSequence = sequence
	l.committed.Broadcast()
}

func (l *commitLog) beginCompaction() error {
	file, err := fiberfs.OpenFile(l.loop, l.name+compactionSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	l.newFile = logFile{file, int64(len(fileHeader))}
	l.generation++
	return file.Queue([]byte(fileHeader))
}

// copyEntry appends the records that create e to newPending.
func (l *commitLog) copyEntry(e *entry) {
	state := e.logState
	state.generation = l.generation
	l.entries.MoveToBack(state.element)
	key := []byte(state.key)
	if e.items == nil {
		l.newPending = record{recordSet, key, e.value, state.deadline}.appendTo(l.newPending)
		return
	}
	for _, item := range e.items {
		l.newPending = record{recordPush, key, item, 0}.appendTo(l.newPending)
	}
	l.newPending = record{recordExpire, key, nil, state.deadline}.appendTo(l.newPending)
}

// continueCompaction copies some entries to newFile. After the last, it replaces the log.
func (l *commitLog) continueCompaction() error {
	for limit := len(l.newPending) + compactionStepSize; len(l.newPending) < limit; {
		front := l.entries.Front()
		if front == nil || front.Value.(*entry).logState.generation == l.generation {
			return l.finishCompaction()
		}
		l.copyEntry(front.Value.(*entry))
	}
	// Each step is synced, so that commits never wait for a large fsync.
	return cmp.Or(l.newFile.queueFrame(takeBuffer(&l.newPending)), l.newFile.Sync())
}

func (l *commitLog) finishCompaction() error {
	oldFile, sequence, lastPayload := l.file, l.lastSequence, l.newPending
	l.file, l.newFile = l.newFile, logFile{}
	l.pending, l.newPending = l.pending[:0], nil // lastPayload has the effect of the pending records
	if err := cmp.Or(l.file.queueFrame(lastPayload), l.file.Sync()); err != nil {
		return err
	}
	if err := fiberfs.Rename(l.loop, l.name+compactionSuffix, l.name); err != nil {
		return err
	}
	if err := fiberfs.SyncDir(l.loop, filepath.Dir(l.name)); err != nil {
		return err
	}
	l.compactedSize = l.file.size
	l.markDurable(sequence)
	l.loop.Go(func() { _ = oldFile.Close() }) // it frees the file's blocks, which can be slow
	return nil
}
