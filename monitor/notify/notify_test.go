package notify

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log/slog"
	"mime"
	"mime/quotedprintable"
	"net"
	"net/http"
	"net/http/httptest"
	"net/mail"
	"net/textproto"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

var sampleNotice = monitor.Notice{ID: "abc-1", Incident: "abc", Kind: monitor.Alarm, Instance: "web1", Check: "größe", Level: monitor.Critical,
	Cause:  "<!channel> `$(exit 1)` & more",
	Opened: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Time: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)}

// startReceiver starts a server, and returns its URL and a channel of the bodies posted to path.
func startReceiver(t *testing.T, path string) (string, chan []byte) {
	bodies, mux := make(chan []byte, 1), http.NewServeMux()
	mux.Handle("/moved", http.RedirectHandler(path, http.StatusFound))
	mux.HandleFunc(path, func(_ http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "POST application/json", r.Method+" "+r.Header.Get("Content-Type"))
		body, _ := io.ReadAll(r.Body)
		bodies <- body
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL, bodies
}

func TestWebhookPostsTheNoticeAndChatText(t *testing.T) {
	url, bodies := startReceiver(t, "/hook")
	require.NoError(t, Webhook{URL: url + "/hook"}.Do(t.Context(), sampleNotice))
	var actual struct {
		Text string
		monitor.Notice
	}
	require.NoError(t, json.Unmarshal(<-bodies, &actual))
	assert.Equal(t, sampleNotice, actual.Notice)
	assert.Equal(t, "CRITICAL: größe on web1\n`&lt;!channel&gt; '$(exit 1)' &amp; more`", actual.Text)
	assert.EqualError(t, Webhook{URL: url + "/moved"}.Do(t.Context(), sampleNotice), "status 302 Found")
	err := Webhook{URL: "https" + url[4:] + "/secret"}.Do(t.Context(), sampleNotice)
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "secret")
}

func TestAlertmanagerResolvesThePreviousSeverity(t *testing.T) {
	url, bodies := startReceiver(t, "/am/api/v2/alerts")
	send := func(previous, level monitor.Level) (actual []string) {
		n := sampleNotice
		n.Previous, n.Level = previous, level
		require.NoError(t, Alertmanager{URL: url + "/am/", Labels: map[string]string{"team": "ops"}}.Do(t.Context(), n))
		var alerts []alert
		require.NoError(t, json.Unmarshal(<-bodies, &alerts))
		for _, a := range alerts {
			assert.Subset(t, a.Labels, map[string]string{"alertname": "größe", "incident": "abc", "team": "ops"})
			actual = append(actual, fmt.Sprint(a.Labels["severity"], " firing=", a.EndsAt.After(time.Now())))
		}
		return actual
	}
	assert.Equal(t, []string{"warning firing=true"}, send(monitor.OK, monitor.Warning))
	assert.Equal(t, []string{"warning firing=false", "critical firing=true"}, send(monitor.Warning, monitor.Critical))
	assert.Equal(t, []string{"critical firing=false"}, send(monitor.Critical, monitor.OK))
}

func TestCommandReceivesNoticeInStdinAndEnvironment(t *testing.T) {
	path := t.TempDir() + "/out"
	require.NoError(t, Command{"sh", "-c", `{ echo "$BARWATCH_LEVEL $BARWATCH_CAUSE"; cat; } >"$0"`, path}.Do(t.Context(), sampleNotice))
	data, _ := os.ReadFile(path)
	line, input, _ := strings.Cut(string(data), "\n")
	assert.Equal(t, "critical "+sampleNotice.Cause, line)
	assert.Contains(t, input, `"id":"abc-1"`)
}

func TestLogUsesTheNoticesLevel(t *testing.T) {
	var out bytes.Buffer
	require.NoError(t, Log{slog.New(slog.NewTextHandler(&out, nil))}.Do(t.Context(), sampleNotice))
	assert.Contains(t, out.String(), `level=ERROR msg="CRITICAL: größe on web1" kind=alarm incident=abc`)
}

