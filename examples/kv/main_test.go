package main

import (
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/examples/internal/exampletest"
	"github.com/bartender/bartender/fibernet"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func serve(c *bartender.Context, l *fibernet.Listener) error { return newStore(c).serve(l) }

func TestPipelinedCommands(t *testing.T) {
	p := exampletest.Dial(t, exampletest.StartServer(t, serve))
	var commands, replies string
	for _, c := range [][2]string{
		{"PING", "+PONG"},
		{"*2\r\n$4\r\necho\r\n$3\r\na\r\n", "$3\r\na\r\n"},
		{"\r\nget k", "$-1"},
		{`SET k "a b" EX 100`, "+OK"},
		{"GET k", "$3\r\na b"},
		{"INCR k", "-" + notIntegerMessage},
		{"LPUSH k a", "-" + wrongTypeMessage},
		{"INCR n", ":1"},
		{"EXPIRE n 0", ":1"},
		{"LPUSH l a b", ":2"},
		{"BLPOP none l 0", "*2\r\n$1\r\nl\r\n$1\r\nb"},
		{"BLPOP none 0.001", "*-1"},
		{"DEL k l n", ":2"},
		{"GET", "-ERR wrong number of arguments for 'get' command"},
		{"*1\r\n$3\r\n\r\n+", `-ERR unknown command "\r\n+"`},
		{"QUIT", "+OK"},
	} {
		commands, replies = commands+c[0]+"\r\n", replies+c[1]+"\r\n"
	}
	p.Send(commands)
	assert.Equal(t, replies, p.ReadToEOF())
}

func TestKeysExpireUnlessSetAgain(t *testing.T) {
	p := exampletest.Dial(t, exampletest.StartServer(t, serve, bartender.WithVirtualTime(20*time.Millisecond)))
	p.Send("SET a 1 PX 10\nSET b 1 EX 1\nSET b 2\nLPUSH c x\nEXPIRE c 1\nBLPOP none 2\nGET a\nGET b\nGET c\nQUIT\n")
	assert.Equal(t, "+OK\r\n+OK\r\n+OK\r\n:1\r\n:1\r\n*-1\r\n$-1\r\n$1\r\n2\r\n$-1\r\n+OK\r\n", p.ReadToEOF())
}

func TestBLPopServesWaitersInOrderAndSkipsDisconnectedOnes(t *testing.T) {
	addr := exampletest.StartServer(t, serve)
	dialBlockedClient := func() exampletest.Peer {
		p := exampletest.Dial(t, addr)
		p.Send("PING\nBLPOP other l l 0\n")
		p.Expect("+PONG\r\n") // flushed at the end of the turn in which BLPOP blocks
		return p
	}
	disconnected, first, second, pusher := dialBlockedClient(), dialBlockedClient(), dialBlockedClient(), exampletest.Dial(t, addr)
	require.NoError(t, disconnected.Conn.CloseWrite())
	assert.Empty(t, disconnected.ReadToEOF())
	pusher.Send("LPUSH l c b a\nBLPOP l 0\n")
	const reply = "*2\r\n$1\r\nl\r\n$1\r\n"
	first.Expect(reply + "a\r\n")
	second.Expect(reply + "b\r\n")
	pusher.Expect(":3\r\n" + reply + "c\r\n")
}

func TestASubscriberThatDoesNotReadIsDisconnected(t *testing.T) {
	addr := exampletest.StartServer(t, serve)
	publisher, reader, stalled := exampletest.Dial(t, addr), exampletest.Dial(t, addr), exampletest.Dial(t, addr)
	for _, p := range []exampletest.Peer{reader, stalled} {
		p.Send("SUBSCRIBE news\n")
		p.Expect("*3\r\n$9\r\nsubscribe\r\n$4\r\nnews\r\n:1\r\n")
	}
	message := strings.Repeat("x", 256<<10)
	subscriberCountReply := ":2\r\n"
	for subscriberCountReply == ":2\r\n" {
		publisher.Send(encodeCommand("PUBLISH", "news", message))
		reader.Expect(encodeCommand("message", "news", message))
		subscriberCountReply = publisher.NextLine()
	}
	assert.Equal(t, ":1\r\n", subscriberCountReply)
	_, err := io.Copy(io.Discard, stalled)
	assert.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestAProtocolErrorIsReportedAndClosesTheConnection(t *testing.T) {
	for _, c := range [][2]string{
		{"*1\r\n$99999999\r\n", "-ERR Protocol error: " + errTooLarge.Error() + "\r\n"},
		{strings.Repeat("x", maxInlineSize), "-ERR Protocol error: " + errTooLarge.Error() + "\r\n"},
		{"*x\r\n", "-ERR Protocol error: " + errLength.Error() + "\r\n"},
		{"*1\r\n$1\r\nab\r\n", "-ERR Protocol error: " + errFraming.Error() + "\r\n"},
		{"GET \"k\n", "-ERR Protocol error: " + errQuotes.Error() + "\r\n"},
		{"POST / HTTP/1.1\r\n\r\nPING\r\n", ""},
	} {
		t.Run("", func(t *testing.T) {
			p := exampletest.Dial(t, exampletest.StartServer(t, serve))
			p.Send("PING\n" + c[0])
			assert.Equal(t, "+PONG\r\n"+c[1], p.ReadToEOF())
		})
	}
}
