// Package command runs the subprocesses of probes and actions, and captures their output.
package command

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"
)

// pipeDrainTimeout is how long Run waits for EOF on the pipes after the process has exited. A
// daemon that inherited them may never close them.
const pipeDrainTimeout = 250 * time.Millisecond

// Validate returns an error if argv is empty or argv[0] is not an executable.
func Validate(argv []string) error {
	if len(argv) == 0 {
		return errors.New("a program is required")
	}
	_, err := exec.LookPath(argv[0])
	if err != nil && strings.Contains(argv[0], " ") {
		return fmt.Errorf("%w; no shell is used, so write a list: [program, argument]", err)
	}
	return err
}

// Run runs argv without a shell, with env added to the environment, and returns its output. When
// ctx is done, it kills the process group.
func Run(ctx context.Context, argv, env []string, stdin string) (stdout, stderr string, err error) {
	stdoutPipe, err := newOutputPipe()
	if err != nil {
		return "", "", err
	}
	defer stdoutPipe.close()
	stderrPipe, err := newOutputPipe()
	if err != nil {
		return "", "", err
	}
	defer stderrPipe.close()

	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env = append(filterEnvironment(ctx), env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), stdoutPipe.w, stderrPipe.w
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = pipeDrainTimeout
	if err := cmd.Start(); err != nil {
		return "", "", err
	}
	stdoutPipe.w.Close()
	stderrPipe.w.Close()
	err = cmd.Wait()
	if errors.Is(err, exec.ErrWaitDelay) {
		err = nil
	}
	deadline := time.Now().Add(pipeDrainTimeout)
	return stdoutPipe.collectOutput(deadline), stderrPipe.collectOutput(deadline), err
}

type excludedEnvKey struct{}

// WithExcludedEnv returns a context with which Run removes the variables in names from the
// environment of the subprocess.
func WithExcludedEnv(ctx context.Context, names []string) context.Context {
	if len(names) == 0 {
		return ctx
	}
	return context.WithValue(ctx, excludedEnvKey{}, names)
}

// filterEnvironment returns os.Environ without the variables that WithExcludedEnv put in ctx.
func filterEnvironment(ctx context.Context) []string {
	excluded, _ := ctx.Value(excludedEnvKey{}).([]string)
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(excluded, name)
	})
}
