package monitor

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender/monitor/internal/timefmt"
)

// Traffic is a Probe that evaluates the requests which pass through [Traffic.Wrap].
// It is Critical immediately after a panic, Critical when too many requests got a
// 5xx status, and Warning when too many were slow, those still waiting for their
// response included. The zero value is ready; set the fields before first use, and
// do not copy it after.
type Traffic struct {
	Window time.Duration // the length of the sliding window; 1 min
	Slow   time.Duration // a request that takes longer to begin its response is slow; 1 s
	Share  float64       // the fraction of requests that may fail, or be slow; 0.05
	Least  int           // fewer failed or slow requests than this never count; 3

	mu             sync.Mutex
	epoch          time.Time
	buckets        [12]trafficBucket             // a ring buffer; each element covers 1/12 of Window
	activeRequests map[*responseTracker]struct{} // requests that have not ended
	onPanic        func()                        // requests an immediate run of the check
}

// trafficBucket aggregates the requests that ended in one time slice.
type trafficBucket struct {
	sequence                           int64 // the result of getBucketSequence for that slice
	totalCount, failedCount, slowCount int
	totalLatency                       time.Duration
	lastPanic                          string
}

// Validate returns an error if a field is out of range.
func (t *Traffic) Validate() error {
	if t.Window < 0 || t.Slow < 0 || t.Least < 0 || !(t.Share >= 0 && t.Share < 1) {
		return fmt.Errorf("no field may be negative, and Share must be below 1: Window=%v, Slow=%v, Share=%v, Least=%d", t.Window, t.Slow, t.Share, t.Least)
	}
	return nil
}

func (t *Traffic) attachToCheck(s *scheduler, c *checkState) {
	t.mu.Lock()
	defer t.mu.Unlock()
	// If emitSignal fails, the next scheduled run sees the panic.
	t.onPanic = func() { s.emitSignal(func() { s.runUnlessOutage(c) }) }
}

func (t *Traffic) evaluationWindow() time.Duration { return cmp.Or(t.Window, time.Minute) }
func (t *Traffic) slowThreshold() time.Duration    { return cmp.Or(t.Slow, time.Second) }

// getBucketSequence returns the number of time slices since t.epoch. The caller must have locked t.mu.
func (t *Traffic) getBucketSequence() int64 {
	if t.epoch.IsZero() {
		t.epoch = time.Now()
	}
	return int64(time.Since(t.epoch) / max(t.evaluationWindow()/time.Duration(len(t.buckets)), 1))
}

// Wrap returns a handler that records next's responses without changing them:
// a panic propagates to net/http. It is safe for concurrent use.
func (t *Traffic) Wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		rw := &responseTracker{ResponseWriter: w, start: time.Now()}
		t.beginRequest(rw)
		defer func() {
			v, cause := recover(), ""
			if v != nil && v != http.ErrAbortHandler {
				// The pattern, unlike the path, contains no client input.
				cause = fmt.Sprintf("panic in %s: %v", cmp.Or(r.Pattern, "a handler"), v)
			}
			rw.recordStatus(http.StatusOK)
			t.endRequest(rw, cause)
			if v != nil {
				panic(v)
			}
		}()
		next.ServeHTTP(rw, r)
	})
}

func (t *Traffic) beginRequest(rw *responseTracker) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.activeRequests == nil {
		t.activeRequests = map[*responseTracker]struct{}{}
	}
	t.activeRequests[rw] = struct{}{}
}

func (t *Traffic) endRequest(rw *responseTracker, panicCause string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.activeRequests, rw)
	sequence := t.getBucketSequence()
	bucket := &t.buckets[sequence%int64(len(t.buckets))]
	if bucket.sequence != sequence {
		*bucket = trafficBucket{sequence: sequence}
	}
	bucket.totalCount++
	bucket.totalLatency += rw.latency
	if rw.status >= 500 || panicCause != "" {
		bucket.failedCount++
	}
	if rw.latency > t.slowThreshold() {
		bucket.slowCount++
	}
	if panicCause != "" {
		bucket.lastPanic = panicCause
		if t.onPanic != nil {
			t.onPanic()
		}
	}
}

