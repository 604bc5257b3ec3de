package raft

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
)

const (
	tickInterval   = 50 * time.Millisecond
	electionTicks  = 5
	requestTimeout = 300 * time.Millisecond
	leaseDuration  = 2 * time.Second

	// Replies other than a value.
	replyOK      = "OK"
	replyRefused = "REFUSED" // the request had no effect
)

var voters = []uint64{1, 2, 3}

// A node is one replica. Its clients send the lines "PUT key value" and "GET key". Each
// reply begins with a unique request ID.
type node struct {
	c        *bartender.Context
	id       uint64
	bugs     Bugs
	raft     *raft.RawNode
	log      *durableLog
	outboxes map[uint64]*bartender.Chan[*raftpb.Message]
	changed  *bartender.Cond // for any change of raft or of the fields below

	values                    map[string]string
	appliedIndex, appliedTerm uint64
	leaseOwner                uint64
	leaseExpiry               time.Time

	processID    string // makes request IDs unique across restarts
	requestCount int
	// requestIndexes has the log index at which each completed request takes effect, by request ID.
	requestIndexes map[string]uint64
}

// RunNode runs the node id until it is cancelled or its disk fails.
func RunNode(c *bartender.Context, id uint64, bugs Bugs) (err error) {
	n := &node{c: c, id: id, bugs: bugs, changed: bartender.NewCond(c), processID: rand.Text()[:8],
		outboxes: map[uint64]*bartender.Chan[*raftpb.Message]{}, values: map[string]string{}, requestIndexes: map[string]uint64{}}
	if n.log, err = openLog(c, voters, bugs); err != nil {
		return err
	}
	n.raft, err = raft.NewRawNode(&raft.Config{ID: id, ElectionTick: electionTicks, HeartbeatTick: 1, Storage: n.log, PreVote: true,
		MaxSizePerMsg: 1 << 20, MaxInflightMsgs: outboxCapacity, Logger: &raft.DefaultLogger{Logger: log.New(io.Discard, "", 0)}})
	if err != nil {
		return err
	}
	defer c.DeleteAlarm(c.Every(tickInterval, n.tick))
	return c.Group(func(g *bartender.Group) error {
		for _, peer := range voters {
			outbox := bartender.NewChan[*raftpb.Message](c, outboxCapacity)
			n.outboxes[peer] = outbox
			g.Go(func() error { return sendMessages(c, peer, outbox) })
		}
		g.Go(func() error { return serveRequests(c, peerPort, n.receiveMessage) })
		g.Go(func() error { return serveRequests(c, clientPort, n.answerClient) })
		return n.processReadies()
	})
}

func serveRequests(c *bartender.Context, address string, request func(*fibernet.Conn) error) error {
	l, err := fibernet.Listen(c, "tcp", address)
	if err != nil {
		return err
	}
	return l.ServeRequests(fibernet.Handler{Request: request})
}

func (n *node) tick() {
	n.raft.Tick()
	now := n.c.Now()
	if n.bugs.ClockLease && n.isLeader() && (now.After(n.leaseExpiry) || n.leaseOwner == n.id && n.leaseExpiry.Sub(now) < leaseDuration/2) {
		_ = n.raft.Propose(fmt.Append(nil, "- LEASE ", n.id, now.Add(leaseDuration).UnixNano())) // the next tick retries
	}
	n.changed.Broadcast()
}

// isLeader reports whether n believes that it is the leader, and has applied all earlier terms.
func (n *node) isLeader() bool {
	status := n.raft.BasicStatus()
	return status.RaftState == raft.StateLeader && n.appliedTerm == status.GetTerm()
}

func (n *node) waitUntil(condition func() bool) error {
	for !condition() {
		if err := n.changed.Wait(); err != nil {
			return err
		}
	}
	return nil
}

func (n *node) processReadies() error {
	for {
		if err := n.waitUntil(n.raft.HasReady); err != nil {
			return err
		}
		ready := n.raft.Ready()
		if err := n.log.saveReady(ready); err != nil {
			return err
		}
		for _, message := range ready.Messages {
			_, _ = n.outboxes[message.GetTo()].TrySend(message)
		}
		for _, entry := range ready.CommittedEntries {
			n.applyEntry(entry)
		}
		for _, read := range ready.ReadStates {
			n.requestIndexes[string(read.RequestCtx)] = read.Index
		}
		n.raft.Advance(ready)
		n.changed.Broadcast()
	}
}

// applyEntry applies "ID PUT key value" or "- LEASE owner expiry". A new leader's first entry is empty.
func (n *node) applyEntry(entry *raftpb.Entry) {
	n.appliedIndex, n.appliedTerm = entry.GetIndex(), entry.GetTerm()
	switch fields := strings.Fields(string(entry.Data)); {
	case len(fields) == 0:
	case fields[1] == "PUT":
		n.values[fields[2]] = fields[3]
		n.requestIndexes[fields[0]] = n.appliedIndex
	default:
		n.leaseOwner, _ = strconv.ParseUint(fields[2], 10, 64)
		nanoseconds, _ := strconv.ParseInt(fields[3], 10, 64)
		n.leaseExpiry = time.Unix(0, nanoseconds)
	}
}

func (n *node) answerClient(conn *fibernet.Conn) error {
	line, err := conn.ReadLine()
	if err != nil {
		return err
	}
	fields := strings.Fields(string(line))
	return n.c.Timeout(requestTimeout, func() error {
		requestID, err := n.allocateRequestID()
		if err != nil {
			return err
		}
		reply, err := n.executeRequest(requestID, fields)
		if err != nil {
			return err
		}
		return conn.Queue([]byte(requestID + " " + reply + "\n"))
	})
}

func (n *node) executeRequest(requestID string, fields []string) (reply string, err error) {
	switch {
	case !n.isLeader() || n.bugs.ClockLease && (n.leaseOwner != n.id || n.c.Now().After(n.leaseExpiry)):
		return replyRefused, nil
	case len(fields) == 3 && fields[0] == "PUT":
		if n.raft.Propose([]byte(requestID+" "+strings.Join(fields, " "))) != nil {
			return replyRefused, nil
		}
		return replyOK, n.waitForRequest(requestID)
	case len(fields) != 2 || fields[0] != "GET":
		return "", errors.New("expected PUT key value, or GET key")
	case !n.bugs.LeaderRead && !n.bugs.ClockLease:
		n.raft.ReadIndex([]byte(requestID))
		err = n.waitForRequest(requestID)
	}
	return n.values[fields[1]], err
}

func (n *node) allocateRequestID() (requestID string, err error) {
	count := n.requestCount + 1
	if n.bugs.UpdateAcrossYield {
		err = n.c.Checkpoint()
	}
	n.requestCount = count
	return fmt.Sprint(n.processID, "-", count), err
}

// waitForRequest waits until the log is applied up to the request's index.
func (n *node) waitForRequest(requestID string) error {
	n.changed.Broadcast()
	return n.waitUntil(func() bool {
		index, completed := n.requestIndexes[requestID]
		return completed && n.appliedIndex >= index
	})
}
