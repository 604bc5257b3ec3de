// These tests give an overview of the loop. Its whole contract, which runs on every
// backend, is in internal/contract.
package bartender_test

import (
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/sys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOneFiberSleepsWhileAnotherWaitsForWhatItWrites(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		r, w, err := sys.Pipe()
		require.NoError(t, err)
		defer c.CloseFD(r)
		defer c.CloseFD(w)
		start := c.Now()
		c.Go(func() {
			assert.NoError(t, c.Sleep(time.Minute))
			_, err := c.Write(w, []byte("hello"))
			assert.NoError(t, err)
		})

		assert.Equal(t, bartender.ErrTimeout, c.WaitIOTimeout(bartender.Readable, r, time.Second))
		buf := make([]byte, 10)
		n, err := c.Read(r, buf)
		require.NoError(t, err)
		assert.Equal(t, "hello", string(buf[:n]))
		assert.Equal(t, time.Minute, c.Now().Sub(start))
	}, bartender.WithVirtualTime(0))
}
