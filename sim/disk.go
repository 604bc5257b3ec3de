package sim

import (
	"errors"
	"syscall"
	"time"

	"github.com/bartender/bartender/internal/sim/disk"
	"github.com/bartender/bartender/internal/sim/sched"
	"github.com/bartender/bartender/internal/sim/trace"
)

// A Disk is the file system that package fiberfs uses on a host. It starts empty, and the working
// directory is its root. It has no links, and does not check permissions.
//
// Host.Kill keeps all that the kernel had. Host.Crash is a power cut, and keeps what was synced.
// The seed decides the rest: each file's size, each 512-byte sector, and each creation, removal
// and rename is kept or lost. A sector that is lost has its earlier content, which is zeros where
// the file has grown.
//
// The methods of Disk are for the test. They take no simulated time, and their changes are
// durable immediately.
type Disk struct {
	host        *Host
	state       *disk.Disk
	isDisturbed bool // Disturb, and not SetError, set the latest error
}

func newDisk(h *Host) Disk {
	w := h.world
	return Disk{host: h, state: disk.New(w.scheduler, func(verb, object string) {
		event := trace.Event{At: w.scheduler.Now(), Host: h.Name(), Verb: verb, Object: object}
		if verb == trace.VerbSyncs {
			w.traceLog.Add(event)
		} else {
			w.traceLog.AddKeyEvent(event)
		}
	})}
}

// Disk returns the host's disk.
func (h *Host) Disk() *Disk { return &h.disk }

func (d *Disk) lock() (unlock func()) {
	d.host.world.scheduler.Lock()
	return d.host.world.scheduler.Unlock
}

// ReadFile returns what the host would read from the file name, including unsynced data.
func (d *Disk) ReadFile(name string) ([]byte, error) {
	defer d.lock()()
	return d.state.ReadFile(name)
}

// WriteFile sets the content of the file name, to prepare or to corrupt it. It creates the file
// and its directories if they do not exist.
func (d *Disk) WriteFile(name string, data []byte) error {
	defer d.lock()()
	return d.state.WriteFile(name, data)
}

// Remove removes the file or empty directory name.
func (d *Disk) Remove(name string) error {
	defer d.lock()()
	return d.state.Remove(name)
}

// ListFiles returns the absolute paths of all regular files, with each directory in sorted order.
func (d *Disk) ListFiles() []string {
	defer d.lock()()
	return d.state.ListFiles()
}

// SetError makes every sync and half of the writes fail with errno, such as syscall.ENOSPC or
// syscall.EIO, until SetError(0). A write that fails may write a prefix of its data. A sync that
// fails drops a random part of the file's unsynced data, so repeating it does not help.
func (d *Disk) SetError(errno syscall.Errno) {
	defer d.lock()()
	d.isDisturbed = false
	d.host.world.endManualFaults(DiskErrors, d.host, nil)
	if errno != 0 {
		d.host.world.beginManualFault(DiskErrors, "the disk of "+d.host.Name()+" fails: "+errno.Error(), d.host, nil)
	}
	d.setError(errno)
}

func (d *Disk) setError(errno syscall.Errno) {
	d.state.Err = errno
	if errno == 0 {
		d.host.world.recordEvent(d.host.Name(), "has a working disk", "")
	} else {
		d.host.world.recordEvent(d.host.Name(), "has a failing disk:", errno.Error())
	}
}

// injectError makes d fail with errno, unless it is failing already.
func (d *Disk) injectError(errno syscall.Errno) (repair func()) {
	defer d.lock()()
	if d.state.Err != 0 {
		return nil
	}
	d.setError(errno)
	d.isDisturbed = true
	return func() {
		defer d.lock()()
		d.setError(0)
		d.restartHostAfterError()
	}
}

// restartHostAfterError restarts the host, as a supervisor would, if its main has returned an
// error that Disturb injected and the disk has been repaired. Either can happen first.
func (d *Disk) restartHostAfterError() {
	result := d.host.process.result
	if d.isDisturbed && d.state.Err == 0 && (errors.Is(result, syscall.ENOSPC) || errors.Is(result, syscall.EIO)) {
		d.host.startProcess(restartDelay)
	}
}

// maxCrashDelay is the longest time from a disk.CrashPoint to the crash that waits for it.
const maxCrashDelay = time.Millisecond

// generateCrashInjector returns the inject function of the next fault, which calls terminate.
//
// A crash at a random time rarely falls between a rename and the next fsync. So a third of the
// crashes wait for the host's next rename, and a sixth for its next fsync, if it has made one
// before.
func (d *Disk) generateCrashInjector(terminate func()) (inject func() (repair func())) {
	w := d.host.world
	rng := sched.NewRand(w.seed, ^uint64(w.faultCount)) // a stream that the schedule does not use
	point := selectRandom(rng, []*disk.CrashPoint{nil, nil, nil, &d.state.AtSync, &d.state.AtRename, &d.state.AtRename})
	delay := time.Duration(rng.Int64N(int64(maxCrashDelay)))
	faultID := w.getNextFaultID()
	return func() func() {
		unlock := d.lock()
		canWait := point != nil && point.WasReached && point.Callback == nil && !d.host.process.exited
		unlock()
		if !canWait {
			return d.host.injectCrash(terminate)
		}
		return d.injectCrashAfter(faultID, point, delay, terminate)
	}
}

// injectCrashAfter calls terminate when delay has passed since the host next reaches point, or
// else at the repair.
func (d *Disk) injectCrashAfter(faultID string, point *disk.CrashPoint, delay time.Duration, terminate func()) (repair func()) {
	defer d.lock()()
	h, hasCrashed := d.host, false
	h.world.recordEvent(h.Name(), "stays up until its next", point.Name+", or the end of the fault")
	timer := &sched.Timer{Fire: func() {
		if !hasCrashed && !h.process.exited {
			hasCrashed = true
			h.world.recordEvent(h.Name(), "goes down", "")
			h.world.traceLog.PostponeFault(faultID, h.world.scheduler.Now())
			terminate()
		}
	}}
	point.Callback = func() {
		if !timer.Pending() && !hasCrashed {
			h.world.scheduler.SetTimer(timer, delay)
		}
	}
	return func() {
		h.world.withLock(func() {
			point.Callback = nil
			h.world.scheduler.StopTimer(timer)
			timer.Fire()
		})
		if hasCrashed {
			h.Restart()
		}
	}
}