// serveSMTPSession acts as the SMTP server on conn, and returns the verbs and the message that it received.
func serveSMTPSession(conn net.Conn, config *tls.Config) (verbs string, message []byte) {
	defer conn.Close()
	text := textproto.NewConn(conn)
	text.PrintfLine("220 ready")
	for line, err := text.ReadLine(); err == nil; line, err = text.ReadLine() {
		verb, _, _ := strings.Cut(line, " ")
		verbs += verb + " "
		switch {
		case verb == "STARTTLS" && config == nil:
			text.PrintfLine("502 no")
		case verb == "STARTTLS":
			text.PrintfLine("220 go on")
			text = textproto.NewConn(tls.Server(conn, config))
		case line == "AUTH PLAIN "+encodeBase64("\x00stranger\x00pw"):
			text.PrintfLine("500 unknown command: %s", line)
		case verb == "AUTH":
			text.PrintfLine("235 welcome")
		case verb == "RCPT" && strings.Contains(line, "gone@"):
			text.PrintfLine("550 no such mailbox")
		case verb == "RCPT" && strings.Contains(line, "busy@"):
			text.PrintfLine("451 try later")
		case verb == "RCPT" && strings.Contains(line, "full@"):
			text.PrintfLine("552 mailbox full")
		case verb == "DATA":
			text.PrintfLine("354 go on")
			message, _ = text.ReadDotBytes()
			if bytes.Contains(message, []byte("spamfilter@")) {
				text.PrintfLine("554 this looks like spam")
			} else {
				text.PrintfLine("250 queued")
			}
		case verb == "QUIT": // closing without a reply must not fail the delivery
			return verbs, message
		default:
			text.PrintfLine("250 ok")
		}
	}
	return verbs, message
}

func TestMail(t *testing.T) {
	certs := httptest.NewTLSServer(nil)
	certs.Close()
	ca := t.TempDir() + "/ca.pem"
	require.NoError(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certs.Certificate().Raw}), 0o600))
	n := sampleNotice
	n.Check = "größe\r\nBcc: eve@example.com" + strings.Repeat("ü", 200)

	for _, tc := range []struct {
		mode   string
		config *tls.Config
		verbs  string
	}{
		{"", nil, "EHLO AUTH MAIL RCPT RCPT DATA QUIT "},
		{"implicit", certs.TLS, "EHLO AUTH MAIL RCPT RCPT DATA QUIT "},
		{"starttls", certs.TLS, "EHLO STARTTLS EHLO AUTH MAIL RCPT RCPT DATA QUIT "},
		{"starttls", nil, "EHLO STARTTLS "}, // no falling back to plain text
	} {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()
		if tc.mode == "implicit" {
			l = tls.NewListener(l, tc.config)
		}
		m := Mail{l.Addr().String(), "Wächter <w@example.com>", []string{"a@example.com", "b@example.com"}, "user", "pass", tc.mode, ca}
		require.NoError(t, m.Validate())
		sendResult := make(chan error)
		go func() { sendResult <- m.Do(t.Context(), n) }()
		conn, err := l.Accept()
		require.NoError(t, err)
		verbs, raw := serveSMTPSession(conn, tc.config)
		assert.Equal(t, tc.verbs, verbs)
		if err := <-sendResult; raw == nil {
			assert.ErrorContains(t, err, "STARTTLS: 502")
			continue
		} else {
			require.NoError(t, err)
		}
		message, err := mail.ReadMessage(bytes.NewReader(raw))
		require.NoError(t, err)
		subject, _ := new(mime.WordDecoder).DecodeHeader(message.Header.Get("Subject"))
		body, _ := io.ReadAll(quotedprintable.NewReader(message.Body))
		assert.Equal(t, n.Title(), subject)
		assert.Empty(t, message.Header.Get("Bcc"))
		assert.Contains(t, string(body), n.Cause)
		assert.NotRegexp(t, `.{100}`, string(raw))
	}
	assert.Equal(t, "starttls", Mail{Server: "mail.example.com:587"}.tlsMode())
	assert.Equal(t, "implicit", Mail{Server: "mail.example.com:465"}.tlsMode())
}