// Check evaluates the requests of the last Window.
func (t *Traffic) Check(context.Context) Result {
	t.mu.Lock()
	defer t.mu.Unlock()
	var sum trafficBucket
	bucketCount, current := int64(len(t.buckets)), t.getBucketSequence()
	for sequence := max(current-bucketCount+1, 0); sequence <= current; sequence++ {
		if b := t.buckets[sequence%bucketCount]; b.sequence == sequence {
			sum = trafficBucket{0, sum.totalCount + b.totalCount, sum.failedCount + b.failedCount, sum.slowCount + b.slowCount,
				sum.totalLatency + b.totalLatency, cmp.Or(b.lastPanic, sum.lastPanic)}
		}
	}
	// A hung handler never reaches endRequest, so count slow active requests here.
	for rw := range t.activeRequests {
		if elapsed := time.Since(rw.start); elapsed > t.slowThreshold() && !rw.hasStatus.Load() {
			sum.totalCount, sum.slowCount, sum.totalLatency = sum.totalCount+1, sum.slowCount+1, sum.totalLatency+elapsed
		}
	}
	exceedsLimit := func(n int) bool {
		return n >= cmp.Or(t.Least, 3) && float64(n) > cmp.Or(t.Share, 0.05)*float64(sum.totalCount)
	}
	switch {
	case sum.lastPanic != "":
		return Result{Level: Critical, Cause: sum.lastPanic}
	case exceedsLimit(sum.failedCount):
		return Critical.Resultf("%d of %d requests in %s failed", sum.failedCount, sum.totalCount, Age(t.evaluationWindow()))
	case exceedsLimit(sum.slowCount):
		return Warning.Resultf("%d of %d requests in %s took over %v", sum.slowCount, sum.totalCount, Age(t.evaluationWindow()), t.slowThreshold())
	case sum.totalCount == 0:
		return OK.Resultf("no requests in %s", Age(t.evaluationWindow()))
	}
	return OK.Resultf("%d requests in %s, %d failed, mean %s", sum.totalCount, Age(t.evaluationWindow()), sum.failedCount, timefmt.FormatLatency(sum.totalLatency.Seconds()/float64(sum.totalCount)))
}

// responseTracker records a response's status and its time to first byte. With
// that measure, downloads, event streams and WebSockets do not count as slow.
type responseTracker struct {
	http.ResponseWriter
	start     time.Time
	hasStatus atomic.Bool // status != 0, for other goroutines
	latency   time.Duration
	status    int
}

func (r *responseTracker) recordStatus(status int) {
	if r.status == 0 {
		r.status, r.latency = status, time.Since(r.start)
		r.hasStatus.Store(true)
	}
}

func (r *responseTracker) WriteHeader(status int) {
	if status >= 200 || status == http.StatusSwitchingProtocols {
		r.recordStatus(status)
	}
	r.ResponseWriter.WriteHeader(status)
}

func (r *responseTracker) Write(p []byte) (int, error) {
	r.recordStatus(http.StatusOK)
	return r.ResponseWriter.Write(p)
}

// The following methods preserve the interfaces that handlers reach by type assertion or http.ResponseController.

func (r *responseTracker) Unwrap() http.ResponseWriter { return r.ResponseWriter }

func (r *responseTracker) ReadFrom(src io.Reader) (int64, error) {
	r.recordStatus(http.StatusOK)
	return io.Copy(r.ResponseWriter, src)
}

func (r *responseTracker) Flush() { r.FlushError() }

func (r *responseTracker) FlushError() error {
	r.recordStatus(http.StatusOK)
	return http.NewResponseController(r.ResponseWriter).Flush()
}

func (r *responseTracker) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	r.recordStatus(http.StatusSwitchingProtocols)
	return http.NewResponseController(r.ResponseWriter).Hijack()
}
