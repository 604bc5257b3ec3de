// Webapp is a small web application with an embedded monitor. Open /monitor/, then request /boom
// or /pay and watch the page and the log.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/notify"
	"github.com/bartender/bartender/monitor/probe"
)

const frontPage = `<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Webapp</title>
<h1>Webapp</h1>
<p>Open <a href="/monitor/">the monitor</a>, and then cause an error:
<ul>
  <li><a href="/pay">/pay</a> reports an exception.
  <li><a href="/boom">/boom</a> panics, so the browser gets no response.
</ul>
`

func main() {
	addr := flag.String("addr", "127.0.0.1:8080", "address to listen on")
	flag.Parse()
	l, err := net.Listen("tcp", *addr)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("listening on http://%s/monitor/\n", l.Addr())
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := serve(ctx, l, notify.Log{}); err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, l net.Listener, action monitor.Action) error {
	mux := http.NewServeMux()

	// These ten lines, and traffic.Wrap below, add the monitor.
	traffic := new(monitor.Traffic)
	m, err := monitor.Start(monitor.Config{
		Checks: []monitor.Check{{Name: "requests", Probe: traffic}, {Name: "payments", Probe: monitor.Exceptions{}}, {Name: "disk", Probe: probe.Disk{}}},
		Notify: []monitor.Destination{{Action: action}},
	})
	if err != nil {
		return err
	}
	defer m.Close()
	mux.Handle("/monitor/", http.StripPrefix("/monitor", m))

	mux.HandleFunc("/{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, frontPage) })
	mux.HandleFunc("/boom", func(http.ResponseWriter, *http.Request) { panic("boom") })
	mux.HandleFunc("/pay", func(w http.ResponseWriter, _ *http.Request) {
		m.Report("payments", errors.New("the card gateway refused our key"))
		http.Error(w, "try again later", http.StatusBadGateway)
	})

	server := &http.Server{Handler: traffic.Wrap(mux)}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(l); err != http.ErrServerClosed {
		return err
	}
	return nil
}
