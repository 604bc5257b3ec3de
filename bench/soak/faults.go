package main

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/faults"
)

// A faultInjector injects system call errors, descriptor exhaustion and concurrent posts from outside the loop.
type faultInjector struct {
	*counters
	loop             *bartender.Context
	seed             uint64
	calls            atomic.Uint64
	isFDLimitLowered atomic.Bool
}

// start injects faults until stop is called.
func (t *faultInjector) start() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	for range 4 {
		workers.Go(func() { t.checkPostOrder(ctx) })
	}
	workers.Go(func() {
		for ctx.Err() == nil {
			undo := faults.Inject(config.Of(t.loop).Kernel, t.chooseFault)
			time.Sleep(250 * time.Millisecond)
			t.withFDsExhausted(func() { time.Sleep(30 * time.Millisecond) })
			undo()
			time.Sleep(120 * time.Millisecond)
		}
	})
	return func() {
		cancel()
		workers.Wait()
	}
}

// chooseFault implements faults.Fault: it picks an errno or a short transfer for one system call.
func (t *faultInjector) chooseFault(op faults.Op, _, n int) (int, syscall.Errno) {
	random := rand.NewPCG(t.seed, t.calls.Add(1)).Uint64()
	switch perMille := random % 1000; {
	case op == faults.Accept && t.isFDLimitLowered.Load():
		t.add(acceptsWithoutFD, 1)
	case perMille < 20:
		t.add(injectedEINTR, 1)
		return 0, syscall.EINTR
	case perMille < 25:
		t.add(injectedNoBuf, 1)
		return 0, syscall.ENOBUFS
	case perMille < 35 && op == faults.Accept:
		t.add(injectedNoFD, 1)
		return 0, syscall.EMFILE
	case perMille < 100 && n > 1:
		t.add(injectedShort, 1)
		return 1 + int(random>>33)%(n-1), 0
	}
	return n, 0
}

// withFDsExhausted runs fn with RLIMIT_NOFILE lowered to 3, so that no descriptor can be opened.
func (t *faultInjector) withFDsExhausted(fn func()) {
	var original syscall.Rlimit
	child.Check(syscall.Getrlimit(syscall.RLIMIT_NOFILE, &original))
	child.Check(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: original.Max}))
	t.isFDLimitLowered.Store(true)
	fn()
	t.isFDLimitLowered.Store(false)
	child.Check(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &original))
}

// checkPostOrder checks that one goroutine's posts each run once, in order.
func (t *faultInjector) checkPostOrder(ctx context.Context) {
	const burst = 50
	for sent, ran := 0, 0; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
		for range burst {
			n := sent
			sent++
			child.Check(t.loop.Post(func() {
				ran++
				if ran != n+1 {
					t.reportFault("post %d ran at position %d", n+1, ran)
				}
			}))
		}
		child.Check(t.loop.Call(context.Background(), func() error {
			if ran != sent {
				t.reportFault("%d of %d posts have run", ran, sent)
			}
			return nil
		}))
		t.add(posts, burst)
	}
}
