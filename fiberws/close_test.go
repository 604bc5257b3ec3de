package fiberws_test

import (
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberws"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// echoHandlers has one Handler with a Message function, and one without.
var echoHandlers = map[string]fiberws.Handler{"Message": {Message: echoMessage}, "Open": {Open: runEchoLoop}}

func forEachSimulatedServer(t *testing.T, test func(*testing.T, *bartender.Context, *testServer)) {
	for name, h := range echoHandlers {
		t.Run(name, func(t *testing.T) {
			looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) { test(t, c, startServer(t, c, h)) })
		})
	}
}

func forEachServer(t *testing.T, test func(*testing.T, *bartender.Context, *testServer), opts ...bartender.Option) {
	for name, h := range echoHandlers {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) { test(t, c, startServer(t, c, h)) }, opts...)
		})
	}
}

func TestCloseCompletesHandshakeInBackground(t *testing.T) {
	forEachSimulatedServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		p := s.connectRawPeer()
		conn := mustReceive(t, s.openedConns)
		assert.NoError(t, conn.Err())
		require.NoError(t, conn.Send(fiberws.Text, []byte("last")))
		require.NoError(t, conn.Close(4000, "bye"))
		assert.ErrorIs(t, conn.TrySend(fiberws.Text, nil), bartender.ErrClosed)
		assert.ErrorIs(t, conn.Close(4001, ""), bartender.ErrClosed)
		p.expectFrames(textFrame("last"), closeFrame(4000, "bye"))

		p.sendFrames(textFrame("dropped"), pingFrame("dropped"), firstFragment("dropped"), lastFragment("too"))
		require.NoError(t, c.Sleep(time.Second))
		assert.Zero(t, s.closeErrors.Len())
		p.sendFrames(closeFrame(4000, ""))
		p.expectEOF()
		assert.NoError(t, mustReceive(t, s.closeErrors))
		assert.NoError(t, mustReceive(t, s.acceptResults))
		assert.ErrorIs(t, conn.Err(), bartender.ErrClosed)
	})
}

func TestClosingHandshakeTimesOutAfterFiveSeconds(t *testing.T) {
	forEachSimulatedServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		p := s.connectRawPeer()
		start := c.Now()
		require.NoError(t, mustReceive(t, s.openedConns).Close(fiberws.CloseNormal, ""))
		assert.NoError(t, mustReceive(t, s.closeErrors))
		assert.Equal(t, 5*time.Second, c.Now().Sub(start))
		p.expectFrames(closeFrame(1000, ""))
		p.expectEOF()
	})
}

func TestClientCompletesClosingHandshakeWithoutRead(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		p.sendFrames(textFrame("read"), textFrame("never read"))
		_, view, err := conn.Read()
		require.NoError(t, err)
		start := c.Now()
		require.NoError(t, conn.Close(fiberws.CloseNormal, ""))
		p.expectFrames(closeFrame(1000, ""))
		p.sendFrames(closeFrame(1000, ""))
		p.expectEOF()
		assert.Less(t, c.Now().Sub(start), 5*time.Second)
		assert.Equal(t, "read", string(view))
	})
}

func TestCloseTruncatesReasonAndRejectsInvalidCodes(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		require.NoError(t, conn.Close(fiberws.CloseNormal, strings.Repeat("é", 100)))
		p.expectFrames(closeFrame(1000, strings.Repeat("é", 61)))
		for _, code := range []int{-1, 0, 1005, 1006, 2000, 5000, 1<<16 + 1000} {
			conn, p := dialRawPeer(t, c)
			assert.ErrorContains(t, conn.Close(code, ""), "not a close code")
			p.expectFrames(closeFrame(1011, ""))
		}
	})
}

