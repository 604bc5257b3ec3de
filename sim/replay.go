package sim

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bartender/bartender/internal/sim/timeline"
)

// A failed seed is replayed in child processes of the test binary. A testing.T cannot be run
// without reporting its failure, and only a new process shows that the replay command works.

// requestEnvVar has the replayRequest of a child process, as JSON.
const requestEnvVar = "SIM_REPLAY_REQUEST"

// The state of the process before TestMain or a test changed it. A child process starts with that.
var (
	initialDirectory, _ = os.Getwd()
	initialEnvironment  = os.Environ()
	initialArguments    = slices.Clone(os.Args)
	// parentRequest is nil unless this process is such a child.
	parentRequest = parseReplayRequest(os.Getenv(requestEnvVar))
)

// A runID identifies one run of a World in a test binary.
type runID struct {
	TestName string
	Seed     uint64
	Index    int // the number of earlier runs of Seed in the test
}

type runCountKey struct {
	t    *testing.T
	seed uint64
}

// runCounts maps a runCountKey to the Index of its next run.
var runCounts sync.Map

func allocateRunID(t *testing.T, seed uint64) runID {
	key := runCountKey{t, seed}
	count, loaded := runCounts.LoadOrStore(key, 0)
	if !loaded {
		t.Cleanup(func() { runCounts.Delete(key) })
	}
	runCounts.Store(key, count.(int)+1)
	return runID{t.Name(), seed, count.(int)}
}

// A replayRequest asks a child process to write the runResult of one run to ResultPath.
type replayRequest struct {
	Run           runID
	EnabledFaults faultFilter
	WithTimeline  bool
	ResultPath    string
}

// parseReplayRequest returns nil if text is empty or invalid.
func parseReplayRequest(text string) (request *replayRequest) {
	if json.Unmarshal([]byte(text), &request) != nil {
		return nil
	}
	return request
}

// A runResult is the outcome of one run.
type runResult struct {
	Failed   bool
	Cause    string // bubble.failureCause
	Digest   uint64
	FaultIDs []string // of the faults that were injected and can be omitted
	Trace    string
	Timeline *timeline.Run
	Errors   []string `json:"-"` // what the test reported, which is known only for a child process
}

func (b *bubble) buildResult(withTimeline bool) *runResult {
	result := &runResult{Failed: b.failed, Cause: b.failureCause, Digest: b.traceLog.Digest(), Trace: formatTrace(b.traceLog)}
	for _, f := range b.traceLog.Faults {
		if f.ID != "" {
			result.FaultIDs = append(result.FaultIDs, f.ID)
		}
	}
	if withTimeline {
		result.Timeline = timeline.NewRun(b.traceLog)
	}
	return result
}

// respond writes the result of b for the parent process, and ends the test.
func (request *replayRequest) respond(t *testing.T, b *bubble) {
	data, err := json.Marshal(b.buildResult(request.WithTimeline))
	if err == nil {
		err = os.WriteFile(request.ResultPath, data, 0o600)
	}
	if err != nil {
		t.Fatalf("sim: writing the result of a replay: %v", err)
	}
	t.SkipNow()
}

// errorPattern matches a message of T.Error or T.Fatal in the output of -test.v=test2json.
var errorPattern = regexp.MustCompile("(?s)\x0f(.*?)\x0e")

// runInChildProcess runs the test of request alone in a new process.
func runInChildProcess(ctx context.Context, request replayRequest) (*runResult, error) {
	executable, err := os.Executable()
	if err != nil {
		return nil, err
	}
	directory, err := os.MkdirTemp("", "sim-replay-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(directory)
	request.ResultPath = filepath.Join(directory, "result.json")
	encodedRequest, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	// The child's own timeout ends it even if this process is killed.
	deadline, _ := ctx.Deadline()
	arguments := []string{"-test.v=test2json", "-test.run=" + buildRunPattern(request.Run.TestName), fmt.Sprint("-test.timeout=", time.Until(deadline)+time.Second)}
	child := exec.CommandContext(ctx, executable, append(arguments, getUserArguments()...)...)
	child.Dir, child.WaitDelay = initialDirectory, time.Second
	child.Env = append(slices.Clip(initialEnvironment), requestEnvVar+"="+string(encodedRequest), "GORACE="+os.Getenv("GORACE")+" atexit_sleep_ms=0")
	output, exitErr := child.CombinedOutput()
	data, err := os.ReadFile(request.ResultPath)
	switch {
	case ctx.Err() != nil:
		return nil, errShrinkTimeout
	case err != nil:
		return nil, fmt.Errorf("the process ended before it completed this run (exit error: %v, output: %.500q)", exitErr, output)
	}
	result := new(runResult)
	for _, match := range errorPattern.FindAllSubmatch(output, -1) {
		result.Errors = append(result.Errors, string(match[1]))
	}
	return result, json.Unmarshal(data, result)
}

// getUserArguments returns the arguments of this process without the flags of package testing,
// except for -test.short.
func getUserArguments() (arguments []string) {
	for i := 1; i < len(initialArguments); i++ {
		name, _, hasValue := strings.Cut(strings.TrimLeft(initialArguments[i], "-"), "=")
		f := flag.Lookup(name)
		if f == nil || !strings.HasPrefix(name, "test.") || name == "test.short" {
			arguments = append(arguments, initialArguments[i])
		} else if _, isBool := f.Value.(interface{ IsBoolFlag() bool }); !isBool && !hasValue {
			i++
		}
	}
	return arguments
}

// getTestFlag returns the value of the flag -test.name, or "" if it is not defined.
func getTestFlag(name string) string {
	if f := flag.Lookup("test." + name); f != nil {
		return f.Value.String()
	}
	return ""
}

func buildRunPattern(testName string) string {
	var elements []string
	for name := range strings.SplitSeq(testName, "/") {
		elements = append(elements, "^"+regexp.QuoteMeta(name)+"$")
	}
	return strings.Join(elements, "/")
}

// buildReplayCommand returns a shell command that runs the test testName alone.
func buildReplayCommand(testName string) string {
	words := []string{"go", "test", "-run", buildRunPattern(testName)}
	if info, ok := debug.ReadBuildInfo(); ok {
		words = append(words, getBuildArguments(info)...)
	}
	words = append(words, getUserArguments()...)
	for i, word := range words {
		words[i] = quoteForShell(word)
	}
	return strings.Join(words, " ")
}

// getBuildArguments returns the arguments of go test that select the package and the files of the
// test binary that info describes.
func getBuildArguments(info *debug.BuildInfo) (arguments []string) {
	for _, setting := range info.Settings {
		if setting.Key == "-tags" {
			arguments = append(arguments, "-tags="+setting.Value)
		}
	}
	if strings.Contains(info.Path, "/") {
		arguments = append(arguments, strings.TrimSuffix(info.Path, ".test"))
	}
	return arguments
}

var shellSafePattern = regexp.MustCompile(`^[\w./=:,-]+$`)

func quoteForShell(word string) string {
	if shellSafePattern.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
