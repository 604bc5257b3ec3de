package fibernet_test

import (
	"runtime"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func callGoexit() error {
	runtime.Goexit()
	return nil
}

// requireGoexitLogged checks that log has exactly one record, with the stack of callGoexit.
func requireGoexitLogged(t *testing.T, log looptest.Log) {
	t.Helper()
	require.Len(t, log, 1)
	assert.Regexp(t, `called runtime\.Goexit.*callGoexit`, <-log)
}

func TestGoexitInServeHandlerEndsOnlyItsConnection(t *testing.T) {
	log, withLog := looptest.NewLog()
	runWithServer(t, "tcp", func(l *fibernet.Listener) error {
		l.SetMaxConns(2) // a connection that stayed counted would make the third fail
		return l.Serve(func(conn *fibernet.Conn) {
			defer conn.Queue([]byte("deferred"))
			for formatResult(conn.ReadLine()) == "echo\n" {
				_ = conn.Queue([]byte("echo\n"))
			}
			_ = callGoexit()
		})
	}, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
		for range 5 {
			client := mustDial(t, c, l)
			requireEcho(t, client, "echo\n")
			writeString(t, client, "exit\n")
			requireReadAll(t, client, "deferred")
			require.NoError(t, client.Close())
			requireGoexitLogged(t, log)
		}
	}, withLog)
}

func TestGoexitInRequestEndsOnlyItsConnection(t *testing.T) {
	for name, exit := range map[string]func(*bartender.Context, *fibernet.Conn) error{
		"direct":         func(*bartender.Context, *fibernet.Conn) error { return callGoexit() },
		"Timeout":        func(c *bartender.Context, _ *fibernet.Conn) error { return c.Timeout(longTimeout, callGoexit) },
		"Shield":         func(c *bartender.Context, _ *fibernet.Conn) error { return c.Shield(callGoexit) },
		"WhileConnected": func(_ *bartender.Context, conn *fibernet.Conn) error { return conn.WhileConnected(callGoexit) },
		"Group": func(c *bartender.Context, _ *fibernet.Conn) error {
			return c.Group(func(g *bartender.Group) error {
				g.Go(c.Park)
				return callGoexit()
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			log, withLog := looptest.NewLog()
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: func(conn *fibernet.Conn) error {
					if formatResult(conn.Peek(1)) == "!" {
						return exit(c, conn)
					}
					return echoLine(conn)
				}})
				other := mustDial(t, c, s)
				for range 3 {
					client := mustDial(t, c, s)
					writeString(t, client, "!")
					assert.ErrorContains(t, s.receiveCloseError(t), "runtime.Goexit")
					requireReadAll(t, client, "bye")
					require.NoError(t, client.Close())
					requireGoexitLogged(t, log)
					requireEcho(t, other, "reuses the worker\n")
				}
				require.NoError(t, s.Shutdown(longTimeout))
				require.NoError(t, s.wait())
			}, withLog)
		})
	}
}

func TestGoexitInGroupMemberFailsTheHandlersGroup(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		s := startRequestServer(t, c, "tcp", fibernet.Handler{Request: func(*fibernet.Conn) error {
			return c.Group(func(g *bartender.Group) error {
				g.Go(callGoexit)
				return c.Park()
			})
		}})
		for range 2 {
			writeString(t, mustDial(t, c, s), "x")
			assert.ErrorContains(t, s.receiveCloseError(t), "runtime.Goexit")
		}
	})
}

func TestGoexitInOpenAndCloseEndsOnlyItsConnection(t *testing.T) {
	log, withLog := looptest.NewLog()
	runWithServer(t, "tcp", func(l *fibernet.Listener) error {
		return l.ServeRequests(fibernet.Handler{
			Open:    func(*fibernet.Conn) error { return callGoexit() },
			Request: echoLine,
			Close: func(conn *fibernet.Conn, err error) {
				_ = conn.Queue([]byte(err.Error()))
				_ = callGoexit()
			},
		})
	}, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
		for range 3 {
			client := mustDial(t, c, l)
			requireReadAll(t, client, "fibernet: the handler called runtime.Goexit")
			require.NoError(t, client.Close())
			assert.Contains(t, <-log, "runtime.Goexit")
			requireGoexitLogged(t, log)
		}
	}, withLog)
}

func TestGoexitInOnShutdownClosesItsConnection(t *testing.T) {
	log, withLog := looptest.NewLog()
	runWithServer(t, "tcp", func(l *fibernet.Listener) error {
		return l.Serve(func(conn *fibernet.Conn) {
			conn.OnShutdown(func() { _ = callGoexit() })
			echoStream(conn)
		})
	}, func(t *testing.T, c *bartender.Context, l *fibernet.Listener) {
		client := mustDial(t, c, l)
		requireEcho(t, client, "x")
		require.NoError(t, l.Shutdown(longTimeout))
		requireReadAll(t, client, "")
		requireGoexitLogged(t, log)
	}, withLog)
}