func TestDisconnectCauseIsReported(t *testing.T) {
	forEachServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		disconnect := func(action func(*rawPeer)) (*fiberws.Conn, error) {
			p := s.connectRawPeer()
			action(p)
			p.Close()
			return mustReceive(t, s.openedConns), mustReceive(t, s.closeErrors)
		}
		conn, err := disconnect(func(p *rawPeer) { p.sendFrames(closeFrame(1001, "tab closed")) })
		assert.NoError(t, err)
		assert.Equal(t, &fiberws.CloseError{Code: 1001, Reason: "tab closed"}, conn.Err())
		assert.ErrorIs(t, conn.Send(fiberws.Text, nil), io.EOF)

		_, err = disconnect(func(p *rawPeer) { p.sendFrames(closeFrame(4000, "odd")) })
		assert.EqualError(t, err, `fiberws: the peer closed with code 4000: "odd"`)
		assert.NotErrorIs(t, err, io.EOF)

		for _, sent := range []string{"", "\x81", "\x81\x85mask12", "\x01\x80mask"} {
			_, err = disconnect(func(p *rawPeer) { p.writeBytes([]byte(sent)) })
			assert.Equal(t, &fiberws.CloseError{Code: fiberws.CloseAbnormal}, err)
			assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
		}
		_, err = disconnect(func(p *rawPeer) { p.Abort() })
		assert.ErrorIs(t, err, syscall.ECONNRESET)
	})
}

func TestAbortDiscardsWriteQueue(t *testing.T) {
	forEachServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		p := s.connectRawPeer()
		conn := mustReceive(t, s.openedConns)
		fillWriteQueue(t, conn)
		require.NoError(t, conn.Abort())
		assert.NoError(t, mustReceive(t, s.closeErrors))
		_, err := io.Copy(io.Discard, p)
		assert.ErrorIs(t, err, syscall.ECONNRESET)
	})
}

func TestReturnFromOpenClosesConnectionWithoutMessageCallback(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Open: func(conn *fiberws.Conn) error {
			c.Go(func() { runEchoLoop(conn) }) // a reader that outlives Open is harmless
			c.Yield()
			return conn.Send(fiberws.Text, []byte("all"))
		}})
		conn := s.dial()
		requireMessage(t, conn, "all")
		_, _, err := conn.Read()
		assert.Equal(t, &fiberws.CloseError{Code: fiberws.CloseNormal}, err)
		assert.NoError(t, mustReceive(t, s.acceptResults))
		assert.NoError(t, mustReceive(t, s.closeErrors))
	})
}

func TestAHandlersFailureIsAnInternalErrorWithNoDetail(t *testing.T) {
	_, logOption := looptest.NewLog()
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		other, _ := dialRawPeer(t, c)
		require.NoError(t, other.Abort())
		secret := errors.New("secret")
		for _, tc := range []struct {
			h     fiberws.Handler
			cause string
		}{
			{fiberws.Handler{Open: func(*fiberws.Conn) error { return secret }, Message: echoMessage}, "secret"},
			{fiberws.Handler{Open: func(*fiberws.Conn) error { panic(secret) }}, "panicked"},
			{fiberws.Handler{Message: func(*fiberws.Conn, fiberws.Type, []byte) error { return secret }}, "secret"},
			{fiberws.Handler{Message: func(*fiberws.Conn, fiberws.Type, []byte) error { panic(secret) }}, "secret"},
			{fiberws.Handler{Message: func(_ *fiberws.Conn, t fiberws.Type, p []byte) error { return other.Send(t, p) }}, "closed"},
		} {
			s := startServer(t, c, tc.h)
			conn := s.dial()
			conn.Send(fiberws.Text, nil) // a failed Open may have closed already
			_, _, err := conn.Read()
			assert.Equal(t, &fiberws.CloseError{Code: fiberws.CloseInternalError}, err)
			assert.ErrorContains(t, mustReceive(t, s.closeErrors), tc.cause)
		}
	}, logOption)
}

func TestShutdownSendsCloseGoingAway(t *testing.T) {
	log, logOption := looptest.NewLog()
	forEachServer(t, func(t *testing.T, c *bartender.Context, s *testServer) {
		idle, midFrame := s.connectRawPeer(), s.connectRawPeer()
		midFrame.writeBytes(append(midFrame.encodeFrames(pingFrame("")), 0x81))
		midFrame.expectFrames(pongFrame(""))
		require.NoError(t, s.Shutdown(testTimeout))
		for _, p := range []*rawPeer{idle, midFrame} {
			p.expectFrames(closeFrame(1001, ""))
			p.expectEOF()
			assert.NoError(t, mustReceive(t, s.closeErrors))
		}
		assert.Empty(t, log)
	}, logOption)
}

