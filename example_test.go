package bartender_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"github.com/bartender/bartender"
	"golang.org/x/sys/unix"
)

// Fibers share a variable without a lock, because they switch only in calls that can wait.
func Example() {
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		servedCount := 0
		serveDrink := func(drink string) {
			for range 2 {
				servedCount++
				fmt.Println(servedCount, drink)
				if c.Sleep(time.Millisecond) != nil {
					return // cancelled
				}
			}
		}
		c.Go(func() { serveDrink("tea") })
		return c.Go(func() { serveDrink("cider") }).Wait()
	})
	fmt.Println(err)
	// Output:
	// 1 tea
	// 2 cider
	// 3 tea
	// 4 cider
	// <nil>
}

// Callbacks need no fiber. Run returns when no watch or alarm is left.
func ExampleContext_Watch() {
	c, err := bartender.New()
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	var pipe [2]int
	if err := unix.Pipe(pipe[:]); err != nil {
		log.Fatal(err)
	}
	c.After(time.Millisecond, func() {
		c.Write(pipe[1], []byte("hello"))
		c.CloseFD(pipe[1])
	})
	c.Watch(bartender.Readable, pipe[0], func() {
		buf := make([]byte, 64)
		n, err := c.Read(pipe[0], buf)
		if fmt.Printf("%q %v\n", buf[:n], err); err != nil {
			c.CloseFD(pipe[0])
		}
	})
	fmt.Println(c.Run())
	// Output:
	// "hello" <nil>
	// "" EOF
	// <nil>
}

// The first error cancels the other members, and Group waits for them to unwind.
func ExampleContext_Group() {
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		return c.Group(func(g *bartender.Group) error {
			g.Go(func() error {
				defer fmt.Println("the sleeping member has cleaned up")
				return c.Sleep(time.Hour)
			})
			g.Go(func() error { return errors.New("out of ice") })
			return nil
		})
	})
	fmt.Println(err)
	// Output:
	// the sleeping member has cleaned up
	// out of ice
}

// Timeout sets a deadline for any wait, here a Select.
func ExampleContext_Select() {
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		orders, tips := bartender.NewChan[string](c, 1), bartender.NewChan[int](c, 1)
		tips.TrySend(5)
		return c.Timeout(100*time.Millisecond, func() error {
			for {
				var order string
				var tip int
				switch i, err := c.Select(orders.RecvCase(&order), tips.RecvCase(&tip)); {
				case err != nil:
					return err
				case i == 0:
					fmt.Println("order:", order)
				default:
					fmt.Println("tip:", tip)
				}
			}
		})
	})
	fmt.Println(err)
	// Output:
	// tip: 5
	// i/o timeout
}

// Cancelling the fiber, here by a Timeout, kills the command.
func ExampleOffload() {
	bartender.Run(context.Background(), func(c *bartender.Context) error {
		runCommand := func(name string, args ...string) error {
			output, err := bartender.Offload(c, func(ctx context.Context) ([]byte, error) {
				return exec.CommandContext(ctx, name, args...).Output()
			})
			fmt.Printf("%s", output)
			return err
		}
		fmt.Println(runCommand("echo", "cheers"))
		err := c.Timeout(10*time.Millisecond, func() error { return runCommand("sleep", "60") })
		fmt.Println(errors.Is(err, bartender.ErrTimeout))
		return nil
	})
	// Output:
	// cheers
	// <nil>
	// true
}

// A fiber waits for a signal as for any other Go channel.
func ExampleRecv() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGHUP)
	defer signal.Stop(signals)

	bartender.Run(context.Background(), func(c *bartender.Context) error {
		c.After(time.Millisecond, func() { syscall.Kill(os.Getpid(), syscall.SIGHUP) })
		fmt.Println(bartender.Recv(c, signals))
		return nil
	})
	// Output: hangup <nil>
}

// net/http handlers access the loop's state through Call. If a client
// disconnects, its fiber is cancelled.
func ExampleContext_Call() {
	c, err := bartender.New()
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	visitCount := 0 // accessed only on the loop
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var number int
		if err := c.Call(r.Context(), func() error { visitCount++; number = visitCount; return nil }); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "visitor", number)
	}))
	defer server.Close()

	release := c.Hold() // keeps Run from returning until the client is done
	go func() {
		defer release()
		for range 2 {
			if response, err := server.Client().Get(server.URL); err == nil {
				io.Copy(os.Stdout, response.Body)
				response.Body.Close()
			}
		}
	}()
	fmt.Println(c.Run())
	// Output:
	// visitor 1
	// visitor 2
	// <nil>
}

// A host event loop polls PollFD with a timeout from NextDeadline, and then calls Step.
func ExampleContext_Step() {
	c, err := bartender.New()
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	c.Go(func() {
		for i := 3; i > 0 && c.Sleep(time.Millisecond) == nil; i-- {
			fmt.Println(i)
		}
	})
	for more := true; more; {
		timeout := -1
		if at, ok := c.NextDeadline(); ok {
			timeout = int(max(time.Until(at)+time.Millisecond-1, 0).Milliseconds()) // rounded up
		}
		fd, _ := c.PollFD()
		unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, timeout) // with the host's own descriptors
		if more, err = c.Step(0); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// 3
	// 2
	// 1
}

// An hour of back-off takes no real time, and is deterministic.
func ExampleWithVirtualTime() {
	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		return c.Timeout(time.Hour, func() error {
			for backoff := time.Minute; ; backoff *= 3 {
				fmt.Println("try at", c.Now().Format(time.TimeOnly))
				if err := c.Sleep(backoff); err != nil {
					return err
				}
			}
		})
	}, bartender.WithVirtualTime(0))
	fmt.Println(err)
	// Output:
	// try at 00:00:00
	// try at 00:01:00
	// try at 00:04:00
	// try at 00:13:00
	// try at 00:40:00
	// i/o timeout
}

// A library that is given Ctx sees the fiber's deadline and values.
func ExampleContext_Ctx() {
	type userKey struct{}
	loadUser := func(ctx context.Context) (string, error) {
		<-ctx.Done()
		return "", fmt.Errorf("loading %s: %w", ctx.Value(userKey{}), ctx.Err())
	}
	bartender.Run(context.WithValue(context.Background(), userKey{}, "user 7"), func(c *bartender.Context) error {
		err := c.Timeout(100*time.Millisecond, func() error {
			_, err := bartender.Offload(c, loadUser)
			return err
		})
		fmt.Println(err, errors.Is(err, bartender.ErrTimeout))
		return nil
	})
	// Output: loading user 7: context deadline exceeded true
}

// A fiber accesses the state of another loop. Only that fiber waits, not its loop.
func ExampleContext_CallOn() {
	bank, err := bartender.New()
	if err != nil {
		log.Fatal(err)
	}
	balance := 100 // accessed only on bank's loop
	release, closed := bank.Hold(), make(chan error)
	go func() { closed <- errors.Join(bank.Run(), bank.Close()) }()

	bartender.Run(context.Background(), func(c *bartender.Context) error {
		var remaining int
		err := c.CallOn(bank, func() error {
			balance -= 30
			remaining = balance
			return nil
		})
		fmt.Println(remaining, err)
		return err
	})
	release()
	fmt.Println(<-closed)
	// Output:
	// 70 <nil>
	// <nil>
}
