package raft

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

const (
	peerPort, clientPort = ":7000", ":7001"
	dialTimeout          = 200 * time.Millisecond
	outboxCapacity       = 64 // messages beyond it are dropped, and raft sends them again
)

func formatHostName(id uint64) string { return fmt.Sprint("node", id) }

func dialWithTimeout(c *bartender.Context, address string) (conn *fibernet.Conn, err error) {
	err = c.Timeout(dialTimeout, func() error {
		conn, err = fibernet.Dial(c, "tcp", address)
		return err
	})
	return conn, err
}

// sendMessages sends the messages of outbox to the node id, each preceded by its length.
func sendMessages(c *bartender.Context, id uint64, outbox *bartender.Chan[*raftpb.Message]) error {
	var conn *fibernet.Conn
	for {
		message, err := outbox.Recv()
		if err != nil {
			return err
		}
		if conn == nil {
			if conn, err = dialWithTimeout(c, formatHostName(id)+peerPort); err != nil {
				continue
			}
		}
		payload, _ := proto.Marshal(message)
		if conn.Queue(binary.BigEndian.AppendUint32(nil, uint32(len(payload))), payload) != nil {
			conn.Abort()
			conn = nil
		}
	}
}

// receiveMessage passes one message from a peer to raft.
func (n *node) receiveMessage(conn *fibernet.Conn) error {
	header, err := conn.ReadN(4)
	if err != nil {
		return err
	}
	payload, err := conn.ReadN(int(binary.BigEndian.Uint32(header)))
	if err != nil {
		return err
	}
	message := new(raftpb.Message)
	if err := proto.Unmarshal(payload, message); err != nil {
		return err
	}
	_ = n.raft.Step(message) // raft drops a message that it cannot use
	n.changed.Broadcast()
	return nil
}
