// Package yield lets a goroutine that always has work yield its thread to others.
//
// Go preempts such a goroutine only every 10 ms, and polls the network no more often
// than that while every thread is busy. Without this package, a goroutine that a
// busy loop starts or wakes would wait that long.
package yield

import (
	"os"
	"runtime"
	"syscall"
	"time"
)

const (
	// yieldInterval is how long the owner works without sleeping before a yield is due.
	yieldInterval = 500 * time.Microsecond
	// A yield that lasts at most shortYieldThreshold does not delay the next yield.
	shortYieldThreshold = time.Millisecond
	// samplingCooldown is how long after nextYieldAt every yield is still timed.
	samplingCooldown = 20 * time.Millisecond
	// minKernelSleep is less than any sleep in the kernel takes.
	minKernelSleep = 5 * time.Microsecond
)

var epoch = time.Now()

// A Yielder is the state of one owning goroutine. The zero Yielder is ready for use.
//
// So that other goroutines cannot starve the owner, it does not yield again until it
// has run for as long as the last yield took.
type Yielder struct {
	nextYieldAt       time.Duration // since epoch
	workTime          time.Duration // since the owner last slept or yielded
	lastWork          time.Duration // the duration of the latest RecordWork
	lastEnd           time.Duration // and its end time
	untimedYieldsLeft int           // yields that may follow without reading the clock
	selfPipe          *selfPipe
}

// Yield lets runnable goroutines run, unless it is called before nextYieldAt.
func (t *Yielder) Yield() {
	if t.untimedYieldsLeft > 0 && !t.IsDue() {
		t.untimedYieldsLeft--
		t.workTime = 0
		runtime.Gosched()
		return
	}
	t.timeYield(runtime.Gosched)
}

// timeYield calls yield and records its duration. Before nextYieldAt it does nothing.
func (t *Yielder) timeYield(yield func()) {
	start := time.Since(epoch)
	if start < t.nextYieldAt {
		return
	}
	yield()
	end := time.Since(epoch)
	t.recordYield(end, end-start)
}

// recordYield records a yield of the given duration that ended at end.
func (t *Yielder) recordYield(end, duration time.Duration) {
	t.workTime = 0
	switch {
	case duration > shortYieldThreshold:
		t.nextYieldAt, t.untimedYieldsLeft = end+duration, 0
	case end > t.nextYieldAt+samplingCooldown:
		t.untimedYieldsLeft = 7 // reading the clock costs as much as the yield itself
	}
}

// RecordWork records an interval of work. All calls must use the same clock.
func (t *Yielder) RecordWork(from, to time.Duration) {
	if from-t.lastEnd > max(t.lastWork, minKernelSleep) {
		t.workTime = 0 // the owner has slept, so others have had the thread
	}
	t.lastWork, t.lastEnd = to-from, to
	t.workTime += t.lastWork
}

// IsDue reports whether the owner has worked for yieldInterval without sleeping or yielding.
func (t *Yielder) IsDue() bool { return t.workTime >= yieldInterval }

// Open opens the two descriptors that YieldToNetwork needs.
func (t *Yielder) Open() error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	d := &selfPipe{r: r, w: w}
	d.raw, _ = r.SyscallConn() // fails only for a nil file
	d.step = d.writeOrRead
	t.selfPipe = d
	return nil
}

// YieldToNetwork is Yield that, after Open, also runs goroutines whose sockets are ready.
// On a saturated loop, that makes an Offload that does network I/O 4 to 8 times faster.
func (t *Yielder) YieldToNetwork() {
	if t.selfPipe == nil {
		t.timeYield(runtime.Gosched)
	} else {
		t.timeYield(t.selfPipe.writeAndWait)
	}
}

// Close releases t's descriptors.
func (t *Yielder) Close() {
	if t.selfPipe != nil {
		t.selfPipe.r.Close()
		t.selfPipe.w.Close()
		t.selfPipe = nil
	}
}

// A selfPipe is a pipe on which the owner waits for a byte of its own. Go's
// scheduler can only learn of that byte by polling the network.
type selfPipe struct {
	r, w    *os.File
	raw     syscall.RawConn
	step    func(fd uintptr) bool // d.writeOrRead, made once
	written bool
	byte    [1]byte
}

func (d *selfPipe) writeAndWait() {
	d.written = false
	_ = d.raw.Read(d.step) // a failure only means that the wait is skipped
}

func (d *selfPipe) writeOrRead(fd uintptr) (done bool) {
	if d.written {
		_, _ = syscall.Read(int(fd), d.byte[:])
		return true
	}
	d.written = true
	_, err := d.w.Write(d.byte[:])
	return err != nil
}
