package notify

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor"
)

// Maximum sizes in bytes of message bodies and titles.
const ntfyMaxBytes, pushoverMaxBytes, pushTitleMaxBytes = 4000, 1024, 250

// Ntfy publishes to a topic of an ntfy server. Critical notices have high priority, unless
// the URL sets a priority. Tags in the URL are added, and a title in it becomes a prefix.
type Ntfy struct {
	URL   string // the topic's URL, such as https://ntfy.sh/mytopic
	Token string // an optional access token
	CA    string // a PEM file to trust instead of the system's roots
}

// ForPeople returns true.
func (Ntfy) ForPeople() bool { return true }

func (n Ntfy) buildEndpoint() endpoint {
	e := endpoint{url: n.URL, ca: n.CA}
	if n.Token != "" {
		e.headers = map[string]string{"Authorization": "Bearer " + n.Token}
	}
	return e
}

// Validate checks the URL, the token and the CA file.
func (n Ntfy) Validate() error {
	if err := n.buildEndpoint().validate(); err != nil {
		return err
	}
	if u, err := url.Parse(n.URL); err != nil || strings.Trim(u.Path, "/") == "" {
		return errors.New("url has no topic in its path")
	}
	return nil
}

// Do publishes a notice.
func (n Ntfy) Do(ctx context.Context, notice monitor.Notice) error {
	return n.Digest(ctx, []monitor.Notice{notice})
}

// Digest publishes the notices in one message of plain text.
func (n Ntfy) Digest(ctx context.Context, notices []monitor.Notice) error {
	worst := findWorstLevel(notices)
	// Query parameters, unlike headers, can contain any text. Each has several names, and ntfy reads only one value.
	e := n.buildEndpoint().editQuery(func(query url.Values) {
		query.Set("title", formatPushTitle(takeParameters(query, "x-title", "title", "t"), notices))
		levelTag := [...]string{"white_check_mark", "warning", "rotating_light"}[worst]
		query.Set("tags", strings.Join(append([]string{levelTag}, takeParameters(query, "x-tags", "tags", "tag", "ta")...), ","))
		if priorities := takeParameters(query, "x-priority", "priority", "prio", "p"); len(priorities) > 0 {
			query.Set("priority", priorities[0])
		} else if worst == monitor.Critical {
			query.Set("priority", "high")
		}
	})
	body := plainTextFormatter.formatBody(notices, ntfyMaxBytes)
	return e.sendRequest(ctx, request{contentType: "text/plain; charset=utf-8", body: body, isConfigError: isNtfyConfigError})
}

// formatPushTitle returns the title of notices, after the prefixes that the URL supplied.
func formatPushTitle(prefixes []string, notices []monitor.Notice) string {
	return truncateUTF8(strings.Join(append(prefixes, formatTitle(notices)), ": "), pushTitleMaxBytes)
}

// isNtfyConfigError reports whether an error response is about the topic or a parameter. All of
// ntfy's codes for status 400 are, except the one for a message that is too long to be sent as text.
func isNtfyConfigError(responseBody string) bool {
	const attachmentsDisallowed = 40014
	var response struct{ Code int }
	return json.Unmarshal([]byte(responseBody), &response) == nil && response.Code/100 == http.StatusBadRequest && response.Code != attachmentsDisallowed
}

// Pushover sends through Pushover. Critical notices have high priority, unless the URL sets a
// priority. Its other parameters, such as sound, are sent too, and a title in it becomes a prefix.
type Pushover struct {
	Token string // the application's API token
	User  string // the key of a user or a group
	URL   string // default https://api.pushover.net/1/messages.json
}

// ForPeople returns true.
func (Pushover) ForPeople() bool { return true }

func (p Pushover) buildEndpoint() endpoint {
	return endpoint{url: cmp.Or(p.URL, "https://api.pushover.net/1/messages.json"), bodyCredentials: credentials{definite: []string{p.Token, p.User}}}
}

// Validate requires the token and the user.
func (p Pushover) Validate() error {
	if p.Token == "" || p.User == "" {
		return errors.New("token and user are required")
	}
	return p.buildEndpoint().validate()
}

// Do sends n.
func (p Pushover) Do(ctx context.Context, n monitor.Notice) error {
	return p.Digest(ctx, []monitor.Notice{n})
}

// Digest sends the notices in one plain-text message.
func (p Pushover) Digest(ctx context.Context, notices []monitor.Notice) error {
	form := url.Values{
		"token": {p.Token}, "user": {p.User},
		"message":   {plainTextFormatter.formatBody(notices, pushoverMaxBytes)},
		"timestamp": {strconv.FormatInt(notices[0].Time.Unix(), 10)},
	}
	e := p.buildEndpoint().editQuery(func(query url.Values) {
		form.Set("title", formatPushTitle(takeParameters(query, "title"), notices))
		takeParameters(query, slices.Collect(maps.Keys(form))...)
		maps.Copy(form, query) // The API documents only parameters in the body.
	})
	if findWorstLevel(notices) == monitor.Critical && !form.Has("priority") {
		form.Set("priority", "1")
	}
	err := e.sendRequest(ctx, request{contentType: "application/x-www-form-urlencoded", body: form.Encode(),
		isConfigError: isPushoverConfigError, adjustError: adjustPushoverError})
	if err == nil {
		return nil
	}
	deliveryErr, ok := errors.AsType[*monitor.DeliveryError](err)
	if !ok {
		deliveryErr = &monitor.DeliveryError{Err: err}
	}
	deliveryErr.RetryAfter = max(deliveryErr.RetryAfter, pushoverRetryInterval)
	return deliveryErr
}

// pushoverRetryInterval is the minimum delay that Pushover's API requires after any failure.
const pushoverRetryInterval = 5 * time.Second

// adjustPushoverError slows the retries after a 4xx status, because Pushover blocks an address that repeats such requests.
func adjustPushoverError(statusCode int, err *monitor.DeliveryError) {
	err.Misconfigured = statusCode/100 == 4 && !err.Refused
}

// isPushoverConfigError reports whether an error response is about a parameter other than message and title.
func isPushoverConfigError(responseBody string) bool {
	var response struct {
		Message, Title string
		Errors         []string
	}
	return json.Unmarshal([]byte(responseBody), &response) == nil && len(response.Errors) > 0 && response.Message == "" && response.Title == ""
}
