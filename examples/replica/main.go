// Replica is a key-value store with a primary and a backup, written to be tested with
// package sim. Start both, and send them lines such as "SET color red" and "GET color":
//
//	replica -addr 127.0.0.1:7001 -dir backup-data
//	replica -addr 127.0.0.1:7000 -dir primary-data -backup 127.0.0.1:7001
//
// Its invariant is that a write acknowledged with OK survives the loss of the primary, and
// power failures of both servers. The flags -carry-on and -no-sync each enable a deliberate bug
// that violates it, for the tests to find.
//
// The backup takes over permanently when two seconds have passed since the last request from the
// primary; it waits indefinitely for the first. Each server needs a directory of its own. There
// is no authentication, so expose it only to trusted clients.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

const (
	heartbeatInterval = 500 * time.Millisecond
	backupTimeout     = time.Second
	failoverTimeout   = 2 * time.Second
)

// options are the settings of both kinds of server.
type options struct {
	directory                    string
	ackUnreplicated, ackUnsynced bool // the deliberate bugs
}

func main() {
	addr := flag.String("addr", "127.0.0.1:7000", "address to listen on")
	backupAddr := flag.String("backup", "", "address of the backup; without it, this server is the backup")
	var options options
	flag.StringVar(&options.directory, "dir", "", `directory of the log (default "replica-" and the address)`)
	flag.BoolVar(&options.ackUnreplicated, "carry-on", false, "acknowledge writes that the backup has not confirmed (a bug)")
	flag.BoolVar(&options.ackUnsynced, "no-sync", false, "acknowledge writes that are not durable (a bug)")
	flag.Parse()
	options.directory = cmp.Or(options.directory, "replica-"+*addr)

	server := runBackup(*addr, options)
	if *backupAddr != "" {
		server = runPrimary(*addr, *backupAddr, options)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := bartender.Run(ctx, server); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

// serve listens on addr, and replies to each line with the result of handleCommand for its
// fields.
func serve(c *bartender.Context, addr string, handleCommand func(fields []string) string) error {
	l, err := fibernet.Listen(c, "tcp", addr)
	if err != nil {
		return err
	}
	return l.ServeRequests(fibernet.Handler{Request: func(conn *fibernet.Conn) error {
		line, err := conn.ReadLine()
		if err != nil {
			return err
		}
		return conn.Queue([]byte(handleCommand(strings.Fields(string(line))) + "\n"))
	}})
}

// isCommand reports whether fields is command followed by argCount arguments.
func isCommand(fields []string, command string, argCount int) bool {
	return len(fields) == 1+argCount && fields[0] == command
}

// A peer is a connection to a server, which is dialled on demand.
type peer struct {
	loop *bartender.Context
	addr string
	conn *fibernet.Conn
	lock *bartender.Semaphore // one request at a time
}

func newPeer(c *bartender.Context, addr string) *peer {
	return &peer{loop: c, addr: addr, lock: bartender.NewSemaphore(c, 1)}
}

// sendRequest sends request and returns the reply. On a failure or timeout, the reply starts
// with ERR.
func (p *peer) sendRequest(timeout time.Duration, request string) (reply string) {
	err := p.loop.Timeout(timeout, func() error {
		return p.lock.Do(func() (err error) {
			reply, err = p.roundTrip(request)
			if err != nil && p.conn != nil {
				_ = p.conn.Abort() // otherwise a late reply would be matched to the next request
				p.conn = nil
			}
			return err
		})
	})
	if err != nil {
		return formatReply(err)
	}
	return reply
}

func (p *peer) roundTrip(request string) (reply string, err error) {
	if p.conn == nil {
		p.conn, err = fibernet.Dial(p.loop, "tcp", p.addr)
	}
	if err == nil {
		_, err = fmt.Fprintln(p.conn, request)
	}
	if err != nil {
		return "", err
	}
	line, err := p.conn.ReadLine()
	return strings.TrimSpace(string(line)), err
}

// formatReply returns the reply that reports err, or OK if it is nil.
func formatReply(err error) string {
	if err != nil {
		return "ERR " + err.Error()
	}
	return "OK"
}

func runPrimary(addr, backupAddr string, options options) func(*bartender.Context) error {
	return func(c *bartender.Context) error {
		data, err := openTable(c, options)
		if err != nil {
			return err
		}
		backup := newPeer(c, backupAddr)
		c.Go(func() {
			for c.Sleep(heartbeatInterval) == nil {
				backup.sendRequest(backupTimeout, "BEAT")
			}
		})
		return serve(c, addr, func(fields []string) string {
			switch {
			case isCommand(fields, "SET", 2):
				version := data.nextVersion()
				reply := backup.sendRequest(backupTimeout, fmt.Sprint("COPY ", version, " ", fields[1], " ", fields[2]))
				// The bug: a backup that does not reply may be alive, and about to take over.
				if reply != "OK" && !options.ackUnreplicated {
					return reply
				}
				return formatReply(data.putValue(version, fields[1], fields[2]))
			case isCommand(fields, "GET", 1):
				reply := backup.sendRequest(backupTimeout, "BEAT")
				if reply != "OK" {
					return reply // the backup may have taken over, and have a newer value
				}
				return data.getReply(fields[1])
			}
			return "ERR expected SET key value, or GET key"
		})
	}
}

func runBackup(addr string, options options) func(*bartender.Context) error {
	return func(c *bartender.Context) error {
		data, err := openTable(c, options)
		if err != nil {
			return err
		}
		_, promoted := data.entries[promotedKey]
		var failoverAlarm bartender.Alarm
		resetFailoverAlarm := func() {
			c.DeleteAlarm(failoverAlarm)
			failoverAlarm = c.After(failoverTimeout, func() {
				promoted = true
				c.Logger().Warn("the primary is silent; taking over")
				_ = data.queueValue(1, promotedKey, "") // the Sync of the next SET covers it, or reports its error
			})
		}
		if data.hasClientData() && !promoted {
			resetFailoverAlarm() // the primary may have stopped while the backup was down
		}
		return serve(c, addr, func(fields []string) string {
			switch {
			case promoted && isCommand(fields, "SET", 2):
				return formatReply(data.putValue(data.nextVersion(), fields[1], fields[2]))
			case promoted && isCommand(fields, "GET", 1):
				return data.getReply(fields[1])
			case promoted:
				return "ERR the backup has taken over, and expects SET key value, or GET key"
			case isCommand(fields, "BEAT", 0):
				resetFailoverAlarm()
				return "OK"
			case isCommand(fields, "COPY", 3):
				version, err := strconv.ParseUint(fields[1], 10, 64)
				if err != nil {
					return formatReply(err)
				}
				resetFailoverAlarm()
				return formatReply(data.putValue(version, fields[2], fields[3]))
			}
			return "ERR this is the backup; ask the primary"
		})
	}
}
