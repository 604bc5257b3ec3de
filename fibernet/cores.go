package fibernet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/bartender/bartender"
)

// maxPendingConnsPerCore is the number of connections that may be queued for one core to
// accept.
const maxPendingConnsPerCore = 128

// A core is the per-Context state of ServeCores.
type core struct {
	index        int
	group        *coreGroup
	pendingConns *bartender.Chan[pendingConn]

	// distributeConns reads these fields from another goroutine.
	pendingCount atomic.Int64 // assigned to this core, and not yet accepted
	openCount    atomic.Int64
	maxConns     atomic.Int64 // from SetMaxConns
	closed       atomic.Bool
}

// Core returns the index of l among Cores. Any goroutine.
func (l *Listener) Core() int {
	if l.core == nil {
		return 0
	}
	return l.core.index
}

// Cores returns the Listener of each Context of ServeCores, or only l if l is not from
// ServeCores. To run code on another core, use Context.CallOn or Context.Post with its
// Context. To move a connection there, use Conn.MoveTo. Any goroutine.
func (l *Listener) Cores() []*Listener {
	if l.core == nil {
		return []*Listener{l}
	}
	return slices.Clone(l.core.group.listeners)
}

// ServeCores serves one address with n Contexts, or GOMAXPROCS of them if n is zero. Each
// runs serve as bartender.Run does, with opts, on its own goroutine and with its own
// Listener. An additional Context accepts connections, and assigns each to the core that
// has the fewest.
//
// When ctx is done or any serve returns, all are cancelled, so that Serve and
// ServeRequests drain. They return once the handlers of all cores have ended, and every
// Context runs until the last serve has returned, so cores can use MoveTo and CallOn during
// the shutdown. ServeCores returns their errors, or else ctx's. It blocks, so call it from an
// ordinary goroutine.
func ServeCores(ctx context.Context, network, address string, n int, serve func(*bartender.Context, *Listener) error, opts ...bartender.Option) error {
	return ListenConfig{}.ServeCores(ctx, network, address, n, serve, opts...)
}

// ServeCores is the function ServeCores with lc's settings.
func (lc ListenConfig) ServeCores(ctx context.Context, network, address string, n int, serve func(*bartender.Context, *Listener) error, opts ...bartender.Option) error {
	switch {
	case serve == nil:
		return errNilFunc
	case n < 0:
		return fmt.Errorf("fibernet: ServeCores: negative number of Contexts n=%d", n)
	case n == 0:
		n = runtime.GOMAXPROCS(0)
	}
	groupCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	t := &coreGroup{ctx: groupCtx, serve: serve, cancel: cancel, listeners: make([]*Listener, n), started: newBarrier(n), finished: newBarrier(n)}
	errs := make([]error, n+1)
	var goroutines sync.WaitGroup
	errs[n] = bartender.Run(groupCtx, func(c *bartender.Context) error {
		source, err := lc.Listen(c, network, address)
		if err != nil {
			return err
		}
		for i := range n {
			startGoroutineAndWait(c, &goroutines, func(signalStarted func()) { errs[i] = t.runCore(groupCtx, source, i, signalStarted, opts) })
		}
		if err := t.started.wait(c); err != nil {
			return err
		}
		if err := source.distributeConns(t.listeners); err != nil {
			return err
		}
		_ = source.close()
		return t.finished.wait(c)
	}, opts...)
	cancel()
	goroutines.Wait()
	errs = slices.DeleteFunc(errs, func(err error) bool {
		_, isJoined := err.(interface{ Unwrap() []error })
		return err == nil || errors.Is(err, bartender.ErrCanceled) && !isJoined
	})
	if len(errs) == 0 {
		return cmp.Or(ctx.Err(), t.firstErr)
	}
	return errors.Join(errs...)
}

// startGoroutineAndWait calls run on a new goroutine, and waits until run has called
// signalStarted or returned. Cores therefore start in index order, which keeps a
// simulation deterministic.
func startGoroutineAndWait(c *bartender.Context, goroutines *sync.WaitGroup, run func(signalStarted func())) {
	start := func(context.Context) (none struct{}, _ error) {
		running := make(chan struct{})
		signalStarted := sync.OnceFunc(func() { close(running) })
		goroutines.Go(func() {
			defer signalStarted()
			run(signalStarted)
		})
		<-running
		return none, nil
	}
	_ = c.Shield(func() error {
		_, err := bartender.Offload(c, start)
		return err
	})
}

// A coreGroup is the state that the cores of one ServeCores call share.
type coreGroup struct {
	serve             func(*bartender.Context, *Listener) error
	ctx               context.Context // done once the cores are shutting down
	cancel            context.CancelFunc
	listeners         []*Listener  // by core index; filled before any serve function is called
	handlerCount      atomic.Int64 // the sum of server.handlerCount
	started, finished *barrier
	firstErrOnce      sync.Once
	firstErr          error // of the first serve to return, which cancelled the others
}