func TestRunningMessageRepliesBeforeCloseGoingAway(t *testing.T) {
	_, logOption := looptest.NewLog()
	for name, tc := range map[string]struct {
		delay, grace time.Duration
		finish       func(*fiberws.Conn, fiberws.Type, []byte) error
		expected     frames
	}{
		"reply":        {100 * time.Millisecond, time.Hour, echoMessage, frames{textFrame("request"), closeFrame(1001, "")}},
		"grace expiry": {time.Hour, time.Millisecond, echoMessage, frames{closeFrame(1001, "")}},
		"panic":        {100 * time.Millisecond, time.Hour, func(*fiberws.Conn, fiberws.Type, []byte) error { panic("failure") }, frames{closeFrame(1011, "")}},
	} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				started := bartender.NewChan[struct{}](c, 2)
				s := startServer(t, c, fiberws.Handler{Message: func(conn *fiberws.Conn, kind fiberws.Type, p []byte) error {
					started.TrySend(struct{}{})
					if err := c.Sleep(tc.delay); err != nil {
						return err
					}
					return tc.finish(conn, kind, p)
				}})
				p := s.connectRawPeer()
				p.TryQueue(p.encodeFrames(textFrame("request"), textFrame("not started")))
				mustReceive(t, started)
				require.NoError(t, s.Shutdown(tc.grace))
				p.expectFrames(tc.expected...)
				p.expectEOF()
				assert.Zero(t, started.Len())
			}, logOption)
		})
	}
}

func TestRunningMessageRepliesWhenServeIsCancelled(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		s := startServer(t, c, fiberws.Handler{Message: func(conn *fiberws.Conn, kind fiberws.Type, p []byte) error {
			require.NoError(t, c.Sleep(c.Grace()/2))
			return conn.Send(kind, p)
		}})
		p := s.connectRawPeer()
		p.sendFrames(textFrame("request"))
		require.NoError(t, c.Sleep(c.Grace()/4))
		s.serveFiber.Cancel()
		p.expectFrames(textFrame("request"), closeFrame(1001, ""))
		assert.NoError(t, mustReceive(t, s.closeErrors))
	})
}

func TestWhileConnectedCancelsWaitOnDisconnect(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		events := bartender.NewChan[string](c, 0)
		s := startServer(t, c, fiberws.Handler{Open: func(conn *fiberws.Conn) error {
			assert.Equal(t, io.ErrNoProgress, conn.WhileConnected(func() error { return io.ErrNoProgress }))
			err := conn.WhileConnected(func() error {
				_, err := events.Recv()
				return err
			})
			assert.Equal(t, conn.Err(), conn.WhileConnected(c.Park), "a later call")
			assert.NoError(t, c.Yield(), "a wait outside it")
			return err
		}})
		s.connectRawPeer().sendFrames(closeFrame(1001, ""))
		assert.NoError(t, mustReceive(t, s.acceptResults))

		s.connectRawPeer().Close()
		assert.ErrorIs(t, mustReceive(t, s.acceptResults), io.ErrUnexpectedEOF)

		p := s.connectRawPeer()
		p.sendFrames(textFrame("this hides the end of input"))
		p.Close()
		assert.ErrorIs(t, mustReceive(t, s.acceptResults), bartender.ErrTimeout)

		s.connectRawPeer()
		require.NoError(t, s.Shutdown(testTimeout))
		assert.NoError(t, mustReceive(t, s.acceptResults))
	})
}

func TestAClientGivesTheServerFiveSecondsToCloseTCPFirst(t *testing.T) {
	looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
		conn, p := dialRawPeer(t, c)
		start := c.Now()
		p.sendFrames(closeFrame(1000, ""))
		_, _, err := conn.Read()
		assert.ErrorIs(t, err, io.EOF)
		p.expectFrames(closeFrame(1000, ""))
		assert.Less(t, c.Now().Sub(start), time.Second)
		_, err = p.ReadByte()
		assert.ErrorIs(t, err, io.EOF)
		assert.GreaterOrEqual(t, c.Now().Sub(start), 5*time.Second)
	})
}
