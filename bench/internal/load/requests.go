//go:build linux

package load

import "time"

// requestScheduler keeps one request at a time going on each connection of a loop.
type requestScheduler struct {
	*loop
	rate int // as Echo.Rate
	// start sends a request, whose latency counts from since.
	start func(id int, startTime time.Duration) error
	idle  chan int // connections with no request, the longest idle first
	end   time.Duration
}

func newRequestScheduler(l *loop, rate int, start func(id int, startTime time.Duration) error) requestScheduler {
	idle := make(chan int, len(l.fds))
	for id := range l.fds {
		idle <- id
	}
	return requestScheduler{loop: l, rate: rate, start: start, idle: idle}
}

// run implements Generator.Run. handle must call completeRequest at the end of each reply.
func (r *requestScheduler) run(d time.Duration, handle func(id int, events uint32) error) (Result, error) {
	began, conns := r.beginRun(), len(r.fds)
	r.end = began + d
	total := conns // requests that this loop starts; without a rate, each reply starts another
	if r.rate > 0 {
		total = max(1, int(d.Seconds()*float64(r.rate)))
	}
	for started := 0; started < total || len(r.idle) < conns; {
		for ; started < total && len(r.idle) > 0; started++ {
			now := r.now()
			due := now
			if r.rate > 0 {
				due = began + time.Duration(started)*time.Second/time.Duration(r.rate)
			}
			if due > now {
				break
			}
			if err := r.start(<-r.idle, due); err != nil {
				return Result{}, err
			}
		}
		if err := r.poll(handle); err != nil {
			return Result{}, err
		}
	}
	return r.buildResult(len(r.latencies), began), nil
}

// completeRequest ends the request of connection id, and starts its next if that is due.
func (r *requestScheduler) completeRequest(id int, startTime time.Duration) error {
	now := r.now()
	r.latencies = append(r.latencies, now-startTime)
	if r.rate == 0 && now < r.end {
		return r.start(id, now)
	}
	r.idle <- id
	return nil
}