func (t *coreGroup) runCore(ctx context.Context, source *Listener, index int, signalStarted func(), opts []bartender.Option) error {
	finish := sync.OnceFunc(func() {
		t.cancel()
		t.finished.arrive()
	})
	defer finish() // in case Run fails before it calls the function
	return bartender.Run(ctx, func(c *bartender.Context) error {
		signalStarted()
		l := &Listener{sock: socket{local: newEndpoint(c, source.Addr())}, limiter: source.limiter}
		l.core = &core{index: index, group: t, pendingConns: bartender.NewChan[pendingConn](c, math.MaxInt)}
		l.sock.holdLoop()
		defer func() {
			_ = l.close()
			finish()
			_ = c.Shield(func() error { return t.finished.wait(c) })
		}()
		t.listeners[index] = l
		t.started.arrive()
		if err := t.started.wait(c); err != nil {
			return err
		}
		err := t.serve(c, l)
		t.firstErrOnce.Do(func() { t.firstErr = err })
		return err
	}, opts...)
}

// addHandlerCount adds delta to the number of connections whose handlers have not ended.
func (s *server) addHandlerCount(delta int) {
	s.handlerCount += delta
	if s.listener.core == nil {
		return
	}
	group := s.listener.core.group
	if group.handlerCount.Add(int64(delta)) > 0 || group.ctx.Err() == nil {
		return
	}
	for _, l := range group.listeners {
		_ = l.Context().Post(func() { // fails only if that core has finished
			if l.server != nil {
				l.server.notifyDrainWaiters()
			}
		})
	}
}

// expectsMovedConns reports whether all cores are shutting down, and one has a handler that can
// still call MoveTo.
func (s *server) expectsMovedConns() bool {
	k := s.listener.core
	return k != nil && s.state == serverDraining && k.group.ctx.Err() != nil && k.group.handlerCount.Load() > 0
}

// A barrier closes done once arrive has been called remainingCount times.
type barrier struct {
	remainingCount atomic.Int64
	done           chan struct{}
}

func newBarrier(n int) *barrier {
	b := &barrier{done: make(chan struct{})}
	b.remainingCount.Store(int64(n))
	return b
}

func (b *barrier) arrive() {
	remainingCount := b.remainingCount.Add(-1)
	if remainingCount == 0 {
		close(b.done)
	}
}

func (b *barrier) wait(c *bartender.Context) error {
	_, err := bartender.Recv(c, b.done)
	if errors.Is(err, bartender.ErrClosed) {
		return nil
	}
	return err
}

// distributeConns accepts connections on l and assigns them to cores. While every core has
// maxPendingConnsPerCore pending, new connections stay in the kernel's accept queue.
func (l *Listener) distributeConns(cores []*Listener) error {
	for startIndex := 0; ; {
		a, err := l.acceptNext()
		if err != nil {
			return l.sock.wrapError("accept", err)
		}
		target := findLeastLoadedCore(cores, startIndex)
		for ; target == nil; target = findLeastLoadedCore(cores, startIndex) {
			if !slices.ContainsFunc(cores, func(core *Listener) bool { return !core.core.closed.Load() }) {
				l.closePendingConn(a)
				return nil // every core is closed, so the caller closes l
			}
			if err := l.sock.loop().Sleep(minAcceptBackoff); err != nil {
				l.closePendingConn(a)
				return err
			}
		}
		target.core.pendingCount.Add(1)
		if err := target.Context().Post(func() { target.enqueuePendingConn(a) }); err != nil {
			l.closePendingConn(a)
		}
		startIndex = target.core.index + 1 // round-robin among equally loaded cores
	}
}

// findLeastLoadedCore returns the open core with the fewest connections among those with
// fewer than maxPendingConnsPerCore pending, or nil. It returns a core that has reached
// maxConns only if all have. The search begins at startIndex.
func findLeastLoadedCore(cores []*Listener, startIndex int) (best *Listener) {
	const atLimitPenalty = 1 << 40
	minLoad := int64(math.MaxInt64)
	for i := range cores {
		l := cores[(startIndex+i)%len(cores)]
		pendingCount, limit := l.core.pendingCount.Load(), l.core.maxConns.Load()
		load := pendingCount + l.core.openCount.Load()
		if limit > 0 && load >= limit {
			load += atLimitPenalty
		}
		if load < minLoad && pendingCount < maxPendingConnsPerCore && !l.core.closed.Load() {
			best, minLoad = l, load
		}
	}
	return best
}

// publishLoad stores l's connection count and limit for distributeConns, if l is from
// ServeCores.
func (l *Listener) publishLoad() {
	if l.core == nil {
		return
	}
	l.core.maxConns.Store(int64(l.maxConns))
	if l.server != nil {
		l.core.openCount.Store(int64(l.server.socketCount))
	}
}

func (l *Listener) enqueuePendingConn(a pendingConn) {
	sent, _ := l.core.pendingConns.TrySend(a)
	if !sent {
		l.closePendingConn(a) // l has been closed
	}
}

func (l *Listener) closePendingConn(a pendingConn) {
	if a.detached != nil {
		_ = a.detached.Close()
	} else {
		_ = l.sock.local.kernel.Close(a.fd)
	}
}

func (k *core) receiveConn() (pendingConn, error) {
	a, err := k.pendingConns.Recv()
	if err == nil {
		k.pendingCount.Add(-1)
	}
	return a, err
}

func (l *Listener) closeCore() {
	l.core.closed.Store(true)
	l.core.pendingConns.Close()
	for l.core.pendingConns.Len() > 0 {
		a, _, _ := l.core.pendingConns.TryRecv()
		l.closePendingConn(a)
	}
}