func TestRejectedRecipientDoesNotBlockOtherRecipients(t *testing.T) {
	server, messages := startSMTPServer(t)
	send := func(to ...string) (string, error) {
		err := Mail{Server: server, From: "w@x", To: to}.Do(t.Context(), sampleNotice)
		return string(<-messages), err
	}
	message, err := send("gone@x", "ann@x")
	assert.ErrorContains(t, err, "to gone@x: 550")
	assert.Equal(t, []string{"gone@x"}, asDeliveryError(err).Undeliverable)
	assert.Contains(t, message, "refused to send this to gone@x.")
	_, err = send("gone@x", "busy@x")
	assert.Regexp(t, `(?s)to gone@x: 550.*to busy@x: 451`, err)
	assert.Zero(t, asDeliveryError(err), "no recipient received the message, so it stays in the queue")
	message, err = send("busy@x", "ann@x", "full@x")
	assert.Contains(t, message, "cannot send this to busy@x, full@x yet.")
	assert.Equal(t, []string{"busy@x", "full@x"}, asDeliveryError(err).Deferred)
	_, err = send("busy@x")
	assert.ErrorContains(t, err, "to busy@x: 451")
	assert.Zero(t, asDeliveryError(err))
	_, err = send("spamfilter@x")
	assert.True(t, asDeliveryError(err).Refused)

	twoRecipients := Mail{From: "w@x", To: []string{"Ann <ann@x>, bo@x"}}
	assert.Equal(t, Mail{From: "w@x", To: []string{`"Ann" <ann@x>`}}, twoRecipients.Only("ann@x"))
	assert.Nil(t, twoRecipients.Only("gone@x"))
}

func TestValidateRejectsInvalidSettings(t *testing.T) {
	for expected, action := range map[string]interface{ Validate() error }{
		"begins with http://":         Webhook{URL: "hooks.example.com"},
		`label "my-team"`:             Alertmanager{Labels: map[string]string{"my-team": "x"}},
		"is set by the monitor":       Alertmanager{Labels: map[string]string{"severity": "x"}},
		"host:port":                   Mail{Server: "mail"},
		"to: mail:":                   Mail{Server: "mail:25", From: "a@b", To: []string{"nobody"}},
		`tls "ssl"`:                   Mail{TLS: "ssl"},
		"must be set together":        Mail{Password: "p"},
		"without TLS":                 Mail{Server: "mail:25", TLS: "none", Username: "u", Password: "p"},
		"field Titel":                 Webhook{URL: "http://x", Body: `"{{.Titel}}"`},
		"does not produce valid JSON": Webhook{URL: "http://x", Body: `{"text": {{.Title}}}`},
		"token and user":              Pushover{Token: "t"},
		"has no topic":                Ntfy{URL: "https://ntfy.example.com/"},
		"a program is required":       Command{},
	} {
		assert.ErrorContains(t, action.Validate(), expected)
	}
}

// startSMTPServer starts a server, and returns its address and a channel of the messages that it receives.
func startSMTPServer(t *testing.T) (string, chan []byte) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	messages := make(chan []byte, 100)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			_, message := serveSMTPSession(conn, nil)
			messages <- message
		}
	}()
	return l.Addr().String(), messages
}

func TestSendTestReportsRejectedRecipient(t *testing.T) {
	server, messages := startSMTPServer(t)
	mail := Mail{Server: server, From: "w@x", To: []string{"gone@x", "ann@x"}}
	results, err := monitor.SendTest(t.Context(), monitor.Config{Notify: []monitor.Destination{{Action: mail}}})
	require.NoError(t, err)
	assert.Regexp(t, `^sent, but not to everyone: to gone@x: 550 .*no such mailbox`, results[0].Error)
	assert.NotEmpty(t, <-messages)
}
