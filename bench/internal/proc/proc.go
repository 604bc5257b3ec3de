//go:build linux

// Package proc builds programs, runs them on chosen cores, and reads what they cost from the kernel.
package proc

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/child"
)

// childTimeout is how long a child may run without being suspended before it is killed.
const childTimeout = 5 * time.Minute

// Cores is a set of CPU numbers.
type Cores []int

// The cores in use: the first two that this process may run on. With only one, both are that one.
var ServerCore, LoadCore, BothCores = pickCores()

func pickCores() (server, load, both Cores) {
	var allowed unix.CPUSet
	child.Check(unix.SchedGetaffinity(0, &allowed))
	for cpu := 0; len(both) < min(2, allowed.Count()); cpu++ {
		if allowed.IsSet(cpu) {
			both = append(both, cpu)
		}
	}
	return both[len(both)-1:], both[:1], both
}

// Pin moves this process to the cores.
func (cores Cores) Pin() error {
	runtime.GOMAXPROCS(len(cores))
	return exec.Command("taskset", "-a", "-p", "-c", cores.formatList(), strconv.Itoa(os.Getpid())).Run()
}

// Command returns a command that runs on the cores and does not outlive ctx or this process.
func (cores Cores) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "taskset", append([]string{"-c", cores.formatList(), program}, args...)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// Output runs a program on the cores to its end, and returns its standard output.
func (cores Cores) Output(program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), childTimeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := cores.Command(ctx, program, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", program, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}

func (cores Cores) formatList() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint([]int(cores)), "[]"), " ", ",")
}

// A Server is a running server process.
type Server struct {
	Addr string

	cmd      *exec.Cmd
	kill     context.CancelFunc
	watchdog *time.Timer // calls kill after childTimeout
	stdin    io.Writer
	stdout   *bufio.Scanner
	stderr   bytes.Buffer
}

// Start runs a server on the cores, and waits for a line of output that contains the text ready. What follows that
// text becomes Addr.
func (cores Cores) Start(ready, program string, args ...string) (*Server, error) {
	ctx, kill := context.WithCancel(context.Background())
	s := &Server{cmd: cores.Command(ctx, program, args...), kill: kill}
	s.cmd.Stderr = &s.stderr
	stdin, inErr := s.cmd.StdinPipe()
	stdout, outErr := s.cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, s.cmd.Start()); err != nil {
		kill()
		return nil, err
	}
	s.watchdog = time.AfterFunc(childTimeout, kill)
	s.stdin, s.stdout = stdin, bufio.NewScanner(stdout)
	for s.stdout.Scan() {
		if _, addr, ok := strings.Cut(s.stdout.Text(), ready); ok {
			s.Addr = strings.TrimSpace(addr)
			return s, nil
		}
	}
	return nil, s.Stop(fmt.Errorf("%s ended before it was ready", program))
}

// Stop ends the server. It returns err, with the server's error output added if err is not nil.
func (s *Server) Stop(err error) error {
	s.watchdog.Stop()
	s.kill()
	s.cmd.Wait()
	if err != nil && s.stderr.Len() > 0 {
		return fmt.Errorf("%w; stderr of the server: %.4000s", err, bytes.TrimSpace(s.stderr.Bytes()))
	}
	return err
}

// Suspend sends SIGSTOP, and waits until every thread of the server has stopped or the server has exited.
func (s *Server) Suspend() error {
	s.watchdog.Stop()
	if err := s.cmd.Process.Signal(unix.SIGSTOP); err != nil {
		return err
	}
	for {
		err := unix.Waitid(unix.P_PID, s.cmd.Process.Pid, new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
		if err != unix.EINTR {
			return os.NewSyscallError("waitid", err)
		}
	}
}

// Resume sends SIGCONT.
func (s *Server) Resume() error {
	s.watchdog.Reset(childTimeout)
	return s.cmd.Process.Signal(unix.SIGCONT)
}

// Ask sends one of package child's commands and waits for the answer.
func (s *Server) Ask(command string) (stats child.Stats, err error) {
	if _, err := fmt.Fprintln(s.stdin, command); err != nil {
		return stats, err
	}
	if !s.stdout.Scan() {
		return stats, errors.New("the server exited before it replied")
	}
	err = json.Unmarshal(s.stdout.Bytes(), &stats)
	return stats, err
}
