package notify

import (
	"html"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

func TestCredentialsEchoedInErrorResponseAreRedacted(t *testing.T) {
	const key = "k3y/with+marks&more"
	for _, encode := range []func(string) string{
		identity, escapeJSON, html.EscapeString, strings.NewReplacer("/", `\/`).Replace,
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, password, _ := r.BasicAuth()
			w.WriteHeader(http.StatusBadRequest)
			io.WriteString(w, encode("no: "+r.Header.Get("Authorization")+" "+password+r.FormValue("token")+r.PostFormValue("user")))
		}))
		defer server.Close()
		for expected, action := range map[string]monitor.Action{
			"Bearer [secret]":         Ntfy{URL: server.URL + "/topic", Token: key},
			"Basic [secret] [secret]": Webhook{URL: strings.Replace(server.URL, "//", "//ann:"+url.QueryEscape(key)+"@", 1)},
			"[secret]":                Webhook{URL: server.URL + "/?token=" + url.QueryEscape(key)},
			"[secret][secret]":        Pushover{URL: server.URL, Token: key, User: "us3r-k3y-0"},
		} {
			assert.EqualError(t, action.Do(t.Context(), sampleNotice), "status 400 Bad Request: no: "+expected)
		}
	}
}

// captureRejectionError returns the error of w.Do against a server that responds with status 400
// and reply(request body).
func captureRejectionError(t *testing.T, w Webhook, reply func(body string) string) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		http.Error(w, reply(string(body)), http.StatusBadRequest)
	}))
	defer server.Close()
	w.URL = server.URL + w.URL
	require.NoError(t, w.Validate())
	err := w.Do(t.Context(), sampleNotice)
	require.Error(t, err)
	return err.Error()
}

func TestTemplateLiteralsInErrorResponseAreRedacted(t *testing.T) {
	const form = "application/x-www-form-urlencoded"
	// Each credential contains Z and Q, which occur nowhere else in a response.
	for _, tc := range []struct{ contentType, body, decoded string }{
		{"application/json", `{"to": "ZQ1ZQ2ZQ3", "text": "{{.Title}}"}`, "ZQ1ZQ2ZQ3"},
		{"application/json", `{"to": ["ZQ\/Z\u0026Q\"ZQ+Z=="], "text": "{{.Title}}"}`, `ZQ/Z&Q"ZQ+Z==`},
		{"application/json", `{"text": "{{.Title}}", "login": {"password": "ZQ ZQ7"}, "pin": "ZQ"}`, "ZQ ZQ7 ZQ"},
		{"application/json", `{"to": "{{if eq .Level "warning"}}x{{else}}ZQ1ZQ2ZQ3{{end}}", "text": "{{.Title}}"}`, "ZQ1ZQ2ZQ3"},
		{"application/json", `{{$to := "ZQ1ZQ2ZQ3"}}{"to": "{{$to}}", "text": "{{.Title}}"}`, "ZQ1ZQ2ZQ3"},
		{form, `to=ZQ%2FZQ%26ZQ+Z&pw=ZQ%21&text={{.Title}}`, "ZQ/ZQ&ZQ Z ZQ!"},
		{"text/xml", `<m><to>ZQ&amp;ZQ&lt;ZQ</to><token>ZQ12</token>{{.Title}}</m>`, "ZQ&ZQ<ZQ ZQ12"},
		{"text/plain", "ZQ1:ZQ2:ZQ3 {{.Title}}", "ZQ1:ZQ2:ZQ3"},
	} {
		w := Webhook{Headers: map[string]string{"Content-Type": tc.contentType}, Body: tc.body}
		for _, encode := range []func(string) string{identity, escapeJSON, html.EscapeString} {
			reason := captureRejectionError(t, w, func(body string) string { return encode(body) + " " + encode(tc.decoded) })
			assert.NotRegexp(t, "Z|Q", reason, tc.body)
			assert.Contains(t, reason, "web1", "the rest of the response is not redacted")
		}
	}
}

func TestRedactionKeepsFieldNamesAndMatchesPartialCredentials(t *testing.T) {
	w := Webhook{URL: "/?key=abc12", Headers: map[string]string{"X-Token": "t0k3n"}, Body: `{
		"routing_key": "0123456789abcdef0123",
		"event_action": "{{.Kind}}"}`}
	reason := captureRejectionError(t, w, func(string) string { return "event_action is bad;\n routing_key=0123456789ab..., abc12, t0k3n" })
	assert.Equal(t, "status 400 Bad Request: event_action is bad; routing_key=[secret]..., [secret], [secret]", reason)
}

func TestPasswordEchoedBySMTPServerIsRedacted(t *testing.T) {
	server, _ := startSMTPServer(t)
	err := Mail{Server: server, From: "w@x", To: []string{"ann@x"}, Username: "stranger", Password: "pw"}.Do(t.Context(), sampleNotice)
	assert.ErrorContains(t, err, "unknown command: AUTH PLAIN [secret]")
}
