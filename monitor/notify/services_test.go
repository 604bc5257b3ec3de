package notify

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/textproto"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

// asDeliveryError returns the DeliveryError in err's chain, or the zero value.
func asDeliveryError(err error) monitor.DeliveryError {
	if e, ok := errors.AsType[*monitor.DeliveryError](err); ok {
		return *e
	}
	return monitor.DeliveryError{}
}

// captureRequest returns the request and the body that action sends for notices.
func captureRequest(t *testing.T, action func(url string) monitor.Digester, notices ...monitor.Notice) (*http.Request, string) {
	requests, bodies := make(chan *http.Request, 1), make(chan []byte, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		requests <- r
		bodies <- body
	}))
	defer server.Close()
	a := action(server.URL + "/topic")
	require.NoError(t, a.(interface{ Validate() error }).Validate())
	require.NoError(t, a.Digest(t.Context(), notices))
	return <-requests, string(<-bodies)
}

var actionFactories = map[string]func(string) monitor.Digester{
	"slack":      func(url string) monitor.Digester { return Slack{url} },
	"mattermost": func(url string) monitor.Digester { return Mattermost{URL: url} },
	"discord":    func(url string) monitor.Digester { return Discord{url} },
	"ntfy":       func(url string) monitor.Digester { return Ntfy{URL: url, Token: "tk"} },
	"pushover":   func(url string) monitor.Digester { return Pushover{"app", "ann", url} },
}

func TestTextIsEscapedForEachService(t *testing.T) {
	n := sampleNotice
	n.Check, n.Description = "a_b_ @all", "[wiki](x) <b>"

	_, body := captureRequest(t, actionFactories["slack"], n)
	assert.JSONEq(t, `{"mrkdwn": false, "unfurl_links": false, "unfurl_media": false,
		"text": "CRITICAL: a_b_ @all on web1\n&lt;!channel&gt; `+"`$(exit 1)`"+` &amp; more\n[wiki](x) &lt;b&gt;"}`, body)

	text := `"CRITICAL: a\\_b\\_ @\u200ball on web1\n` + "`<\\u200b!channel> '$(exit 1)' & more`" + `\n\\[wiki\\](x) \\<\u200bb\\>"`
	_, body = captureRequest(t, actionFactories["mattermost"], n)
	assert.JSONEq(t, `{"text": `+text+`}`, body)
	_, body = captureRequest(t, actionFactories["discord"], n)
	assert.JSONEq(t, `{"allowed_mentions": {"parse": []}, "flags": 4, "content": `+text+`}`, body)

	r, body := captureRequest(t, actionFactories["ntfy"], n)
	assert.Equal(t, url.Values{"title": {n.Title()}, "priority": {"high"}, "tags": {"rotating_light"}}, r.URL.Query())
	assert.Equal(t, "Bearer tk", r.Header.Get("Authorization"))
	assert.Equal(t, n.Cause+"\n"+n.Description, body)

	_, body = captureRequest(t, actionFactories["pushover"], n)
	form, err := url.ParseQuery(body)
	require.NoError(t, err)
	assert.Equal(t, url.Values{"token": {"app"}, "user": {"ann"}, "title": {n.Title()}, "message": {n.Cause + "\n" + n.Description},
		"priority": {"1"}, "timestamp": {"1767323045"}}, form)
}

// makeNotices returns n alarms, the first for "database", followed by the recovery of the last check.
func makeNotices(n int) (notices []monitor.Notice) {
	for i := range n {
		next := sampleNotice
		next.ID, next.Check = fmt.Sprint("id", i), fmt.Sprint("web", i)
		notices = append(notices, next)
	}
	notices[0].Check = "database"
	last := notices[n-1]
	last.Kind, last.Level = monitor.Recovery, monitor.OK
	return append(notices, last)
}

