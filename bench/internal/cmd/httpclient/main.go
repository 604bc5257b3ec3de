//go:build linux

// Httpclient makes requests with an http.Client, on fibers or on goroutines, in slices that the runner requests.
package main

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/fiberhttp"
)

var (
	useFibers   = flag.Bool("fibers", false, "use fiberhttp's Transport")
	concurrency = flag.Int("n", 100, "requests in flight")
	timeout     = flag.Duration("timeout", 0, "the Client's Timeout")
)

func main() {
	flag.Parse()
	if !*useFibers {
		transport := &http.Transport{MaxIdleConnsPerHost: *concurrency}
		serveSlices(transport, runOnGoroutines)
		return
	}
	child.Check(bartender.Run(context.Background(), func(c *bartender.Context) error {
		transport := fiberhttp.NewTransport(c)
		transport.MaxIdlePerHost = *concurrency // every connection is idle between slices
		serveSlices(transport, func(work func(int) error) error {
			return c.Group(func(g *bartender.Group) error {
				startWorkers(g.Go, work)
				return nil
			})
		})
		return nil
	}, bartender.WithStallReport(0))) // see child.ServeSlices
}

func runOnGoroutines(work func(int) error) error {
	var g errgroup.Group
	startWorkers(g.Go, work)
	return g.Wait()
}

func startWorkers(spawn func(func() error), work func(int) error) {
	for i := range *concurrency {
		spawn(func() error { return work(i) })
	}
}

// serveSlices does not return. runWorkers runs all the workers to completion.
func serveSlices(transport http.RoundTripper, runWorkers func(work func(int) error) error) {
	client := &http.Client{Transport: transport, Timeout: *timeout}
	child.ServeSlices(func(d time.Duration) child.Slice {
		return child.MeasureSlice(func() (total int) {
			counts, end := make([]int, *concurrency), time.Now().Add(d)
			child.Check(runWorkers(func(i int) (err error) {
				counts[i], err = fetchUntil(client, end)
				return err
			}))
			for _, n := range counts {
				total += n
			}
			return total
		})
	})
}

func fetchUntil(client *http.Client, end time.Time) (count int, err error) {
	url, page := "http://"+*child.To+child.PagePath, child.Page(*child.PageSize)
	var body bytes.Buffer
	for count == 0 || time.Now().Before(end) {
		resp, err := client.Get(url)
		if err != nil {
			return count, err
		}
		body.Reset()
		_, err = body.ReadFrom(resp.Body)
		resp.Body.Close()
		if err != nil || !bytes.Equal(body.Bytes(), page) {
			return count, fmt.Errorf("status %s with %d bytes that are not the page; read error: %v", resp.Status, body.Len(), err)
		}
		count++
	}
	return count, nil
}
