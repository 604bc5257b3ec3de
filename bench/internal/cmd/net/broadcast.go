package main

import (
	"bufio"
	"io"
	"net"
	"runtime"
	"sync"

	"github.com/bartender/bartender/bench/internal/child"
)

// A room sends each member's messages to all. Members never leave: the process ends with the measurement.
type room struct {
	mu      sync.RWMutex
	members []func(message []byte)
}

// join adds a member and relays its messages, which deliver may keep.
func (r *room) join(conn net.Conn, deliver func(message []byte)) {
	r.mu.Lock()
	r.members = append(r.members, deliver)
	r.mu.Unlock()
	conn.Write(child.Greeting)
	for in := bufio.NewReader(conn); ; {
		message := make([]byte, child.MessageSize)
		if _, err := io.ReadFull(in, message); err != nil {
			return
		}
		r.mu.RLock()
		for _, deliver := range r.members {
			deliver(message)
		}
		r.mu.RUnlock()
	}
}

// joinWithChannel is the usual design: a channel and a bufio.Writer per client, flushed when the channel is empty.
func (r *room) joinWithChannel(conn net.Conn) {
	queue := make(chan []byte, 1024)
	go func() {
		out := bufio.NewWriterSize(conn, 16<<10)
		for message := range queue {
			out.Write(message)
			if len(queue) == 0 {
				out.Flush()
			}
		}
	}()
	r.join(conn, func(message []byte) { queue <- message })
}

// joinWithBuffer is the design of tuned brokers: senders append to a locked buffer, which a writer swaps out.
func (r *room) joinWithBuffer(conn net.Conn) {
	var mu sync.Mutex
	var queued []byte
	filled := sync.NewCond(&mu)
	go func() {
		for spare := []byte(nil); ; {
			mu.Lock()
			for len(queued) == 0 {
				filled.Wait()
			}
			mu.Unlock()
			runtime.Gosched() // other senders may have more for this write
			mu.Lock()
			queued, spare = spare[:0], queued
			mu.Unlock()
			conn.Write(spare)
		}
	}()
	r.join(conn, func(message []byte) {
		mu.Lock()
		if len(queued) == 0 {
			filled.Signal()
		}
		queued = append(queued, message...)
		mu.Unlock()
	})
}
