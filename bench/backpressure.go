//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsutil"
	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/bench/internal/proc"
	"github.com/bartender/bartender/bench/internal/table"
)

var totalResidentMemory = table.Column{Name: "Resident MiB", Better: table.Lower}

// slowDialer makes connections with Ethernet's segment size and a small receive buffer. With those of loopback, the
// kernel would buffer megabytes for each.
var slowDialer = net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
	controlErr := raw.Control(func(fd uintptr) {
		err = errors.Join(unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 16<<10), unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, 1460))
	})
	return errors.Join(controlErr, err)
}}

const slowClientTimeout = 30 * time.Second

func stalledBroadcastTable(servers ...server) table.Table {
	return table.Table{
		Title: "Memory of the server after one 16 MiB message to 128 WebSocket clients that do not read", Columns: []table.Column{totalResidentMemory},
		Rows: []table.Row{workload{conns: 128}.newRow("ws-stalled/128/16MiB", measureOnce(sampleStalledBroadcast), servers...)},
	}
}

func slowDownloadTable(servers ...server) table.Table {
	w := workload{conns: 1500, flags: []string{"-page", strconv.Itoa(4 << 20)}}
	return table.Table{
		Title: "Memory of the server during 1,500 downloads of 4 MiB at 40 KiB/s; a reset fails the side", Columns: []table.Column{totalResidentMemory},
		Rows: []table.Row{w.newRow("http/slow-downloads/1500", measureOnce(sampleSlowDownloads), servers...)},
	}
}

func sampleResidentMemory(s *proc.Server) (table.Sample, error) {
	byteCount, err := s.Resident()
	return table.Sample{totalResidentMemory: float64(byteCount) / (1 << 20)}, err
}

// sampleStalledBroadcast measures once every client has received the header of the message.
func sampleStalledBroadcast(s *proc.Server, w workload, _ table.Trial) (table.Sample, error) {
	var sender net.Conn
	var readers []io.Reader
	for range w.conns {
		conn, buffered, _, err := ws.Dialer{NetDial: slowDialer.DialContext}.Dial(context.Background(), "ws://"+s.Addr)
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		var reader io.Reader = conn
		if buffered != nil {
			reader = buffered
		}
		deadlineErr := conn.SetDeadline(time.Now().Add(slowClientTimeout))
		greeting, err := ws.ReadHeader(reader)
		if err == nil {
			_, err = io.CopyN(io.Discard, reader, greeting.Length)
		}
		if err != nil || deadlineErr != nil {
			return nil, errors.Join(err, deadlineErr)
		}
		sender, readers = conn, append(readers, reader)
	}
	if err := wsutil.WriteClientBinary(sender, make([]byte, 16<<20)); err != nil {
		return nil, err
	}
	for _, reader := range readers {
		if _, err := ws.ReadHeader(reader); err != nil {
			return nil, err
		}
	}
	return sampleResidentMemory(s)
}

// sampleSlowDownloads measures after every client has read for 3 s.
func sampleSlowDownloads(s *proc.Server, w workload, _ table.Trial) (table.Sample, error) {
	errs := make([]error, w.conns)
	var clients sync.WaitGroup
	for i := range w.conns {
		conn, err := slowDialer.Dial("tcp", s.Addr)
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		clients.Go(func() { errs[i] = downloadSlowly(conn) })
	}
	clients.Wait()
	if err := errors.Join(errs...); err != nil {
		return nil, fmt.Errorf("%.200s", err)
	}
	return sampleResidentMemory(s)
}

func downloadSlowly(conn net.Conn) error {
	_, err := io.WriteString(conn, "GET "+child.PagePath+" HTTP/1.1\r\nHost: bench\r\n\r\n")
	err = errors.Join(err, conn.SetDeadline(time.Now().Add(slowClientTimeout)))
	buffer := make([]byte, 8<<10)
	for i := 0; i < 15 && err == nil; i++ {
		_, err = io.ReadFull(conn, buffer)
		time.Sleep(200 * time.Millisecond)
	}
	return err
}
