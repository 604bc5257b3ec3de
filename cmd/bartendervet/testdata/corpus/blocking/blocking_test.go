package blocking

import (
	"testing"
	"time"

	"github.com/bartender/bartender"
)

func TestSleep(t *testing.T) {
	bartender.Run(t.Context(), func(c *bartender.Context) error {
		t.Log("running")
		time.Sleep(1) // expected with -include-tests: time.Sleep blocks
		return nil
	})
}

var hosts = []func(){func() {
	bartender.Run(nil, func(*bartender.Context) error {
		time.Sleep(1) // expected with -include-tests: time.Sleep blocks
		return nil
	})
}}