func TestDigestFitsEachServiceAndBeginsWithTheRootCause(t *testing.T) {
	assert.Equal(t, "199 CRITICAL, 1 RECOVERED on web1: database and 199 more", formatTitle(makeNotices(200)))
	for name, limit := range map[string]int{"slack": 4000, "mattermost": 4000, "discord": 2000, "ntfy": 4096, "pushover": 1024} {
		_, text := captureRequest(t, actionFactories[name], makeNotices(200)...)
		var chat struct{ Text, Content string }
		if json.Unmarshal([]byte(text), &chat) == nil {
			text = chat.Text + chat.Content
		} else if name == "pushover" {
			form, _ := url.ParseQuery(text)
			text = form.Get("message")
		}
		assert.LessOrEqual(t, len(text), limit, name)
		assert.Regexp(t, `(?s)CRITICAL: database on.*CRITICAL: web1 on.*\nand \d+ more notices$`, text, name)
		assert.True(t, actionFactories[name]("").ForPeople())
	}
	assert.False(t, Webhook{URL: "https://pager.example.com/"}.ForPeople())
	assert.True(t, Webhook{URL: "https://hooks.slack.com/services/T/B/x"}.ForPeople())
}

func TestWebhookAndCommandReceiveEveryNoticeOfDigest(t *testing.T) {
	_, body := captureRequest(t, func(url string) monitor.Digester { return Webhook{URL: url} }, makeNotices(200)...)
	var actual struct{ Notices []monitor.Notice }
	require.NoError(t, json.Unmarshal([]byte(body), &actual))
	assert.Equal(t, makeNotices(200), actual.Notices)

	path := t.TempDir() + "/out"
	require.NoError(t, Command{"sh", "-c", `echo $BARWATCH_TITLE $(wc -l) >"$0"`, path}.Digest(t.Context(), makeNotices(3)))
	out, _ := os.ReadFile(path)
	assert.Equal(t, "2 CRITICAL, 1 RECOVERED on web1: database and 2 more 4\n", string(out))
}

func TestTemplateIsEscapedForItsContentType(t *testing.T) {
	n := sampleNotice
	n.Cause = `a "b" \ <c> & d=e`
	for _, tc := range [][3]string{
		{"", `{"m": "{{.Cause}}", "page": {{eq .Level "critical"}}}`, `{"m": "a \"b\" \\ \u003cc\u003e \u0026 d=e", "page": true}`},
		{"application/x-www-form-urlencoded", `m={{.Cause}}`, `m=a+%22b%22+%5C+%3Cc%3E+%26+d%3De`},
		{"text/xml", `<m>{{.Cause}}</m>`, `<m>a &#34;b&#34; \ &lt;c&gt; &amp; d=e</m>`},
		{"text/plain", `{{range .Notices}}{{.Time}} {{.Cause}}{{end}}`, "2026-01-02T03:04:05Z " + n.Cause},
	} {
		r, body := captureRequest(t, func(url string) monitor.Digester {
			w := Webhook{URL: url, Method: "put", Body: tc[1]}
			if tc[0] != "" {
				w.Headers = map[string]string{"content-type": tc[0]}
			}
			return w
		}, n)
		assert.Equal(t, tc[2], body)
		assert.Equal(t, "PUT", r.Method)
	}
}

func TestContentRejectionIsDistinguishedFromDestinationFailure(t *testing.T) {
	deliverWithResponse := func(action func(string) monitor.Digester, status int, body string, header ...string) error {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			for i := 0; i < len(header); i += 2 {
				w.Header().Set(header[i], header[i+1])
			}
			w.WriteHeader(status)
			io.WriteString(w, body)
		}))
		defer server.Close()
		return action(server.URL+"/hooks/k8hrkey99").Do(t.Context(), sampleNotice)
	}
	webhook := func(url string) monitor.Digester { return Webhook{URL: url} }
	for status, refused := range map[int]bool{400: true, 413: true, 422: true, 401: false, 403: false, 404: false, 429: false, 500: false} {
		assert.Equal(t, refused, asDeliveryError(deliverWithResponse(webhook, status, "")).Refused, status)
	}
	assert.EqualError(t, deliverWithResponse(webhook, 400, "no SQL\nfor k8hrkey99"), "status 400 Bad Request: no SQL for [secret]")
	assert.False(t, asDeliveryError(deliverWithResponse(actionFactories["mattermost"], 400, `{"id":"web.incoming_webhook.general.app_error"}`)).Refused)
	assert.False(t, asDeliveryError(deliverWithResponse(actionFactories["pushover"], 400, `{"user":"invalid","errors":["user key is invalid"],"status":0}`)).Refused)
	assert.True(t, asDeliveryError(deliverWithResponse(actionFactories["pushover"], 400, `{"message":"cannot be blank","errors":["no message"],"status":0}`)).Refused)

	assert.Equal(t, 30*time.Second, asDeliveryError(deliverWithResponse(webhook, 429, "", "Retry-After", "30")).RetryAfter)
	assert.Equal(t, 2*time.Minute, asDeliveryError(deliverWithResponse(webhook, 503, "", "Date", "Mon, 01 Mar 2027 10:00:00 GMT", "Retry-After", "Mon, 01 Mar 2027 10:02:00 GMT")).RetryAfter)
	assert.Zero(t, asDeliveryError(deliverWithResponse(webhook, 429, "", "Retry-After", "soon")).RetryAfter)
}

