package sim

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender/internal/sim/timeline"
)

const defaultShrinkTimeout = time.Minute

var errShrinkTimeout = errors.New("the timeout expired (" + shrinkEnvVar + ", or a quarter of what remained of go test -timeout)")

// A failureReport explains one failed run.
type failureReport struct {
	id            runID
	replayCommand string
	// result is the run that the trace and the timeline show. If isShrunk, it has fewer faults
	// than the one that failed first.
	result   *runResult
	isShrunk bool
	summary  string
}

// reportFailure replays and shrinks the failed run of b, writes its timeline, and returns the
// message for the test's log.
func reportFailure(t *testing.T, b *bubble, id runID, replayCommand string) string {
	r := &failureReport{id: id, replayCommand: replayCommand, result: b.buildResult(true)}
	timeout, err := getShrinkTimeout(t)
	switch {
	case err != nil:
		r.summary = err.Error()
	case b.traceLog.Nondeterministic:
		r.summary = "the test calls AllowNondeterminism, so a replay may differ, and the faults were not shrunk"
	case b.enabledFaults != nil:
		r.replayCommand = prependFaultsVariable(r.result.FaultIDs, replayCommand)
		r.summary = "the run had only the faults of " + faultsEnvVar
	case b.hung || timeout <= 0 || parentRequest != nil || getTestFlag("fuzz") != "" || getTestFlag("fuzzworker") == "true":
		r.summary = "the faults were not shrunk"
	default:
		r.replayAndShrink(timeout)
	}

	var text strings.Builder
	fmt.Fprintf(&text, "sim: seed %d failed%s\nreplay: %s\n%s\n", b.seed, b.failureCause, r.replayCommand, r.summary)
	if r.isShrunk {
		r.replayCommand = prependFaultsVariable(r.result.FaultIDs, replayCommand)
		fmt.Fprintf(&text, "replay that run, which the rest of this report describes: %s\n", r.replayCommand)
	}
	text.WriteString(r.result.Trace)
	if r.isShrunk && len(r.result.Errors) > 0 {
		fmt.Fprintf(&text, "its first error:\n%s\n", r.result.Errors[0])
	}
	text.WriteString("timeline: " + r.writeTimeline(t))
	return text.String()
}

// getShrinkTimeout returns the real time after which shrinking tries no further set of faults.
func getShrinkTimeout(t *testing.T) (time.Duration, error) {
	value := cmp.Or(os.Getenv(shrinkEnvVar), defaultShrinkTimeout.String())
	timeout, err := time.ParseDuration(value)
	if err != nil {
		return 0, fmt.Errorf("the faults were not shrunk: %s=%q is not a duration, as in 2m", shrinkEnvVar, value)
	}
	if deadline, ok := t.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/4)
	}
	return timeout, nil
}

func prependFaultsVariable(ids []string, command string) string {
	return faultsEnvVar + "=" + quoteForShell(cmp.Or(strings.Join(ids, ","), "none")) + " " + command
}

// replayAndShrink checks that the failure replays in a new process, and then minimizes its faults.
// A child process that is killed skips the clean-up of its TestMain, so the last ones may run until
// twice the timeout.
func (r *failureReport) replayAndShrink(timeout time.Duration) {
	start := time.Now()
	ctx, cancel := context.WithTimeout(context.Background(), 2*timeout)
	defer cancel()
	original, err := runInChildProcess(ctx, replayRequest{Run: r.id, WithTimeline: true})
	if err != nil {
		r.summary = "the replay could not be checked in a new process: " + err.Error()
		return
	}
	if !original.Failed || original.Digest != r.result.Digest {
		outcome := "passes"
		if original.Failed {
			outcome = "fails with a different trace"
		}
		r.summary = "the replay is not exact: in a new process, this seed " + outcome + ". Look for state that an earlier test or seed " +
			"left, such as a cache or a key that is generated once, and for " + nondeterminismSources
		return
	}
	r.result = original

	smallest := original
	ids, shrinkErr := shrinkFaults(original.FaultIDs, func(candidate []string) ([]string, bool, error) {
		if time.Since(start) > timeout {
			return nil, false, errShrinkTimeout
		}
		result, err := runInChildProcess(ctx, replayRequest{Run: r.id, EnabledFaults: newFaultFilter(candidate)})
		if err == errShrinkTimeout {
			return nil, false, err
		}
		if err != nil || !result.Failed || result.getFailureSignature() != original.getFailureSignature() {
			return nil, false, nil
		}
		smallest = result
		return result.FaultIDs, true, nil
	})
	r.summary = formatShrinkSummary(len(ids), len(original.FaultIDs), shrinkErr)
	if smallest == original {
		return
	}
	result, err := runInChildProcess(ctx, replayRequest{Run: r.id, EnabledFaults: newFaultFilter(ids), WithTimeline: true})
	switch {
	case err != nil:
		r.summary = "the faults were not shrunk, because " + err.Error()
	case !result.Failed || result.Digest != smallest.Digest:
		r.summary = "the faults were not shrunk, because a run with fewer did not repeat. Look for " + nondeterminismSources
	default:
		r.result, r.isShrunk = result, true
	}
}

func formatShrinkSummary(remainingCount, originalCount int, shrinkErr error) string {
	switch {
	case originalCount == 0:
		return "the seed injected no faults, and the failure replays exactly"
	case shrinkErr != nil:
		return fmt.Sprintf("it fails with %d of the seed's %d faults; shrinking stopped because %v", remainingCount, originalCount, shrinkErr)
	case remainingCount == 0:
		return fmt.Sprintf("it also fails with none of the seed's %d faults", originalCount)
	}
	return fmt.Sprintf("it fails with %d of the seed's %d faults, and not if any one of those is omitted", remainingCount, originalCount)
}

// writeTimeline writes the timeline to the artifact directory of t, and says where to find it.
func (r *failureReport) writeTimeline(t *testing.T) string {
	page := timeline.Page{
		Title:         fmt.Sprintf("%s failed", r.id.TestName),
		Summary:       fmt.Sprintf("Seed %d: %s.", r.id.Seed, r.summary),
		Errors:        strings.Join(r.result.Errors, "\n") + "\n" + strings.TrimPrefix(r.result.Cause, ": "),
		ReplayCommand: r.replayCommand,
		Run:           r.result.Timeline,
	}
	path := filepath.Join(t.ArtifactDir(), "timeline.html")
	var html bytes.Buffer
	err := page.Write(&html)
	if err == nil {
		err = os.WriteFile(path, html.Bytes(), 0o666)
	}
	switch {
	case err != nil:
		return "not written: " + err.Error()
	case getTestFlag("artifacts") != "true":
		return "add -artifacts to the replay command to keep it"
	}
	return path
}
