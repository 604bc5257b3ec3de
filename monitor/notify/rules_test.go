package notify

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/textproto"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

func TestURLParametersCombineWithTheActionsOwn(t *testing.T) {
	send := func(service, rawQuery string) (query, form url.Values) {
		r, body := captureRequest(t, func(url string) monitor.Digester { return actionFactories[service](url + rawQuery) }, sampleNotice)
		form, _ = url.ParseQuery(body)
		return r.URL.Query(), form
	}
	query, _ := send("discord", "")
	assert.Equal(t, url.Values{"wait": {"true"}}, query)
	query, _ = send("discord", "?thread_id=42&wait=false#top")
	assert.Equal(t, url.Values{"wait": {"true"}, "thread_id": {"42"}}, query)

	query, _ = send("ntfy", "?t=Prod&tags=db,eu&ta=x&p=5&actions=view,A,a:b;view,100%,c%3Ad")
	assert.Equal(t, url.Values{"title": {"Prod: " + sampleNotice.Title()}, "tags": {"rotating_light,db,eu,x"}, "priority": {"5"},
		"actions": {"view,A,a:b;view,100%,c:d"}}, query)

	query, form := send("pushover", "?sound=siren&priority=0&title=Prod&message=other")
	assert.Equal(t, url.Values{"sound": {"siren"}, "priority": {"0"}}, query)
	assert.Subset(t, form, url.Values{"sound": {"siren"}, "priority": {"0"}, "title": {"Prod: " + sampleNotice.Title()}, "message": {sampleNotice.Cause}})

	r, _ := captureRequest(t, func(url string) monitor.Digester { return Webhook{URL: url + "?b=1&a=2"} }, sampleNotice)
	assert.Equal(t, "b=1&a=2", r.URL.RawQuery)
}

func TestErrorResponsesFollowEachServicesRetryRules(t *testing.T) {
	const pause = pushoverRetryInterval
	for _, tc := range []struct {
		service  string
		status   int
		body     string
		expected monitor.DeliveryError
	}{
		{"pushover", 500, "", monitor.DeliveryError{RetryAfter: pause}},
		{"pushover", 429, "", monitor.DeliveryError{RetryAfter: pause, Misconfigured: true}},
		{"pushover", 400, `{"user":"invalid","errors":["x"]}`, monitor.DeliveryError{RetryAfter: pause, Misconfigured: true}},
		{"pushover", 400, `{"message":"too long","errors":["x"]}`, monitor.DeliveryError{RetryAfter: pause, Refused: true}},
		{"discord", 404, "", monitor.DeliveryError{Misconfigured: true}},
		{"discord", 500, "", monitor.DeliveryError{}},
		{"ntfy", 400, `{"code":40001,"http":400}`, monitor.DeliveryError{}},
		{"ntfy", 400, `{"code":40014,"http":400}`, monitor.DeliveryError{Refused: true}},
		{"slack", 400, "Client sent an HTTP request to an HTTPS server.", monitor.DeliveryError{}},
		{"mattermost", 403, "", monitor.DeliveryError{MaybeRefused: true}},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(tc.status)
			io.WriteString(w, tc.body)
		}))
		actual := asDeliveryError(actionFactories[tc.service](server.URL+"/topic").Do(t.Context(), sampleNotice))
		server.Close()
		require.Error(t, actual.Err)
		actual.Err = nil
		assert.Equal(t, tc.expected, actual, "%s %d %s", tc.service, tc.status, tc.body)
	}
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }))
	defer server.Close()
	assert.Equal(t, pause, asDeliveryError(actionFactories["pushover"](server.URL).Do(t.Context(), sampleNotice)).RetryAfter)
}

// closeConnection is the reply for which the server of sendMailWithReply closes the connection.
const closeConnection = "close"

// sendMailWithReply sends sampleNotice to ann and bo, through a server that answers with reply
// to the line that begins with prefix, or not at all if reply is empty. The prefix "." is the message.
func sendMailWithReply(ctx context.Context, t *testing.T, prefix, reply string) error {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	go func() {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		text := textproto.NewConn(conn)
		defer text.Close()
		text.PrintfLine("220 ready")
		for line, err := text.ReadLine(); err == nil; line, err = text.ReadLine() {
			if line == "DATA" && prefix != line {
				text.PrintfLine("354 go on")
				text.ReadDotBytes()
				line = "."
			}
			if !strings.HasPrefix(line, prefix) {
				text.PrintfLine("250 ok")
			} else if reply == closeConnection {
				return
			} else if reply != "" {
				text.PrintfLine("%s", reply)
			}
		}
	}()
	return Mail{Server: l.Addr().String(), From: "w@x", To: []string{"ann@x", "bo@x"}}.Do(ctx, sampleNotice)
}

func TestSMTPRepliesAreClassifiedByEnhancedStatus(t *testing.T) {
	bo := []string{"bo@x"}
	for _, tc := range []struct {
		prefix, reply string
		expected      monitor.DeliveryError
	}{
		{".", "550-5.4.5 Daily user sending\r\n550 5.4.5 limit exceeded", monitor.DeliveryError{}},
		{".", "552 5.2.2 mailbox full", monitor.DeliveryError{}},
		{".", "451 4.7.1 try later", monitor.DeliveryError{}},
		{".", "554 5.2.0 SubmissionQuotaExceededException", monitor.DeliveryError{MaybeRefused: true}},
		{".", "550 5.7.1 policy", monitor.DeliveryError{MaybeRefused: true}},
		{".", "552 5.3.4 too big", monitor.DeliveryError{Refused: true}},
		{".", "554 5.6.0 bad content", monitor.DeliveryError{Refused: true}},
		{".", "554 spam", monitor.DeliveryError{Refused: true}},
		{"DATA", "554 no", monitor.DeliveryError{}},
		{"RCPT TO:<bo", "550 5.1.1 no such user", monitor.DeliveryError{Undeliverable: bo}},
		{"RCPT TO:<bo", "550 5.2.2 over quota", monitor.DeliveryError{Deferred: bo}},
		{"RCPT TO:<bo", "550 5.4.5 sending quota", monitor.DeliveryError{Deferred: bo}},
	} {
		err := sendMailWithReply(t.Context(), t, tc.prefix, tc.reply)
		require.Error(t, err, tc.reply)
		actual := asDeliveryError(err)
		actual.Err = nil
		assert.Equal(t, tc.expected, actual, tc.reply)
	}
}

func TestDroppedSMTPConnectionIsDescribed(t *testing.T) {
	for _, prefix := range []string{"EHLO", "MAIL", "RCPT", "DATA", "."} {
		assert.ErrorContains(t, sendMailWithReply(t.Context(), t, prefix, closeConnection), "the server closed the connection", prefix)
	}
}

func TestUnansweredQuitDoesNotReachTheDeliveryTimeout(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	assert.NoError(t, sendMailWithReply(ctx, t, "QUIT", ""))
	assert.NoError(t, ctx.Err())
}

func TestHelloNameIsFullyQualifiedOrAnAddressLiteral(t *testing.T) {
	ipv4 := net.ParseIP("192.0.2.7")
	assert.Equal(t, "web1.example.com", formatHelloName("web1.example.com", ipv4))
	for _, hostname := range []string{"", "web1", "my_box.lan", "192.0.2.7"} {
		assert.Equal(t, "[192.0.2.7]", formatHelloName(hostname, ipv4))
	}
	assert.Equal(t, "[IPv6:2001:db8::7]", formatHelloName("web1", net.ParseIP("2001:db8::7")))
}
