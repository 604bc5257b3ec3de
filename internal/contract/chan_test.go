package contract

import (
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// receiveAll returns the values received from ch until it is closed.
func receiveAll(t *testing.T, ch *bartender.Chan[int]) (actual []int) {
	for {
		v, err := ch.Recv()
		if err != nil {
			assert.Equal(t, bartender.ErrClosed, err)
			return actual
		}
		actual = append(actual, v)
	}
}

func TestASendWaitsOnlyBeyondTheCapacity(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		for capacity := range 4 {
			ch, sentCount := bartender.NewChan[int](c, capacity), 0
			startFiber(c, func() error {
				defer ch.Close()
				for ; sentCount < 5; sentCount++ {
					require.NoError(t, ch.Send(sentCount))
				}
				return nil
			})
			assert.Equal(t, capacity, sentCount)
			assert.Equal(t, capacity, ch.Len())
			assert.Equal(t, []int{0, 1, 2, 3, 4}, receiveAll(t, ch))
		}
	})
}

func TestWaitingSendersAndReceiversAreServedInOrder(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		ch := bartender.NewChan[int](c, 0)
		var actual [3]int
		for i := range actual {
			startFiber(c, func() (err error) { actual[i], err = ch.Recv(); return err })
		}
		for i := range actual {
			require.NoError(t, ch.Send(i+1))
		}
		require.NoError(t, c.Yield())
		assert.Equal(t, [3]int{1, 2, 3}, actual)

		for i := range actual {
			startFiber(c, func() error { return ch.Send(i + 4) })
		}
		for i := range actual {
			actual[i], _ = ch.Recv()
		}
		assert.Equal(t, [3]int{4, 5, 6}, actual)
	})
}

func TestClosingAChanFailsWaitersAndKeepsItsBuffer(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		full, empty := bartender.NewChan[int](c, 1), bartender.NewChan[int](c, 1)
		require.NoError(t, full.Send(1))
		sender := startFiber(c, func() error { return full.Send(2) })
		receiver := startFiber(c, func() error { return extractError(empty.Recv()) })
		full.Close()
		full.Close()
		empty.Close()
		assert.Equal(t, bartender.ErrClosed, sender.waitForResult())
		assert.Equal(t, bartender.ErrClosed, receiver.waitForResult())
		assert.Equal(t, []int{1}, receiveAll(t, full))
		assert.Equal(t, bartender.ErrClosed, full.Send(3))
	})
}

func TestTrySendAndTryRecvWorkOutsideFibers(t *testing.T) {
	runWithContext(t, func(t *testing.T, c *Context) {
		ch := bartender.NewChan[int](c, 1)
		for _, hasCapacity := range []bool{true, false} {
			ok, err := ch.TrySend(7)
			assert.NoError(t, err)
			assert.Equal(t, hasCapacity, ok)
		}
		for _, expected := range []int{7, 0} {
			v, ok, err := ch.TryRecv()
			assert.NoError(t, err)
			assert.Equal(t, expected, v)
			assert.Equal(t, expected != 0, ok)
		}
		ch.Close()
		assert.Equal(t, bartender.ErrClosed, extractError(ch.TrySend(1)))
		_, _, err := ch.TryRecv()
		assert.Equal(t, bartender.ErrClosed, err)
	})
}

func TestItemSentAtDeadlineIsDeliveredOrStaysQueued(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		ch := bartender.NewChan[int](c, 1)
		var actual int
		receive := func() (err error) { actual, err = ch.Recv(); return err }
		send := func() { _, _ = ch.TrySend(7) }

		c.After(time.Second, send)
		assert.NoError(t, c.Timeout(time.Second, receive))
		assert.Equal(t, 7, actual)
		assert.Zero(t, ch.Len())

		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, func() error {
			c.After(time.Second, send)
			return receive()
		}))
		assert.Zero(t, actual)
		assert.Equal(t, 1, ch.Len())

		startTime := c.Now()
		require.NoError(t, c.Sleep(time.Hour))
		assert.Equal(t, time.Hour, c.Now().Sub(startTime), "the next wait is unaffected")
	}, withVirtualTime)
}

func TestCanceledSendTransfersNoValue(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		ch := bartender.NewChan[int](c, 0)
		first, second := startFiber(c, func() error { return ch.Send(1) }), startFiber(c, func() error { return ch.Send(2) })
		first.Cancel()
		v, _, _ := ch.TryRecv()
		second.Cancel()
		assert.Equal(t, 2, v)
		assert.Equal(t, bartender.ErrCanceled, first.waitForResult())
		assert.NoError(t, second.waitForResult())
	})
}

