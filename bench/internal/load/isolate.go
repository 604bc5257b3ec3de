//go:build linux

package load

import (
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// An isolatedGenerator executes the methods of a Generator on one dedicated thread.
type isolatedGenerator struct {
	inner    Generator
	requests chan func()
}

// DialIsolated calls dial on a new thread that has its own descriptor table, and returns a Generator that runs there.
// RLIMIT_NOFILE bounds each table, so the generators of a row need no higher limit than one generator does.
//
// dial must not share descriptors with other goroutines. Close terminates the thread, which could be any that was not
// locked, so the caller must start child processes that have a Pdeathsig from a locked thread.
func DialIsolated(dial func(addr string) (Generator, error), addr string) (Generator, error) {
	g := &isolatedGenerator{requests: make(chan func())}
	go func() {
		runtime.LockOSThread() // never unlocked, so that no other goroutine sees this descriptor table
		for fn := range g.requests {
			fn()
		}
	}()
	var err error
	g.callOnThread(func() {
		if err = os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_FILES)); err == nil {
			g.inner, err = dial(addr)
		}
	})
	if err != nil {
		close(g.requests)
		return nil, err
	}
	return g, nil
}

func (g *isolatedGenerator) callOnThread(fn func()) {
	done := make(chan struct{})
	g.requests <- func() {
		fn()
		close(done)
	}
	<-done
}

func (g *isolatedGenerator) Run(d time.Duration) (result Result, err error) {
	g.callOnThread(func() { result, err = g.inner.Run(d) })
	return result, err
}

func (g *isolatedGenerator) Close() {
	g.callOnThread(g.inner.Close)
	close(g.requests)
}
