package sim

import (
	"fmt"
	"strings"
)

// maxReportedFibers is the maximum number of fibers that formatFiberStates lists for one host.
const maxReportedFibers = 20

// formatFiberStates returns the state and stack of each fiber of each running host. The caller
// must not have the lock, since Context.Fibers runs on the host's loop.
func (w *World) formatFiberStates() string {
	var text strings.Builder
	for _, h := range w.allHosts() {
		w.scheduler.Lock()
		p := h.process
		loop, exited, result := p.loop, p.exited, p.result
		w.scheduler.Unlock()
		if exited {
			fmt.Fprintf(&text, "host %s has exited with the result %v\n", h.Name(), result)
			continue
		}
		if loop == nil {
			fmt.Fprintf(&text, "host %s has not started\n", h.Name())
			continue
		}
		fibers := loop.Fibers()
		for _, f := range fibers[:min(len(fibers), maxReportedFibers)] {
			fmt.Fprintf(&text, "host %s, fiber %s: %s\n", h.Name(), f.Name, p.formatFiberState(f.State))
			for line := range strings.Lines(f.Stack) {
				fmt.Fprintf(&text, "\t%s\n", strings.TrimSuffix(line, "\n"))
			}
		}
		if len(fibers) > maxReportedFibers {
			fmt.Fprintf(&text, "host %s has %d more fibers\n", h.Name(), len(fibers)-maxReportedFibers)
		}
	}
	return text.String()
}

// formatFiberState formats a fiber's state, with the socket's addresses instead of its
// descriptor number.
func (p *process) formatFiberState(state string) string {
	p.host.world.scheduler.Lock()
	defer p.host.world.scheduler.Unlock()
	var fd int
	var event string
	if _, err := fmt.Sscanf(state, "fd %d %s", &fd, &event); err == nil {
		state = fmt.Sprintf("waits until %s is %s", p.kernel.SocketName(fd), event)
	} else if state != "ready" && state != "running" {
		state = "waits in " + state
	}
	if p.Paused() {
		state += ", and the host is paused"
	}
	return state
}
