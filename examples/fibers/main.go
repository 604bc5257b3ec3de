// Command fibers is a short tour: periodic fibers, a task, channels with
// select, and standard input with a timeout. Type some lines, or none.
//
//	go run ./examples/fibers
package main

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/bartender/bartender"
)

func main() {
	interval := flag.Duration("interval", 300*time.Millisecond, "period of the faster fiber")
	timeout := flag.Duration("timeout", 5*time.Second, "timeout for each read of standard input")
	flag.Parse()
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		return runDemo(c, timeoutReader{c, 0, *timeout}, os.Stdout, *interval)
	})
	if err != nil {
		log.Fatal(err)
	}
}

func runDemo(c *bartender.Context, in io.Reader, out io.Writer, interval time.Duration) error {
	// Work that would block the loop runs on its own goroutine.
	digest := bartender.StartTask(c, func(context.Context) ([32]byte, error) {
		return sha256.Sum256(make([]byte, 1<<20)), nil
	})

	ticks, lines := bartender.NewChan[string](c, 0), bartender.NewChan[string](c, 0)
	return c.Group(func(g *bartender.Group) error {
		g.Go(func() error {
			defer ticks.Close()
			return c.Group(func(g *bartender.Group) error {
				g.Go(func() error { return sendTicks(c, ticks, "tick", interval, 4) })
				return sendTicks(c, ticks, "tock", interval*5/2, 2)
			})
		})
		g.Go(func() error { return readLines(in, lines) })
		if err := printMessages(c, out, ticks, lines); err != nil {
			return err
		}
		sum, err := digest.Value()
		if err == nil {
			fmt.Fprintf(out, "the task's digest begins %x\n", sum[:4])
		}
		return err
	})
}

// sendTicks is a periodic fiber: a plain loop that sleeps.
func sendTicks(c *bartender.Context, ticks *bartender.Chan[string], label string, period time.Duration, count int) error {
	for i := range count {
		if err := c.Sleep(period); err != nil {
			return err
		}
		if err := ticks.Send(fmt.Sprint(label, " ", i+1)); err != nil {
			return err
		}
	}
	return nil
}

// A timeoutReader is an io.Reader that blocks only the calling fiber, for at most timeout.
type timeoutReader struct {
	c       *bartender.Context
	fd      int
	timeout time.Duration
}

func (in timeoutReader) Read(p []byte) (n int, err error) {
	err = in.c.Timeout(in.timeout, func() (err error) {
		n, err = in.c.Read(in.fd, p)
		return err
	})
	return n, err
}

func readLines(in io.Reader, lines *bartender.Chan[string]) error {
	defer lines.Close()
	scanner := bufio.NewScanner(in)
	for scanner.Scan() {
		if err := lines.Send(fmt.Sprintf("read %q", scanner.Text())); err != nil {
			return err
		}
	}
	err := scanner.Err()
	switch {
	case err == nil:
		return lines.Send("end of input")
	case errors.Is(err, bartender.ErrTimeout):
		return lines.Send("timed out waiting for input")
	default:
		return fmt.Errorf("reading standard input: %w", err)
	}
}

// printMessages prints the values from both channels, until both are closed.
func printMessages(c *bartender.Context, out io.Writer, ticks, lines *bartender.Chan[string]) error {
	var text string
	cases := []bartender.Case{ticks.RecvCase(&text), lines.RecvCase(&text)}
	for cases[0] != nil || cases[1] != nil {
		i, err := c.Select(cases...)
		switch {
		case errors.Is(err, bartender.ErrClosed):
			cases[i] = nil // Select skips a nil case
		case err != nil:
			return err
		default:
			fmt.Fprintln(out, text)
		}
	}
	return nil
}
