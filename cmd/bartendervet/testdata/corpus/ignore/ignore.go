package ignore

import (
	"time"

	"github.com/bartender/bartender"
)

func pauseBriefly() {
	time.Sleep(1) //bartendervet:ignore the device needs 1 ns between writes
}

func silenceFindings(c *bartender.Context) {
	c.Go(func() {
		pauseBriefly()
		time.Sleep(1) //bartendervet:ignore no client is connected yet
		time.Sleep(2) // expected: time.Sleep blocks
		//bartendervet:ignore a reason can
		// continue on the next line
		time.Sleep(3)
		time.Sleep(4) // expected: time.Sleep blocks
		//bartendervet:ignore // expected: needs a reason
		time.Sleep(5) // expected: time.Sleep blocks
	})
}
