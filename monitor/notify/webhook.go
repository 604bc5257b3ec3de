package notify

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"math"
	"net/url"
	"strings"
	"text/template"
	"time"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/internal/httpclient"
)

// Webhook posts each notice as a JSON object with the fields of [monitor.Notice] and a summary in
// "text". A digest has "text", "id" and the list "notices". Any 2xx status is success; redirects
// are not followed.
type Webhook struct {
	URL     string
	Headers map[string]string
	CA      string // a PEM file to trust instead of the system's roots
	Method  string // default POST

	// Body, if set, is a [text/template] of [Fields] whose output replaces the default body. The
	// values are already escaped for the Content-Type, which is JSON unless Headers sets another, so
	// write {"message": "{{.Title}}: {{.Cause}}"}.
	Body string
}

// Fields is the data of the Webhook.Body template. For a digest, ID, Title and Text describe the
// whole digest, and the other fields describe its first notice.
type Fields struct {
	ID, Incident, Kind, Instance, Check, Group, Description string
	Level, Previous, Cause                                  string
	Title, Text                                             string // Text is the title and the cause, on two lines
	Began, Opened, Time                                     string // in RFC 3339
	Notices                                                 []Fields
}

func (w Webhook) buildEndpoint() endpoint {
	return endpoint{url: w.URL, headers: w.Headers, ca: w.CA, bodyCredentials: extractTemplateCredentials(w.Body)}
}

// Validate checks the URL, the method, the headers, the CA file and the body.
func (w Webhook) Validate() error {
	if err := cmp.Or(w.buildEndpoint().validate(), httpclient.ValidateMethod(w.Method)); err != nil || w.Body == "" {
		return err
	}
	for _, n := range []monitor.Notice{
		{Kind: monitor.Alarm, Level: monitor.Critical}, {Kind: monitor.Alarm, Level: monitor.Warning}, {Kind: monitor.Recovery},
	} {
		n.Check, n.Cause = "a check", `a "cause"`
		if _, err := w.renderTemplate([]monitor.Notice{n}); err != nil {
			return fmt.Errorf("body: %w", err)
		}
	}
	return nil
}

// ForPeople reports whether the URL is one of Slack's incoming webhooks, and
// there is no Body, which might show only the first notice of a digest.
func (w Webhook) ForPeople() bool { return w.isSlackURL() && w.Body == "" }

func (w Webhook) isSlackURL() bool {
	return strings.HasPrefix(w.URL, "https://hooks.slack.com/services/")
}

// Do posts n.
func (w Webhook) Do(ctx context.Context, n monitor.Notice) error {
	return w.Digest(ctx, []monitor.Notice{n})
}

// Digest posts the notices in one request.
func (w Webhook) Digest(ctx context.Context, notices []monitor.Notice) error {
	render := w.renderTemplate
	if w.Body == "" {
		render = renderDefaultBody
	}
	body, err := render(notices)
	if err != nil { // A retry with the same notices would fail too.
		return &monitor.DeliveryError{Err: fmt.Errorf("body: %w", err), Refused: true}
	}
	r := request{method: strings.ToUpper(w.Method), contentType: w.contentType(), body: body, isConfigError: isMattermostConfigError}
	return w.buildEndpoint().sendRequest(ctx, r)
}

func renderDefaultBody(notices []monitor.Notice) (string, error) {
	// Slack and Mattermost display "text", and do not parse links or mentions in a code span.
	text := formatter{slackEscaper.Replace, func(s string) string { return formatCodeSpan(slackEscaper.Replace(s)) }}.formatMessage(notices, slackMaxBytes)
	if len(notices) == 1 {
		body, err := json.Marshal(struct {
			Text string `json:"text"`
			monitor.Notice
		}{text, notices[0]})
		return string(body), err
	}
	body, err := json.Marshal(struct {
		Text    string           `json:"text"`
		ID      string           `json:"id"`
		Notices []monitor.Notice `json:"notices"`
	}{text, computeMessageID(notices), notices})
	return string(body), err
}

func (w Webhook) contentType() string {
	return strings.ToLower(cmp.Or(httpclient.CanonicalizeHeaders(w.Headers)["Content-Type"], "application/json"))
}

func (w Webhook) renderTemplate(notices []monitor.Notice) (string, error) {
	t, err := template.New("").Parse(w.Body)
	if err != nil {
		return "", err
	}
	contentType, escape := w.contentType(), identity
	switch {
	case strings.Contains(contentType, "json"):
		escape = escapeJSON
	case strings.Contains(contentType, "x-www-form-urlencoded"):
		escape = url.QueryEscape
	case strings.Contains(contentType, "xml"), strings.Contains(contentType, "html"):
		escape = html.EscapeString
	}
	if w.isSlackURL() {
		escapeForContentType := escape
		escape = func(s string) string { return escapeForContentType(slackEscaper.Replace(s)) }
	}
	fields := buildFields(notices, escape)
	for i := range notices {
		fields.Notices = append(fields.Notices, buildFields(notices[i:i+1], escape))
	}
	var body strings.Builder
	if err := t.Execute(&body, fields); err != nil {
		return "", err
	}
	isSingleJSONValue := strings.Contains(contentType, "/json") || strings.Contains(contentType, "+json")
	if isSingleJSONValue && !json.Valid([]byte(body.String())) {
		return "", errors.New(`the template does not produce valid JSON; put quotes around text, as in "{{.Title}}", or set a Content-Type header`)
	}
	return body.String(), nil
}

// escapeJSON returns s encoded as a JSON string, without the enclosing quotes.
func escapeJSON(s string) string {
	quoted, _ := json.Marshal(s) // Marshal cannot fail for a string.
	return string(quoted[1 : len(quoted)-1])
}

func buildFields(notices []monitor.Notice, escape func(string) string) Fields {
	n := notices[0]
	formatTime := func(t time.Time) string { return escape(t.Format(time.RFC3339)) }
	return Fields{
		ID: escape(computeMessageID(notices)), Incident: escape(n.Incident), Kind: escape(string(n.Kind)), Instance: escape(n.Instance),
		Check: escape(n.Check), Group: escape(n.Group), Description: escape(n.Description),
		Level: n.Level.String(), Previous: n.Previous.String(), Cause: escape(n.Cause),
		Title: escape(formatTitle(notices)), Text: escape(plainTextFormatter.formatMessage(notices, math.MaxInt)),
		Began: formatTime(cmp.Or(n.Began, n.Opened)), Opened: formatTime(n.Opened), Time: formatTime(n.Time),
	}
}
