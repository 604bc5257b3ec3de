package raft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"math"
	"os"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberfs"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

const (
	snapshotName     = "raft.snapshot"
	recordHeaderSize = 8 // the length and the CRC of the payload
	// compactionInterval is the number of records after which the log moves into the snapshot.
	compactionInterval = 100
)

// A durableLog keeps a MemoryStorage in a snapshot file of one record, and a log file of later
// records. A record is a raftpb.Message with a hard state, new entries and, as its Index, the
// generation that names the log file.
type durableLog struct {
	*raft.MemoryStorage
	c           *bartender.Context
	bugs        Bugs
	file        *fiberfs.File
	recordCount int
	generation  uint64
}

// openLog loads the files, and compacts them.
func openLog(c *bartender.Context, voters []uint64, bugs Bugs) (*durableLog, error) {
	l := &durableLog{MemoryStorage: raft.NewMemoryStorage(), c: c, bugs: bugs}
	bootstrap := &raftpb.SnapshotMetadata{Index: new(uint64(1)), Term: new(uint64(1)), ConfState: &raftpb.ConfState{Voters: voters}}
	if err := l.ApplySnapshot(&raftpb.Snapshot{Metadata: bootstrap}); err != nil {
		return nil, err
	}
	if err := l.replayFile(snapshotName); err != nil {
		return nil, err
	}
	if err := l.replayFile(l.logName()); err != nil {
		return nil, err
	}
	return l, l.compactLog()
}

func (l *durableLog) logName() string { return fmt.Sprint("raft.log.", l.generation) }

// replayFile loads the records up to the first torn one.
func (l *durableLog) replayFile(name string) error {
	data, err := fiberfs.ReadFile(l.c, name)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for len(data) >= recordHeaderSize {
		size, checksum := int(binary.BigEndian.Uint32(data)), binary.BigEndian.Uint32(data[4:])
		data = data[recordHeaderSize:]
		if size == 0 || size > len(data) || crc32.ChecksumIEEE(data[:size]) != checksum {
			break
		}
		record := new(raftpb.Message)
		if err := proto.Unmarshal(data[:size], record); err != nil {
			return err
		}
		if err := l.storeInMemory(&raftpb.HardState{Term: record.Term, Vote: record.Vote, Commit: record.Commit}, record.Entries); err != nil {
			return err
		}
		l.generation, data = record.GetIndex(), data[size:]
	}
	return nil
}

func (l *durableLog) storeInMemory(state *raftpb.HardState, entries []*raftpb.Entry) error {
	if raft.IsEmptyHardState(state) {
		return l.Append(entries)
	}
	return errors.Join(l.SetHardState(state), l.Append(entries))
}

// encodeRecord returns a record of the current hard state and entries.
func (l *durableLog) encodeRecord(entries []*raftpb.Entry) []byte {
	state, _, _ := l.InitialState() // MemoryStorage returns no error
	payload, _ := proto.Marshal(&raftpb.Message{Term: new(state.GetTerm()), Vote: new(state.GetVote()), Commit: new(state.GetCommit()), Entries: entries, Index: &l.generation})
	record := binary.BigEndian.AppendUint32(nil, uint32(len(payload)))
	return append(binary.BigEndian.AppendUint32(record, crc32.ChecksumIEEE(payload)), payload...)
}

// saveReady makes the hard state and the entries of ready durable, if raft requires that.
func (l *durableLog) saveReady(ready raft.Ready) error {
	if err := l.storeInMemory(ready.HardState, ready.Entries); err != nil || !ready.MustSync {
		return err
	}
	if l.recordCount++; l.recordCount%compactionInterval == 0 {
		return l.compactLog()
	}
	if _, err := l.file.Write(l.encodeRecord(ready.Entries)); err != nil || l.bugs.NoFsync {
		return err
	}
	return l.file.Sync()
}

// compactLog writes all entries to the snapshot, and starts an empty log file.
func (l *durableLog) compactLog() (err error) {
	var entries []*raftpb.Entry
	first, _ := l.FirstIndex()
	if last, _ := l.LastIndex(); last >= first {
		if entries, err = l.Entries(first, last+1, math.MaxUint64); err != nil {
			return err
		}
	}
	oldName := l.logName()
	l.generation++
	if err := l.replaceSnapshot(l.encodeRecord(entries)); err != nil {
		return err
	}
	if l.file != nil {
		_ = l.file.Close() // the snapshot has its records
	}
	_ = fiberfs.Remove(l.c, oldName) // it is missing at the first start
	l.file, err = fiberfs.OpenFile(l.c, l.logName(), createFlags, 0o600)
	return err
}

const createFlags = os.O_WRONLY | os.O_CREATE | os.O_TRUNC

// replaceSnapshot spells out the steps of fiberfs.ReplaceFile, so that one can be omitted.
func (l *durableLog) replaceSnapshot(record []byte) error {
	file, err := fiberfs.OpenFile(l.c, snapshotName+".new", createFlags, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(record)
	if err == nil && !l.bugs.RenameBeforeFsync {
		err = file.Sync()
	}
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	if err := fiberfs.Rename(l.c, snapshotName+".new", snapshotName); err != nil {
		return err
	}
	return fiberfs.SyncDir(l.c, ".")
}
