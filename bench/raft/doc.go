// Package raft is a replicated key-value store on go.etcd.io/raft, fibernet and fiberfs. Its
// tests run three nodes in a simulation and check the clients' history with porcupine.
//
// Each planted bug has a flag, so that a failure report can be seen:
//
//	go test -C bench ./raft -run Linearizable -no-fsync
package raft

// Bugs selects deliberate bugs. The zero value is the correct program.
type Bugs struct {
	NoFsync           bool // log records are acknowledged without Sync
	RenameBeforeFsync bool // a snapshot replaces the old one without Sync
	ClockLease        bool // the leader reads locally under a lease that expires by each node's own clock
	LeaderRead        bool // a node reads locally while it believes that it is the leader
	UpdateAcrossYield bool // a request ID is read before a call that can yield, and stored after it
}
