//go:build linux

package proc

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// CPU is the processor time of all threads of a process. Total is exact. The kernel may divide it into User and
// System only by where its clock ticks fall, which takes seconds to settle.
type CPU struct{ Total, User, System time.Duration }

// CPUDuring runs fn, and returns the processor time that the server used meanwhile.
func (s *Server) CPUDuring(fn func() error) (CPU, error) {
	before, err := s.ReadClocks()
	if err != nil {
		return CPU{}, err
	}
	if err := fn(); err != nil {
		return CPU{}, err
	}
	return s.CPUSince(before)
}

// CPUSince returns the processor time that the server has used since ReadClocks returned before.
func (s *Server) CPUSince(before Clocks) (CPU, error) {
	after, err := s.ReadClocks()
	ticks, userTicks, total := after[0]-before[0], after[1]-before[1], after[2]-before[2]
	user := time.Duration(float64(total) * float64(userTicks) / float64(max(ticks, 1)))
	return CPU{Total: total, User: user, System: total - user}, err
}

// Clocks holds a process's three CPU clocks: ticks in either mode, ticks in user mode, and the scheduler's total.
type Clocks [3]time.Duration

// ReadClocks returns the current values of the server's CPU clocks.
func (s *Server) ReadClocks() (times Clocks, err error) {
	for kind := range times {
		var ts unix.Timespec
		if err := unix.ClockGettime(int32(^s.cmd.Process.Pid<<3|kind), &ts); err != nil {
			return times, os.NewSyscallError("clock_gettime", err)
		}
		times[kind] = time.Duration(ts.Nano())
	}
	return times, nil
}

// Resident returns the bytes of the server's resident memory that no file backs. Socket buffers are not among them.
func (s *Server) Resident() (int64, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", s.cmd.Process.Pid))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(text), "Anonymous:")
	var kib int64
	_, err = fmt.Sscan(rest, &kib)
	return kib << 10, err
}

// SyscallsDuring runs fn with strace attached to the server, and returns the number of calls by name.
func (s *Server) SyscallsDuring(fn func() error) (map[string]int, error) {
	cmd := exec.Command("strace", "-f", "-c", "-U", "name,calls", "-p", strconv.Itoa(s.cmd.Process.Pid))
	pipe, err := cmd.StderrPipe()
	err = errors.Join(err, cmd.Start())
	if err != nil {
		return nil, err
	}
	defer cmd.Wait() // strace ends with the signal that stopped it
	out := bufio.NewScanner(pipe)
	if out.Scan() && strings.Contains(out.Text(), "attached") {
		err = fn()
	} else {
		err = fmt.Errorf("strace did not attach: %s", out.Text())
	}
	cmd.Process.Signal(os.Interrupt)
	calls := map[string]int{}
	for out.Scan() {
		var name string
		var n int
		if _, err := fmt.Sscanf(out.Text(), "%s %d", &name, &n); err == nil && name != "total" {
			calls[name] = n
		}
	}
	return calls, err
}
