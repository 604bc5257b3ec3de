package notify

import (
	"context"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"github.com/bartender/bartender/monitor"
)

// Maximum message sizes in bytes. The services limit characters, and a character is at least one byte.
const slackMaxBytes, mattermostMaxBytes, discordMaxBytes = 4000, 4000, 2000

// slackEscaper escapes the three characters with which Slack marks links and mentions.
var slackEscaper = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;")

func formatCodeSpan(s string) string { return "`" + strings.ReplaceAll(s, "`", "'") + "`" }

// markdownSyntaxPattern matches the characters that can begin formatting, a link or an emoji.
var markdownSyntaxPattern = regexp.MustCompile("[\\\\`*_~|<>\\[\\]#&$]|^[-+]|:/")

// mentionEscaper inserts a zero-width space after the characters that begin a mention. A backslash
// is not enough: Mattermost expands <!channel> and <URL|text> before it parses the Markdown.
var mentionEscaper = strings.NewReplacer("@", "@\u200b", "<", "<\u200b")

var markdownFormatter = formatter{
	escapeText: func(s string) string { return mentionEscaper.Replace(markdownSyntaxPattern.ReplaceAllString(s, `\$0`)) },
	escapeCode: func(s string) string { return formatCodeSpan(strings.ReplaceAll(s, "<", "<\u200b")) },
}

// Slack posts to one of Slack's incoming webhooks.
type Slack struct {
	URL string
}

// ForPeople returns true.
func (Slack) ForPeople() bool { return true }

// Validate checks the URL.
func (s Slack) Validate() error { return endpoint{url: s.URL}.validate() }

// Do posts n.
func (s Slack) Do(ctx context.Context, n monitor.Notice) error {
	return s.Digest(ctx, []monitor.Notice{n})
}

// Digest posts the notices in one message. Slack's formatting characters cannot be escaped, so the
// message sets mrkdwn to false.
func (s Slack) Digest(ctx context.Context, notices []monitor.Notice) error {
	return postJSON(ctx, endpoint{url: s.URL}, struct {
		Text        string `json:"text"`
		Mrkdwn      bool   `json:"mrkdwn"`
		UnfurlLinks bool   `json:"unfurl_links"`
		UnfurlMedia bool   `json:"unfurl_media"`
	}{Text: formatter{slackEscaper.Replace, slackEscaper.Replace}.formatMessage(notices, slackMaxBytes)}, request{})
}

// Mattermost posts to one of Mattermost's incoming webhooks.
type Mattermost struct {
	URL string
	CA  string // a PEM file to trust instead of the system's roots
}

// ForPeople returns true.
func (Mattermost) ForPeople() bool { return true }

// Validate checks the URL and the CA file.
func (m Mattermost) Validate() error { return endpoint{url: m.URL, ca: m.CA}.validate() }

// Do posts n.
func (m Mattermost) Do(ctx context.Context, n monitor.Notice) error {
	return m.Digest(ctx, []monitor.Notice{n})
}

// Digest posts the notices in one message.
func (m Mattermost) Digest(ctx context.Context, notices []monitor.Notice) error {
	payload := map[string]string{"text": markdownFormatter.formatMessage(notices, mattermostMaxBytes)}
	return postJSON(ctx, endpoint{url: m.URL, ca: m.CA}, payload, request{isConfigError: isMattermostConfigError})
}

// isMattermostConfigError reports whether the body of a 400 response means that the webhook does not exist.
func isMattermostConfigError(responseBody string) bool {
	return strings.Contains(responseBody, "web.incoming_webhook.invalid.") || strings.Contains(responseBody, "web.incoming_webhook.general.")
}

// Discord posts to one of Discord's webhooks.
type Discord struct {
	URL string
}

// ForPeople returns true.
func (Discord) ForPeople() bool { return true }

// Validate checks the URL.
func (d Discord) Validate() error { return endpoint{url: d.URL}.validate() }

// Do posts n.
func (d Discord) Do(ctx context.Context, n monitor.Notice) error {
	return d.Digest(ctx, []monitor.Notice{n})
}

// Digest posts the notices in one message, with mentions and link previews disabled.
func (d Discord) Digest(ctx context.Context, notices []monitor.Notice) error {
	const suppressEmbeds = 1 << 2
	// Without wait=true, Discord reports success for a message that it did not save.
	e := endpoint{url: d.URL}.editQuery(func(query url.Values) { query.Set("wait", "true") })
	return postJSON(ctx, e, struct {
		Content         string              `json:"content"`
		AllowedMentions map[string][]string `json:"allowed_mentions"`
		Flags           int                 `json:"flags"`
	}{markdownFormatter.formatMessage(notices, discordMaxBytes), map[string][]string{"parse": {}}, suppressEmbeds}, request{adjustError: adjustDiscordError})
}

// adjustDiscordError slows the retries for an invalid or deleted webhook, for which Discord restricts the sender.
func adjustDiscordError(statusCode int, err *monitor.DeliveryError) {
	err.Misconfigured = statusCode == http.StatusUnauthorized || statusCode == http.StatusNotFound
}
