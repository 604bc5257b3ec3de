//go:build linux

package ops

import (
	"context"
	"time"

	"github.com/bartender/bartender"
)

func returnConstant(context.Context) (int, error) { return 42, nil }

var bridgeOps = []Op{{
	Name: "offload", Unit: "fibers", Sizes: []int{1, 10}, Against: "a new goroutine, and a channel for its result",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		m.measureConcurrent(newFiberRunner(c), size, func() { assertEqual(must(bartender.Offload(c, returnConstant)), 42) })
	},
	runStd: measureGoroutineCalls,
}, {
	Name: "task", Unit: "fibers", Sizes: []int{1, 10}, Against: "a new goroutine, and a channel for its result",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		m.measureConcurrent(newFiberRunner(c), size, func() { assertEqual(must(bartender.StartTask(c, returnConstant).Value()), 42) })
	},
	runStd: measureGoroutineCalls,
}, {
	Name: "call", Unit: "callers", Sizes: []int{1, 10}, Against: "request and reply channels to an owning goroutine",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		runOffLoop(c, func() { m.measureConcurrent(runGoroutines, size, newLoopCaller(c)) })
	},
	runStd: func(m *meter, size int) { m.measureConcurrent(runGoroutines, size, newOwnerCaller()) },
}, {
	Name: "call-after-pause", Unit: "us", Sizes: []int{1000}, Percentile: 50, Against: "the same; the median, with the owner asleep",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		runOffLoop(c, func() { measureCallAfterSleep(m, size, newLoopCaller(c)) })
	},
	runStd: func(m *meter, size int) { measureCallAfterSleep(m, size, newOwnerCaller()) },
}, {
	Name: "post", Unit: "senders", Sizes: []int{1, 10}, Against: "a buffered channel of functions",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		runOffLoop(c, func() { measurePosts(m, size, func(fn func()) { panicOnError(c.Post(fn)) }) })
	},
	runStd: func(m *meter, size int) {
		post := startOwnerGoroutine()
		measurePosts(m, size, func(fn func()) { post <- fn })
	},
}, {
	Name: "recv", Unit: "slots", Sizes: []int{16, 160}, Against: "a receive in a goroutine",
	runBartender: func(c *bartender.Context, m *meter, size int) {
		measureReceives(m, size, func(ch <-chan int) int { return must(bartender.Recv(c, ch)) })
	},
	runStd: func(m *meter, size int) { measureReceives(m, size, func(ch <-chan int) int { return <-ch }) },
}}

func measureGoroutineCalls(m *meter, size int) {
	m.measureConcurrent(runGoroutines, size, func() {
		result := make(chan int, 1)
		go func() { result <- must(returnConstant(context.Background())) }()
		assertEqual(<-result, 42)
	})
}

// runOffLoop runs fn on a goroutine, and leaves the loop idle meanwhile.
func runOffLoop(c *bartender.Context, fn func()) {
	must(bartender.Offload(c, func(context.Context) (struct{}, error) {
		fn()
		return struct{}{}, nil
	}))
}

// postBatchSize is how many functions a sender posts before it waits for them to run.
const postBatchSize = 256

// startOwnerGoroutine starts a goroutine that runs the functions sent to it.
func startOwnerGoroutine() chan<- func() {
	post := make(chan func(), 10*postBatchSize)
	go func() {
		for fn := range post {
			fn()
		}
	}()
	return post
}

func newLoopCaller(c *bartender.Context) func() {
	return func() { panicOnError(c.Call(context.Background(), returnNil)) }
}

func newOwnerCaller() func() {
	post := startOwnerGoroutine()
	return func() {
		reply := make(chan error, 1)
		post <- func() { reply <- returnNil() }
		panicOnError(<-reply)
	}
}

func measureCallAfterSleep(m *meter, micros int, call func()) {
	m.measureAfterPause(func() { time.Sleep(time.Duration(micros) * time.Microsecond) }, call)
}

func measurePosts(m *meter, senders int, post func(func())) {
	m.measureBatches(senders*postBatchSize, func(n int) {
		runGoroutines(senders, func(int) {
			ran := make(chan struct{}, 1)
			last := func() { ran <- struct{}{} }
			for range n {
				for range postBatchSize - 1 {
					post(noop)
				}
				post(last)
				<-ran
			}
		})
	})
}

func measureReceives(m *meter, slots int, receive func(<-chan int) int) {
	ch := make(chan int, slots)
	m.measureBatches(1, func(n int) {
		go func() {
			for i := range n {
				ch <- i
			}
		}()
		for i := range n {
			assertEqual(receive(ch), i)
		}
	})
}
