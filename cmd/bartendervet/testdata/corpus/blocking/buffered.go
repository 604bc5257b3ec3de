package blocking

import (
	"context"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

func sendOnBufferedChannels() {
	loops, audit := make(chan *bartender.Context, 2), make(chan string, 1024)
	fibernet.ServeCores(context.Background(), "tcp", ":0", 2, func(c *bartender.Context, l *fibernet.Listener) error {
		loops <- c
		return l.Serve(func(*fibernet.Conn) {
			errs := make(chan error, 2)
			c.Go(func() { errs <- nil })
			c.Go(func() { errs <- nil })
			audit <- "connected" // expected: channel send blocks
		})
	})
}
