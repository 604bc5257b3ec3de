package fix

import (
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
)

func poll(c *bartender.Context) {
	c.Go(func() {
		for {
			time.Sleep(1) // expected: time.Sleep blocks
		}
	})
	c.Timeout(1, func() error {
		for {
			time.Sleep(2) // expected: time.Sleep blocks
		}
	})
}

func serve(l *fibernet.Listener) {
	l.Serve(func(conn *fibernet.Conn) {
		time.Sleep(3) // expected: time.Sleep blocks
	})
}
