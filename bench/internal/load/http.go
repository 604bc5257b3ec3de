//go:build linux

package load

import (
	"bytes"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bartender/bartender/bench/internal/child"
	"github.com/bartender/bartender/bench/internal/sys"
)

// The headers of a command-line client, and of a browser that is logged in.
const (
	FewHeaders     = "Host: localhost\r\nUser-Agent: bench/1.0\r\nAccept: */*\r\n"
	BrowserHeaders = "Host: localhost\r\nConnection: keep-alive\r\nCache-Control: max-age=0\r\n" +
		"sec-ch-ua: \"Chromium\";v=\"140\", \"Not=A?Brand\";v=\"24\"\r\nsec-ch-ua-mobile: ?0\r\nsec-ch-ua-platform: \"Linux\"\r\n" +
		"Upgrade-Insecure-Requests: 1\r\n" +
		"User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36\r\n" +
		"Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8\r\n" +
		"Sec-Fetch-Site: same-origin\r\nSec-Fetch-Mode: navigate\r\nSec-Fetch-User: ?1\r\nSec-Fetch-Dest: document\r\n" +
		"Accept-Encoding: gzip, deflate, br, zstd\r\nAccept-Language: en-GB,en;q=0.9\r\n" +
		"Cookie: session=8f14e45fceea167a5a36dedd4bea2543; theme=dark\r\n"
)

// HTTP describes keep-alive clients that each send a GET for child.PagePath, and wait for the response before they
// send another.
type HTTP struct {
	Conns   int
	Headers string
	Size    int // of the page
	Upload  int // if not zero, each request is a POST with a body of this size
	// Pipeline, if above 1, is the number of requests that a client sends before it waits for their responses.
	Pipeline int

	// Rate is as for Echo.
	Rate int
}

type httpClients struct {
	HTTP
	requestScheduler
	request, page []byte
	conns         []httpConn
}

type httpConn struct {
	unread        []byte // of the page; nil before the response's head
	partialHead   []byte // the start of a head whose end has not arrived
	responseCount int    // complete responses since startTime
	startTime     time.Duration
}

// Dial connects the clients to addr.
func (h HTTP) Dial(addr string) (Generator, error) {
	l, err := newLoop(addr, h.Conns, true)
	if err != nil {
		return nil, err
	}
	g := &httpClients{
		HTTP: h, conns: make([]httpConn, h.Conns),
		request: fmt.Appendf(nil, "GET %s HTTP/1.1\r\n%s\r\n", child.PagePath, h.Headers),
		page:    child.Page(h.Size),
	}
	if h.Upload > 0 {
		const format = "POST %s HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s"
		g.request = fmt.Appendf(nil, format, child.PagePath, h.Headers, h.Upload, getPayload(0, 0, h.Upload))
	}
	g.Pipeline = max(h.Pipeline, 1)
	g.request = bytes.Repeat(g.request, g.Pipeline)
	g.requestScheduler = newRequestScheduler(l, h.Rate, g.send)
	for id := range g.conns {
		if err := l.dial(id, unix.SOCK_STREAM, nil); err != nil {
			l.Close()
			return nil, err
		}
	}
	return g, nil
}

func (g *httpClients) Run(d time.Duration) (Result, error) {
	result, err := g.run(d, g.handleEvent)
	result.Count *= g.Pipeline
	return result, err
}

func (g *httpClients) send(id int, startTime time.Duration) error {
	g.conns[id] = httpConn{startTime: startTime}
	n, err := sys.Send(g.fds[id], g.request)
	if err != nil {
		return err
	}
	return g.write(id, g.request[n:])
}

func (g *httpClients) handleEvent(id int, _ uint32) error {
	n, err := receive(g.fds[id], g.buf)
	if err != nil {
		return err
	}
	c, input := &g.conns[id], g.buf[:n]
	if c.partialHead != nil {
		input, c.partialHead = append(c.partialHead, input...), nil
	}
	for len(input) > 0 {
		if c.unread == nil {
			head, rest, whole := bytes.Cut(input, []byte("\r\n\r\n"))
			if !whole {
				c.partialHead = bytes.Clone(input)
				return nil
			}
			if !bytes.HasPrefix(head, []byte("HTTP/1.1 200 ")) {
				return fmt.Errorf("unexpected response %.200q", input)
			}
			c.unread, input = g.page, rest
		}
		bodyLength := min(len(input), len(c.unread))
		if !bytes.HasPrefix(c.unread, input[:bodyLength]) {
			return errWrongBytes
		}
		c.unread, input = c.unread[bodyLength:], input[bodyLength:]
		if len(c.unread) == 0 {
			c.unread = nil
			c.responseCount++
		}
	}
	if c.responseCount < g.Pipeline {
		return nil
	}
	if c.responseCount > g.Pipeline || c.unread != nil {
		return errWrongBytes
	}
	return g.completeRequest(id, c.startTime)
}
