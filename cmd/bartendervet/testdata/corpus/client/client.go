package client

import (
	"net/http"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
)

var plainClient = &http.Client{Timeout: time.Second}

type service struct {
	client   *http.Client
	embedded http.Client
}

func (s *service) fetch() { s.client.Get("/") }

type tracingTransport struct{ next http.RoundTripper }

func (t tracingTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.next.RoundTrip(r)
}

func makeRequests(c *bartender.Context, unknown *http.Client, transport http.RoundTripper) {
	plain := &service{client: &http.Client{Transport: &http.Transport{}}}
	onFibers := &service{client: &http.Client{Transport: fiberhttp.NewTransport(c)}}
	onFibers.embedded = http.Client{Transport: fiberhttp.NewTransport(c)}
	assignedLater := &http.Client{}
	assignedLater.Transport = tracingTransport{fiberhttp.NewTransport(c)}
	c.Go(func() {
		http.Get("/")               // expected: http.Get blocks the loop; use an http.Client with a fiberhttp.Transport
		http.DefaultClient.Get("/") // expected: http.Client.Get blocks
		plainClient.Do(nil)         // expected: http.Client.Do blocks
		plain.fetch()               // expected: service.fetch → http.Client.Get blocks
		plain.embedded.Get("/")     // expected: http.Client.Get blocks
		onFibers.fetch()
		onFibers.embedded.Get("/")
		assignedLater.Get("/")
		unknown.Get("/")
		(&http.Client{Transport: transport}).Get("/")
	})
}
