package notify

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/internal/httpclient"
	"github.com/bartender/bartender/monitor/internal/netconfig"
)

// maxErrorBodyBytes limits how much of the body of an error response is read.
const maxErrorBodyBytes = 4 << 10

// endpoint is the HTTP destination of an action.
type endpoint struct {
	url     string
	headers map[string]string
	ca      string

	bodyCredentials credentials // configured values that every request body contains
}

// request is one message for an endpoint.
type request struct {
	method, contentType, body string

	// isConfigError, if set, reports whether an error response is about the URL or the credentials and
	// not the content. Some services use status 400 for both.
	isConfigError func(responseBody string) bool

	// adjustError, if set, applies the service's own rules for retries to the error for statusCode.
	adjustError func(statusCode int, err *monitor.DeliveryError)
}

func (e endpoint) validate() error {
	_, caErr := netconfig.LoadTLSConfig(e.ca)
	return cmp.Or(httpclient.ValidateURL(e.url), httpclient.ValidateHeaders(e.headers), caErr)
}

// editQuery returns e after edit has modified the query parameters of its URL.
func (e endpoint) editQuery(edit func(url.Values)) endpoint {
	withoutFragment, _, _ := strings.Cut(strings.TrimSpace(e.url), "#")
	base, rawQuery, _ := strings.Cut(withoutFragment, "?")
	// ParseQuery would drop a parameter that has a semicolon, or a percent sign that begins no escape.
	query, _ := url.ParseQuery(unescapedPattern.ReplaceAllStringFunc(rawQuery, func(s string) string {
		if len(s) > 1 {
			return s
		}
		return url.QueryEscape(s)
	}))
	edit(query)
	e.url = strings.TrimSuffix(base+"?"+query.Encode(), "?")
	return e
}

var unescapedPattern = regexp.MustCompile(`%[[:xdigit:]]{2}|[%;]`)

// takeParameters deletes names from query, and returns their non-empty values.
func takeParameters(query url.Values, names ...string) (values []string) {
	for _, name := range names {
		values = append(values, query[name]...)
		query.Del(name)
	}
	return slices.DeleteFunc(values, func(value string) bool { return value == "" })
}

// postJSON sends r with payload as its body.
func postJSON[T any](ctx context.Context, e endpoint, payload T, r request) error {
	body, err := json.Marshal(payload)
	if err != nil {
		return err
	}
	r.contentType, r.body = "application/json", string(body)
	return e.sendRequest(ctx, r)
}

// wrongSchemePattern matches the 400 responses of Go, nginx and Apache to an http URL for an HTTPS port.
var wrongSchemePattern = regexp.MustCompile(`HTTP request to an HTTPS server|plain HTTP request was sent to HTTPS|speaking plain HTTP`)

// sendRequest sends r and returns nil for a 2xx status. It does not follow redirects.
func (e endpoint) sendRequest(ctx context.Context, r request) error {
	config, err := netconfig.LoadTLSConfig(e.ca)
	if err != nil {
		return err
	}
	headers := map[string]string{"Content-Type": r.contentType}
	maps.Copy(headers, httpclient.CanonicalizeHeaders(e.headers))
	req := httpclient.Request{Method: cmp.Or(r.method, http.MethodPost), URL: e.url, Body: r.body, Headers: headers, TLS: config}
	return req.Do(ctx, func(resp *http.Response) error {
		if resp.StatusCode/100 == 2 {
			return nil
		}
		statusErr := fmt.Errorf("status %d %s", resp.StatusCode, http.StatusText(resp.StatusCode))
		deliveryErr := &monitor.DeliveryError{Err: statusErr, RetryAfter: parseRetryAfter(resp.Header)}
		switch resp.StatusCode {
		case http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity:
			responseBody, _ := io.ReadAll(io.LimitReader(resp.Body, maxErrorBodyBytes)) // After a read error, the partial body is used.
			isConfigError := wrongSchemePattern.Match(responseBody) || r.isConfigError != nil && r.isConfigError(string(responseBody))
			deliveryErr.Refused = !isConfigError
			reason := e.collectCredentials().redactResponse(string(responseBody))
			if reason != "" {
				deliveryErr.Err = fmt.Errorf("%w: %s", statusErr, reason)
			}
		case http.StatusForbidden, http.StatusNotAcceptable, http.StatusUnavailableForLegalReasons:
			deliveryErr.MaybeRefused = true // Web application firewalls reject content with these.
		}
		if r.adjustError != nil {
			r.adjustError(resp.StatusCode, deliveryErr)
		}
		return deliveryErr
	})
}

// parseRetryAfter parses the Retry-After header: seconds, or a date relative to the Date header.
func parseRetryAfter(header http.Header) time.Duration {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, 1e9) * float64(time.Second))
	}
	date, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	now, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return max(date.Sub(now), 0)
}
