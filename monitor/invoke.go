package monitor

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/monitor/internal/command"
	"github.com/bartender/bartender/monitor/internal/delivery"
	"github.com/bartender/bartender/monitor/internal/fdpool"
	"github.com/bartender/bartender/monitor/internal/timefmt"
)

// invoker calls one probe or action on a goroutine, with a timeout. It does not
// start a call while the previous one, which ignored its deadline, is still running.
type invoker struct {
	task *bartender.Task[Result] // the last call, until it is known to have returned
}

func newTimeoutResult(timeout time.Duration) Result {
	return Critical.Resultf("timed out after %v", timeout)
}

// invoke calls fn. It returns within timeout whatever fn does, with a sanitized Cause. Can wait.
func (inv *invoker) invoke(env *environment, timeout time.Duration, fn func(context.Context) Result) Result {
	if err := env.c.Err(); err != nil {
		return Failed(err)
	}
	var result Result
	config, previousRunning := env.config(), inv.task != nil
	err := env.c.Timeout(timeout, func() (err error) {
		if previousRunning {
			inv.task.Value()
			if err := env.c.Err(); err != nil {
				return err
			}
			previousRunning = false
		}
		inv.task = bartender.StartTask(env.c, func(ctx context.Context) (Result, error) {
			return callWithRecover(ctx, config, env.log, timeout, fn), nil
		})
		result, err = inv.task.Value()
		return err
	})
	if err == nil {
		inv.task = nil
		return result
	}
	inv.task.Cancel()
	if previousRunning {
		return Critical.Resultf("an earlier call timed out and has still not returned")
	}
	return newTimeoutResult(timeout)
}

// callWithRecover calls fn with a deadline, converts a panic to a Critical result, and sanitizes the Cause.
func callWithRecover(ctx context.Context, config *compiledConfig, log *slog.Logger, timeout time.Duration, fn func(context.Context) Result) (r Result) {
	ctx, cancel := context.WithTimeout(command.WithExcludedEnv(ctx, config.Withhold), timeout)
	defer cancel()
	defer func() {
		if v := recover(); v != nil {
			r = Critical.Resultf("panic: %v", v)
			log.Error("panic in a probe or an action", "cause", config.sanitize(r.Cause), "stack", string(debug.Stack()))
		}
		r.Level, r.Cause = min(r.Level, Critical), config.sanitize(r.Cause)
	}()
	r = fn(ctx)
	if r.Level != OK && ctx.Err() != nil {
		return newTimeoutResult(timeout)
	}
	return r
}

// invokeAction is like invoke, for a method of an Action. Can wait.
func (inv *invoker) invokeAction(env *environment, timeout time.Duration, fn func(context.Context) error) delivery.Outcome {
	var deliveryErr atomic.Pointer[DeliveryError] // atomic, because fn may return after the timeout
	result := inv.invoke(env, timeout, Func(func(ctx context.Context) error {
		err := fn(ctx)
		e, _ := errors.AsType[*DeliveryError](err)
		deliveryErr.Store(e)
		return err
	}).Check)
	if result.Level == OK {
		return delivery.Outcome{}
	}
	outcome := delivery.Outcome{Error: cmp.Or(result.Cause, "failed")}
	if e := deliveryErr.Load(); e != nil {
		outcome.Refused, outcome.MaybeRefused = e.Refused, e.MaybeRefused && !e.Refused && !e.Misconfigured
		outcome.RetryAfter, outcome.Misconfigured = e.RetryAfter, e.Misconfigured
		outcome.Deferred, outcome.Undeliverable = slices.Clone(e.Deferred), slices.Clone(e.Undeliverable)
	}
	return outcome
}

const (
	maxConcurrentRuns = 10_000                 // in both pools together
	hangThreshold     = 500 * time.Millisecond // the minimum duration of a run that counts as hung

	descriptorsPerProbe   = 2 // one socket each for IPv4 and IPv6
	descriptorsPerCommand = 4 // three pipes and a process handle
)

// probeRunner runs probes within the process's descriptor limit. Runs get three
// quarters of it, in two equal pools. The rest is reserved for notices, remedies,
// the state file and the pages.
//
// A check whose last run hung uses slowPool, and any other uses fastPool. While
// fastPool has waiters, a run that hangs in it is cancelled, and restarted in
// slowPool with its full timeout. So hung checks delay the others only until
// they are detected.
type probeRunner struct {
	*environment
	fastPool, slowPool *fdpool.Pool
}

func newProbeRunner(env *environment, descriptorLimit int) *probeRunner {
	size := min(max(descriptorLimit*3/8, descriptorsPerCommand), maxConcurrentRuns/2*descriptorsPerProbe)
	return &probeRunner{env, fdpool.New(env.c, size), fdpool.New(env.c, size)}
}

// runProbe acquires descriptors and runs c's probe. urgent means that a caller is waiting for the result. Can wait.
func (p *probeRunner) runProbe(c *checkState, urgent bool) (Result, time.Duration) {
	if c.isPassive() {
		return p.invokeProbe(c)
	}
	if !c.lastRunHung {
		result, duration, evicted := p.runInPool(p.fastPool, c, urgent)
		if !evicted {
			return result, duration
		}
		urgent = true // It may be slow and not hung, so it precedes the checks that are known to hang.
	}
	result, duration, _ := p.runInPool(p.slowPool, c, urgent)
	return result, duration
}

// runInPool runs c's probe with descriptors from pool. If evicted is true, the run was cancelled and result is invalid.
func (p *probeRunner) runInPool(pool *fdpool.Pool, c *checkState, urgent bool) (result Result, duration time.Duration, evicted bool) {
	descriptorCount := descriptorsPerProbe
	if c.kind == "command" {
		descriptorCount = descriptorsPerCommand
	}
	if err := pool.Acquire(descriptorCount, urgent); err != nil {
		return Failed(err), 0, false
	}
	defer pool.Release(descriptorCount)
	var watchdog bartender.Alarm
	var evictIfContended func()
	evictIfContended = func() {
		if pool.WaiterCount() == 0 || c.probeInvoker.task == nil {
			watchdog = p.c.After(hangThreshold, evictIfContended)
			return
		}
		evicted = true
		c.probeInvoker.task.Cancel()
	}
	if pool == p.fastPool {
		watchdog = p.c.After(max(hangThreshold, 4*c.lastRunDuration), evictIfContended)
	}
	result, duration = p.invokeProbe(c)
	p.c.DeleteAlarm(watchdog)
	c.lastRunDuration = duration
	c.lastRunHung = result.isOutage() && duration >= min(hangThreshold, c.Timeout)
	return result, duration, evicted && result.Level == Critical
}

// invokeProbe calls c's probe once, and applies c.Slow to the result.
func (p *probeRunner) invokeProbe(c *checkState) (Result, time.Duration) {
	probe, startTime := c.Probe, p.c.Now()
	checkFunc := probe.Check
	if c.isPassive() {
		snapshot := signalSnapshot{startTime, c.LastSignal}
		checkFunc = func(ctx context.Context) Result { return probe.Check(context.WithValue(ctx, signalKey{}, snapshot)) }
	}
	result := c.probeInvoker.invoke(p.environment, c.Timeout, checkFunc)
	duration := p.c.Now().Sub(startTime)
	if result.Level == OK && c.Slow > 0 && duration > c.Slow {
		result = Warning.Resultf("took %s, more than %v", timefmt.FormatLatency(duration.Seconds()), c.Slow)
	}
	if result.Level != OK && result.Cause == "" {
		result.Cause = "the probe gave no cause"
	}
	return result, duration
}
