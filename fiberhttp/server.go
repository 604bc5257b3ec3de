package fiberhttp

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/list"
)

// A Server is a handler with limits. A limit of zero means its default. One
// Server may serve several Listeners, on any Contexts.
type Server struct {
	// Handler serves each request, in a fiber. Nil means http.DefaultServeMux.
	Handler http.Handler
	// MaxHeaderBytes limits a request's first line and header together. A longer
	// one gets status 431. The default is 64 KiB.
	MaxHeaderBytes int
	// MaxHeaderValueCount limits the number of a request's header lines, and separately that of
	// its trailer lines. A header with more gets status 431. The default is 500.
	MaxHeaderValueCount int
	// HeaderTimeout limits the time from a request's first byte to the end of its
	// header. A slower one gets status 408. The default is 10 s.
	HeaderTimeout time.Duration
	// IdleTimeout closes a connection whose client sends nothing for this long, between
	// requests or while its body is being read, or reads none of a response for this long. It
	// does not limit a handler's running time. The default is 2 minutes.
	IdleTimeout time.Duration
}

// Serve serves each request on l with h, in a fiber, as a Server with the default limits does.
// Can wait.
func Serve(l *fibernet.Listener, h http.Handler) error {
	return (&Server{Handler: h}).Serve(l)
}

// Serve serves the requests on l, which may use TLS. It returns as l.ServeRequests does: when
// it is cancelled, or after l.Shutdown, it closes the idle connections and lets the requests
// in progress finish. Can wait.
func (s *Server) Serve(l *fibernet.Listener) error {
	if s.MaxHeaderBytes < 0 || s.MaxHeaderValueCount < 0 || s.HeaderTimeout < 0 || s.IdleTimeout < 0 {
		return fmt.Errorf("fiberhttp: a limit is negative: MaxHeaderBytes %d, MaxHeaderValueCount %d, HeaderTimeout %v, IdleTimeout %v",
			s.MaxHeaderBytes, s.MaxHeaderValueCount, s.HeaderTimeout, s.IdleTimeout)
	}
	state := &serverState{Server: s.withDefaults(), loop: l.Context()}
	state.expireDate = func() { state.dateIsCurrent = false }
	// httputil.ReverseProxy aborts a truncated response only if the request's context has a
	// value for http.ServerContextKey. Handlers log through its ErrorLog.
	errorLog := slog.NewLogLogger(state.loop.Logger().Handler(), slog.LevelError)
	values := context.WithValue(context.Background(), http.ServerContextKey, &http.Server{ErrorLog: errorLog})
	return state.loop.Call(values, func() error {
		defer func() { state.loop.DeleteAlarm(state.abandonAlarm) }()
		return l.ServeRequests(fibernet.Handler{
			Request: state.serveRequest, IdleTimeout: state.IdleTimeout,
			PlaintextReply: plaintextReply, GraceExpired: state.handleGraceExpired,
		})
	})
}

// plaintextReply is the response to plain HTTP on a TLS port, in the words of net/http.
const plaintextReply = "HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: 48\r\n\r\n" +
	"Client sent an HTTP request to an HTTPS server.\n"

func (s Server) withDefaults() Server {
	if s.Handler == nil {
		s.Handler = http.DefaultServeMux
	}
	s.MaxHeaderBytes = cmp.Or(s.MaxHeaderBytes, 64<<10)
	s.MaxHeaderValueCount = cmp.Or(s.MaxHeaderValueCount, http.DefaultMaxHeaderValueCount)
	s.HeaderTimeout = cmp.Or(s.HeaderTimeout, 10*time.Second)
	s.IdleTimeout = cmp.Or(s.IdleTimeout, 2*time.Minute)
	return s
}

// A serverState is the state of one call of Serve.
type serverState struct {
	Server
	loop *bartender.Context

	cachedDateLine []byte // the formatted Date header line
	cachedDateUnix int64  // the Unix time of cachedDateLine
	dateIsCurrent  bool   // the clock has been read in this turn
	expireDate     func() // clears dateIsCurrent

	blockingTasks list.List[*blockingTask] // the handlers that are running under Blocking
	graceExpired  bool
	abandonAlarm  bartender.Alarm // set by handleGraceExpired

	loggedHTTP2 bool
}

// A connInfo is the data that all requests of one connection share. It is stored in
// Conn.Value.
type connInfo struct {
	remoteAddr     string
	tlsState       *tls.ConnectionState
	unflushedBytes int64 // queued since waitForRoom last flushed; an upper bound of the backlog
}

// serveRequest reads and serves one request. An error closes the connection.
func (s *serverState) serveRequest(conn *fibernet.Conn) error {
	info, ok := conn.Value.(*connInfo)
	if !ok {
		info = &connInfo{remoteAddr: conn.RemoteAddr().String(), tlsState: conn.TLS()}
		if info.tlsState != nil && info.tlsState.NegotiatedProtocol == "h2" {
			return s.rejectHTTP2()
		}
		conn.Value = info
		conn.SetHighWater(highWater)
	}
	if err := info.waitForRoom(conn); err != nil {
		return err
	}
	req, body, err := s.readRequest(conn)
	if err == errBlankLine {
		return nil
	}
	if err != nil {
		return s.sendErrorResponse(conn, err)
	}
	req.RemoteAddr = info.remoteAddr
	req.TLS = info.tlsState
	x := &exchange{server: s, conn: conn, info: info, req: req, body: body}
	return x.serve()
}

// sendErrorResponse sends err to the client if it is a *statusError. It always returns an
// error, so that the connection is closed.
func (s *serverState) sendErrorResponse(conn *fibernet.Conn, err error) error {
	r, ok := errors.AsType[*statusError](err)
	if !ok {
		return err
	}
	text := r.Error() + "\n"
	head := appendStatusLine(nil, true, r.status)
	head = append(head, s.formatDateLine()...)
	head = fmt.Appendf(head, "Content-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\nConnection: close\r\n\r\n", len(text))
	return cmp.Or(conn.Queue(head, []byte(text)), io.EOF)
}

var errOffersHTTP2 = errors.New(`fiberhttp: the TLS configuration offers HTTP/2, which is not supported; remove "h2" from its NextProtos`)

// rejectHTTP2 logs errOffersHTTP2 once, because an HTTP/2 client cannot parse an HTTP/1.1
// error response.
func (s *serverState) rejectHTTP2() error {
	if !s.loggedHTTP2 {
		s.loggedHTTP2 = true
		s.loop.Logger().Error(errOffersHTTP2.Error())
	}
	return errOffersHTTP2
}

// formatDateLine reads the clock once in each turn.
func (s *serverState) formatDateLine() []byte {
	if s.dateIsCurrent {
		return s.cachedDateLine
	}
	s.dateIsCurrent = true
	s.loop.AtTurnEnd(s.expireDate)
	now := s.loop.Now()
	if s.cachedDateLine == nil || now.Unix() != s.cachedDateUnix {
		s.cachedDateUnix = now.Unix()
		s.cachedDateLine = now.UTC().AppendFormat(append(s.cachedDateLine[:0], "Date: "...), http.TimeFormat)
		s.cachedDateLine = append(s.cachedDateLine, "\r\n"...)
	}
	return s.cachedDateLine
}
