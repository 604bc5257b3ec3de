package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/coder/websocket"
)

// A webClient is a client of the webStage. One session in eight ends with a reset in the middle of a request.
type webClient struct {
	*counters
	rng                    *rand.Rand
	webAddr, migratingAddr string // addresses
}

// runWebClients makes 1/20 of p.Exchanges, with 1/20 of p.Conns concurrent clients.
func runWebClients(p soakConfig, t *counters, web, migratingAddr string) {
	const loadDivisor, exchangesPerSession = 20, 8
	count := max(p.Conns/loadDivisor, 1)
	var clients sync.WaitGroup
	for i := range count {
		v := &webClient{t, rand.New(rand.NewPCG(p.Seed, uint64(i))), web, migratingAddr}
		kinds := [...]func(context.Context, int) error{v.postRequests, v.exchangeWebSocketMessages, v.exchangeAcrossCores, v.postRequests, v.exchangeWebSocketMessages, v.exchangeAcrossCores, v.exchangeAcrossCores, v.resetMidRequest}
		clients.Go(func() {
			for range max(p.Exchanges/loadDivisor/count/exchangesPerSession, 1) {
				ctx, cancel := context.WithTimeout(context.Background(), replyTimeout)
				err := kinds[v.rng.IntN(len(kinds))](ctx, exchangesPerSession)
				cancel()
				if err != nil {
					t.reportFault("web client %d: %v", i, err)
					return
				}
			}
		})
	}
	clients.Wait()
}

func (v *webClient) generateFrame() []byte {
	size := 300
	if v.rng.IntN(50) == 0 {
		size = maxPayload
	}
	return appendFrame(nil, header{size: uint32(v.rng.IntN(size))}, v.rng)
}

// postRequests makes n requests on one connection.
func (v *webClient) postRequests(ctx context.Context, n int) error {
	transport := new(http.Transport)
	defer transport.CloseIdleConnections()
	for range n {
		sent := v.generateFrame()
		var body io.Reader = bytes.NewReader(sent)
		if v.rng.IntN(2) == 0 {
			body = io.MultiReader(body) // of unknown length, so in chunks
		}
		path := [...]string{"/fiber", "/blocking"}[v.rng.IntN(2)]
		request, err := http.NewRequestWithContext(ctx, "POST", "http://"+v.webAddr+path, body)
		if err != nil {
			return err
		}
		response, err := transport.RoundTrip(request)
		if err != nil {
			return err
		}
		actual, err := io.ReadAll(response.Body)
		response.Body.Close()
		if err != nil || !bytes.Equal(actual, sent) {
			return errors.Join(err, corruptionError("the response is not the request's body"))
		}
		v.add(httpRequests, 1)
	}
	return nil
}

// exchangeWebSocketMessages sends n messages on one WebSocket.
func (v *webClient) exchangeWebSocketMessages(ctx context.Context, n int) error {
	client := &http.Client{Transport: new(http.Transport)}
	conn, _, err := websocket.Dial(ctx, "ws://"+v.webAddr+"/socket", &websocket.DialOptions{HTTPClient: client})
	if err != nil {
		return err
	}
	defer conn.CloseNow()
	conn.SetReadLimit(2 * maxPayload)
	for range n {
		sent := v.generateFrame()
		if err := conn.Write(ctx, websocket.MessageBinary, sent); err != nil {
			return err
		}
		_, actual, err := conn.Read(ctx)
		if err != nil || !bytes.Equal(actual, sent) {
			return errors.Join(err, corruptionError("the WebSocket message is not the one sent"))
		}
		v.add(webSocketMessages, 1)
	}
	return conn.Close(websocket.StatusNormalClosure, "")
}

// exchangeAcrossCores sends n frames at once to the server that moves its connections.
func (v *webClient) exchangeAcrossCores(_ context.Context, n int) error {
	conn, err := net.Dial("tcp", v.migratingAddr)
	if err != nil {
		return err
	}
	defer conn.Close()
	conn.SetDeadline(time.Now().Add(replyTimeout))
	var sent []byte
	for range n {
		sent = append(sent, v.generateFrame()...)
	}
	go conn.Write(sent) // a failure shows in the echo
	_, err = expectEcho(conn, sent)
	return err
}

// resetMidRequest resets a connection in the middle of a request, a message or a move.
func (v *webClient) resetMidRequest(context.Context, int) error {
	const upgrade = "GET /socket HTTP/1.1\r\nHost: h\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n" +
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
	post := func(path string) string {
		return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: h\r\nContent-Length: 900\r\n\r\n%900s", path, "")
	}
	requests := [...]struct{ addr, text string }{
		{v.webAddr, post("/fiber")}, {v.webAddr, post("/blocking")},
		{v.webAddr, upgrade + fmt.Sprintf("\x82\xfe\x03\x84\x00\x00\x00\x00%900s", "")},
		{v.migratingAddr, string(v.generateFrame()) + string(v.generateFrame()) + string(v.generateFrame())},
	}
	request := requests[v.rng.IntN(len(requests))]
	conn, err := net.Dial("tcp", request.addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	conn.SetDeadline(time.Now().Add(100 * time.Millisecond))
	io.WriteString(conn, request.text[:v.rng.IntN(len(request.text))]) // a partial write is acceptable
	time.Sleep(time.Duration(v.rng.IntN(2000)) * time.Microsecond)
	v.add(midRequestResets, 1)
	return conn.(*net.TCPConn).SetLinger(0)
}