func TestAWaitingSelectPerformsExactlyOneCase(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		stringChan, intChan := bartender.NewChan[string](c, 0), bartender.NewChan[int](c, 0)
		var nilChan *bartender.Chan[int]
		receivedString, sentInt, caseIndex := "", 7, 0
		cases := []bartender.Case{nilChan.RecvCase(nil), stringChan.RecvCase(&receivedString), intChan.SendCase(&sentInt)}
		runSelect := func() (err error) { caseIndex, err = c.Select(cases...); return err }

		f := startFiber(c, runSelect)
		assert.ErrorIs(t, extractError(c.Select(cases...)), bartender.ErrBusy)
		require.NoError(t, stringChan.Send("hello"))
		_, received, _ := intChan.TryRecv()
		assert.False(t, received)
		require.NoError(t, f.waitForResult())
		assert.Equal(t, 1, caseIndex)
		assert.Equal(t, "hello", receivedString)

		f = startFiber(c, runSelect)
		v, _ := intChan.Recv()
		require.NoError(t, f.waitForResult())
		assert.Equal(t, 2, caseIndex)
		assert.Equal(t, 7, v)

		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, runSelect))
		assert.Equal(t, -1, caseIndex)

		f = startFiber(c, runSelect)
		stringChan.Close()
		assert.Equal(t, bartender.ErrClosed, f.waitForResult())
		assert.Equal(t, 1, caseIndex)
		assert.Equal(t, "hello", receivedString)
	}, withVirtualTime)
}

func TestSelectDoesNotMatchItsOwnSendAndRecvCases(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		ch, v := bartender.NewChan[int](c, 0), 1
		receive := ch.RecvCase(&v)
		cases := []bartender.Case{ch.SendCase(&v), receive, receive}
		caseIndex, err := c.TrySelect(cases...)
		assert.NoError(t, err)
		assert.Equal(t, -1, caseIndex)
		assert.Equal(t, bartender.ErrTimeout, c.Timeout(time.Second, func() error { return extractError(c.Select(cases...)) }))

		foreignChan := bartender.NewChan[int](looptest.New(t), 1)
		assert.ErrorContains(t, extractError(c.Select(foreignChan.SendCase(&v))), "another Context")
	}, withVirtualTime)
}

func TestSelectIsFairAmongReadyCases(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		var cases []bartender.Case
		for range 3 {
			cases = append(cases, bartender.NewChan[int](c, 1000).SendCase(new(int)))
		}
		var counts [3]int
		for range 900 {
			caseIndex, err := c.Select(cases...)
			require.NoError(t, err)
			counts[caseIndex]++
		}
		assert.InDeltaSlice(t, []int{300, 300, 300}, counts[:], 60)
	})
}

func TestASemaphoreAdmitsItsLimitInOrder(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		s, startTime := bartender.NewSemaphore(c, 2), c.Now()
		var entryTimes [5]time.Duration
		var last *fiberResult
		for i := range entryTimes {
			last = startFiber(c, func() error {
				return s.Do(func() error { entryTimes[i] = c.Now().Sub(startTime); return c.Sleep(1) })
			})
		}
		require.NoError(t, last.waitForResult())
		assert.Equal(t, [5]time.Duration{0, 0, 1, 1, 2}, entryTimes)
	}, withVirtualTime)
}

func TestSemaphoreLeaksNoPermitOnErrorPanicOrCancellation(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		s := bartender.NewSemaphore(c, 1)
		assert.Equal(t, errInjected, s.Do(func() error { return errInjected }))
		assert.Equal(t, errInjected, recoverError(func() { _ = s.Do(func() error { panic(errInjected) }) }))
		var canceledBeforeGrant, canceledAfterGrant *fiberResult
		require.NoError(t, s.Do(func() error {
			canceledBeforeGrant, canceledAfterGrant = startFiber(c, func() error { return s.Do(returnNil) }), startFiber(c, func() error { return s.Do(returnNil) })
			canceledBeforeGrant.Cancel()
			return nil
		}))
		canceledAfterGrant.Cancel() // it has already been granted the permit
		assert.Equal(t, bartender.ErrCanceled, canceledBeforeGrant.waitForResult())
		assert.NoError(t, canceledAfterGrant.waitForResult())
		assert.NoError(t, s.Do(returnNil))
	})
}