func TestMailUsesAdvertisedAuthMechanism(t *testing.T) {
	for mechanisms, expected := range map[string]string{
		"LOGIN PLAIN":       "PLAIN \x00ann\x00pw",
		"XOAUTH2 LOGIN":     "LOGIN ann pw",
		"GSSAPI CRAM-MD5  ": "CRAM-MD5 ann ",
	} {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()
		sendResult := make(chan error)
		go func() {
			sendResult <- Mail{Server: l.Addr().String(), From: "w@x", To: []string{"a@x"}, Username: "ann", Password: "pw"}.Do(t.Context(), sampleNotice)
		}()
		conn, err := l.Accept()
		require.NoError(t, err)
		text := textproto.NewConn(conn)
		sendAndReadLine := func(line string) string {
			text.PrintfLine("%s", line)
			answer, _ := text.ReadLine()
			return answer
		}
		sendAndReadLine("220 ready")
		words := strings.Fields(sendAndReadLine("250-hello\r\n250 AUTH " + mechanisms))[1:]
		for range map[string]int{"LOGIN": 2, "CRAM-MD5": 1}[words[0]] {
			words = append(words, sendAndReadLine("334 Pw=="))
		}
		for i := 1; i < len(words); i++ {
			decoded, _ := base64.StdEncoding.DecodeString(words[i])
			words[i] = string(decoded)
		}
		assert.Regexp(t, "^"+expected, strings.Join(words, " "))
		assert.Contains(t, sendAndReadLine("235 welcome"), "MAIL FROM")
		conn.Close()
		<-sendResult
	}
}

func TestSlackTemplateDisablesDigestsAndEscapesMentions(t *testing.T) {
	w := Webhook{URL: "https://hooks.slack.com/services/T/B/x", Body: `{"text": "{{.Check}}: {{.Cause}}"}`}
	assert.False(t, w.ForPeople(), "the template would render only the first notice of a digest")
	body, err := w.renderTemplate([]monitor.Notice{{Check: "db", Cause: "<!channel>"}})
	require.NoError(t, err)
	assert.JSONEq(t, `{"text": "db: &lt;!channel&gt;"}`, body)
}

func TestDigestWithRemedyKeepsAlarmTitleAndDescription(t *testing.T) {
	alarm := monitor.Notice{Kind: monitor.Alarm, Check: "db", Instance: "web1", Level: monitor.Critical, Cause: "down", Description: "Promote the replica."}
	remedy := alarm
	remedy.Kind, remedy.Cause = monitor.Remedied, "attempt 1 of 3 ran"
	assert.Equal(t, "CRITICAL: db on web1\nCRITICAL: db on web1 – down\nPromote the replica.\nREMEDY: db on web1 – attempt 1 of 3 ran",
		plainTextFormatter.formatMessage([]monitor.Notice{alarm, remedy}, pushoverMaxBytes))
}

func TestTruncatedDigestKeepsLatestNoticeOfEachCheck(t *testing.T) {
	alarm := monitor.Notice{Kind: monitor.Alarm, Check: "db", Instance: "web1", Level: monitor.Critical, Cause: "down"}
	recovery, other := alarm, alarm
	recovery.Kind, recovery.Level, other.Check = monitor.Recovery, monitor.OK, "shop"
	backlog := append(slices.Repeat([]monitor.Notice{alarm, recovery}, 20), alarm, other)
	assert.Equal(t, "CRITICAL: db on web1 – down\nCRITICAL: shop on web1 – down\nand 40 more notices", plainTextFormatter.formatBody(backlog, pushoverMaxBytes))
}
