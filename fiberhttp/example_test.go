package fiberhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"testing/fstest"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
)

// Handlers share a counter with no lock, and files are served from a goroutine.
func Example() {
	visits := 0
	mux := http.NewServeMux()
	mux.HandleFunc("GET /visit", func(w http.ResponseWriter, r *http.Request) {
		visits++
		fmt.Fprintln(w, "visitor", visits)
	})
	files := fstest.MapFS{"menu.txt": {Data: []byte("tea and cider\n")}}
	mux.Handle("GET /", fiberhttp.Blocking(http.FileServerFS(files)))

	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		c.Go(func() { fiberhttp.Serve(l, mux) })

		client := &http.Client{Transport: fiberhttp.NewTransport(c)}
		for _, path := range []string{"/visit", "/visit", "/menu.txt"} {
			response, err := client.Get("http://" + l.Addr().String() + path)
			if err != nil {
				return err
			}
			io.Copy(os.Stdout, response.Body)
			response.Body.Close()
		}
		return nil
	})
	fmt.Println(err)
	// Output:
	// visitor 1
	// visitor 2
	// tea and cider
	// <nil>
}

// Two dependent requests are written sequentially, and other fibers run while they wait.
func ExampleTransport() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, map[string]string{"/health": "up", "/stock": "12 bottles"}[r.URL.Path])
	}))
	defer server.Close()

	err := bartender.Run(context.Background(), func(c *bartender.Context) error {
		client := &http.Client{Transport: fiberhttp.NewTransport(c), Timeout: time.Minute}
		get := func(path string) ([]byte, error) {
			response, err := client.Get(server.URL + path)
			if err != nil {
				return nil, err
			}
			defer response.Body.Close()
			return io.ReadAll(response.Body)
		}
		c.Go(func() { fmt.Println("another fiber runs") })
		health, err := get("/health")
		if err != nil || string(health) != "up" {
			return errors.Join(errors.New("the site is down"), err)
		}
		fmt.Println("the site is up")
		stock, err := get("/stock")
		fmt.Printf("%s\n", stock)
		return err
	})
	fmt.Println(err)
	// Output:
	// another fiber runs
	// the site is up
	// 12 bottles
	// <nil>
}
