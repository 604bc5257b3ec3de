//go:build linux

package ops

import (
	"context"
	"reflect"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/bartender/bartender"
)

var fiberOps = []Op{{
	Name: "ping-pong", Unit: "pairs", Sizes: []int{1, 10}, Against: "two unbuffered channels",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		ch := makeSlice(2*size, func() *bartender.Chan[int] { return bartender.NewChan[int](c, 0) })
		m.measurePairs(newFiberRunner(c), size,
			func(i int) { panicOnError(ch[i].Send(i)); assertEqual(must(ch[size+i].Recv()), i) },
			func(i int) { panicOnError(ch[size+i].Send(must(ch[i].Recv()))) })
	},
	runStd: func(m *meter, size int) {
		ch := makeSlice(2*size, func() chan int { return make(chan int) })
		m.measurePairs(runGoroutines, size,
			func(i int) { ch[i] <- i; assertEqual(<-ch[size+i], i) },
			func(i int) { ch[size+i] <- <-ch[i] })
	},
}, {
	Name: "chan", Unit: "slots", Sizes: []int{16, 160}, Against: "a buffered channel",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		ch := bartender.NewChan[int](c, size)
		m.measurePairs(newFiberRunner(c), 1, func(int) { panicOnError(ch.Send(1)) }, func(int) { assertEqual(must(ch.Recv()), 1) })
	},
	runStd: func(m *meter, size int) {
		ch := make(chan int, size)
		m.measurePairs(runGoroutines, 1, func(int) { ch <- 1 }, func(int) { assertEqual(<-ch, 1) })
	},
}, {
	Name: "select", Unit: "cases", Sizes: []int{2, 20}, Against: "`select` for 2 cases, else `reflect.Select`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		ch := makeSlice(size, func() *bartender.Chan[int] { return bartender.NewChan[int](c, 0) })
		var actual, sent int
		cases := make([]bartender.Case, size)
		for i := range cases {
			cases[i] = ch[i].RecvCase(&actual)
		}
		m.measurePairs(newFiberRunner(c), 1,
			func(int) { sent = (sent + 1) % size; panicOnError(ch[sent].Send(sent)) },
			func(int) { i := must(c.Select(cases...)); assertEqual(actual, i) })
	},
	runStd: func(m *meter, size int) {
		ch := makeSlice(size, func() chan int { return make(chan int) })
		cases := make([]reflect.SelectCase, size)
		for i := range cases {
			cases[i] = reflect.SelectCase{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(ch[i])}
		}
		receive := func(int) { i, actual, _ := reflect.Select(cases); assertEqual(int(actual.Int()), i) }
		if size == 2 {
			receive = func(int) {
				select {
				case actual := <-ch[0]:
					assertEqual(actual, 0)
				case actual := <-ch[1]:
					assertEqual(actual, 1)
				}
			}
		}
		sent := 0
		m.measurePairs(runGoroutines, 1, func(int) { sent = (sent + 1) % size; ch[sent] <- sent }, receive)
	},
}, {
	Name: "spawn-join", Unit: "at-once", Sizes: []int{1, 100, 1000}, Against: "`sync.WaitGroup.Go`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		all := make([]*bartender.Fiber, size)
		m.measureCalls(size, func() {
			for i := range all {
				all[i] = c.Go(noop)
			}
			for _, f := range all {
				panicOnError(f.Wait())
			}
		})
	},
	runStd: func(m *meter, size int) {
		var wg sync.WaitGroup
		m.measureCalls(size, func() {
			for range size {
				wg.Go(noop)
			}
			wg.Wait()
		})
	},
}, {
	Name: "group", Unit: "children", Sizes: []int{10, 100}, Against: "`errgroup.WithContext`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		m.measureCalls(size, func() {
			panicOnError(c.Group(func(g *bartender.Group) error {
				for range size {
					g.Go(returnNil)
				}
				return nil
			}))
		})
	},
	runStd: func(m *meter, size int) {
		m.measureCalls(size, func() {
			g, _ := errgroup.WithContext(context.Background())
			for range size {
				g.Go(returnNil)
			}
			panicOnError(g.Wait())
		})
	},
}, {
	Name: "spawn-cancel", Unit: "at-once", Sizes: []int{100, 1000}, Against: "`context.WithCancel`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		all, never := make([]*bartender.Fiber, size), bartender.NewChan[int](c, 0)
		wait := func() { _, err := never.Recv(); assertEqual(err, context.Canceled) }
		m.measureCalls(size, func() {
			for i := range all {
				all[i] = c.Go(wait)
			}
			panicOnError(c.Yield())
			for _, f := range all {
				f.Cancel()
			}
			for _, f := range all {
				panicOnError(f.Wait())
			}
		})
	},
	runStd: func(m *meter, size int) {
		var wg sync.WaitGroup
		never := make(chan int)
		m.measureCalls(size, func() {
			ctx, cancel := context.WithCancel(context.Background())
			wait := func() {
				select {
				case <-never:
				case <-ctx.Done():
				}
			}
			for range size {
				wg.Go(wait)
			}
			runtime.Gosched()
			cancel()
			wg.Wait()
		})
	},
}, {
	Name: "yield", Unit: "fibers", Sizes: []int{10, 100}, Against: "`runtime.Gosched`",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		m.measureConcurrent(newFiberRunner(c), size, func() { panicOnError(c.Yield()) })
	},
	runStd: func(m *meter, size int) { m.measureConcurrent(runGoroutines, size, runtime.Gosched) },
}, {
	Name: "semaphore", Unit: "fibers", Sizes: []int{10, 100}, Against: "a channel of 4 slots, held across a yield",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		sem, yield := bartender.NewSemaphore(c, 4), c.Yield
		m.measureConcurrent(newFiberRunner(c), size, func() { panicOnError(sem.Do(yield)) })
	},
	runStd: func(m *meter, size int) {
		sem := make(chan struct{}, 4)
		m.measureConcurrent(runGoroutines, size, func() { sem <- struct{}{}; runtime.Gosched(); <-sem })
	},
}, {
	Name: "semaphore-free", Unit: "fibers", Sizes: []int{1, 10}, Against: "`sync.Mutex`, not held across a wait",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		sem, count := bartender.NewSemaphore(c, 1), 0
		add := func() error { count++; return nil }
		m.measureConcurrent(newFiberRunner(c), size, func() { panicOnError(sem.Do(add)) })
	},
	runStd: func(m *meter, size int) {
		var mu sync.Mutex
		count := 0
		m.measureConcurrent(runGoroutines, size, func() { mu.Lock(); count++; mu.Unlock() })
	},
}}
