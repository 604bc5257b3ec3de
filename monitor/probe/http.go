package probe

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/internal/httpclient"
	"github.com/bartender/bartender/monitor/internal/netconfig"
)

// HTTP requests a URL on a new connection and checks the response. For a limit on latency, see
// [monitor.Check].Slow.
type HTTP struct {
	URL     string
	Method  string            // default GET
	Headers map[string]string // request headers; Host also selects the certificate
	Body    string            // request body

	// The response status must equal Status or be in one of Statuses; if neither is set, any 2xx
	// passes. Redirects are followed unless the status of one is expected.
	Status   int           `yaml:"-"`
	Statuses []StatusRange `yaml:"status"`

	Contains      string            // expected in the body
	Matches       *regexp.Regexp    // expected in the body
	ExpectHeaders map[string]string // each must be present and contain its value

	// JSON maps paths in the body, such as "db.up" or "jobs.#", to assertions: an expected value,
	// optionally preceded by one of == != < <= > >=. If the path selects an array and the expected
	// value is not one, every element must satisfy the assertion.
	JSON map[string]string

	CA         string        // a PEM file to trust instead of the system's roots
	Insecure   bool          // skip verification of the certificate's issuer and host name
	CertExpiry time.Duration // Warning if a certificate expires within this time; default min(14 days, lifetime/6)
}

// StatusRange is the inclusive range of HTTP status codes from Min to Max.
type StatusRange struct{ Min, Max int }

var statusRangePattern = regexp.MustCompile(`^(?:(\d)[xX][xX]|(\d+)(?: *- *(\d+))?)$`)

// UnmarshalText parses "204", "200-299" or "2xx".
func (r *StatusRange) UnmarshalText(text []byte) error {
	m := statusRangePattern.FindStringSubmatch(strings.TrimSpace(string(text)))
	if m == nil {
		return fmt.Errorf("%q is not a status, such as 204, 2xx or 200-399", text)
	}
	low, high := m[2], cmp.Or(m[3], m[2])
	if class := m[1]; class != "" {
		low, high = class+"00", class+"99"
	}
	// Validate rejects a number that is out of range.
	r.Min, _ = strconv.Atoi(low)
	r.Max, _ = strconv.Atoi(high)
	return nil
}

// String returns the shortest form that UnmarshalText accepts.
func (r StatusRange) String() string {
	switch {
	case r.Min == r.Max:
		return strconv.Itoa(r.Min)
	case r.Min%100 == 0 && r.Max == r.Min+99:
		return fmt.Sprintf("%dxx", r.Min/100)
	}
	return fmt.Sprintf("%d-%d", r.Min, r.Max)
}

func (h HTTP) expectedStatuses() []StatusRange {
	switch {
	case h.Status != 0:
		return append([]StatusRange{{h.Status, h.Status}}, h.Statuses...)
	case len(h.Statuses) == 0:
		return []StatusRange{{200, 299}}
	}
	return h.Statuses
}

// expectsStatusIn reports whether any status code in [low, high] is expected.
func (h HTTP) expectsStatusIn(low, high int) bool {
	return slices.ContainsFunc(h.expectedStatuses(), func(r StatusRange) bool { return r.Min <= high && low <= r.Max })
}

// expectsRedirect reports whether a status that the client would follow is expected. 304 is not one.
func (h HTTP) expectsRedirect() bool {
	return h.expectsStatusIn(301, 303) || h.expectsStatusIn(307, 308)
}

func (h HTTP) hasBodyAssertions() bool {
	return h.Contains != "" || h.Matches != nil || len(h.JSON) > 0
}

// Validate checks the URL, the method, the headers, the expectations and the CA file.
func (h HTTP) Validate() error {
	for _, r := range h.expectedStatuses() {
		if r.Min < 100 || r.Max > 599 || r.Min > r.Max {
			return fmt.Errorf("status %v is not between 100 and 599, or is not in ascending order", r)
		}
	}
	if strings.EqualFold(h.Method, http.MethodHead) && h.hasBodyAssertions() {
		return errors.New("the response to HEAD has no body for contains, matches or json")
	}
	return cmp.Or(httpclient.ValidateURL(h.URL), httpclient.ValidateMethod(h.Method), httpclient.ValidateHeaders(h.Headers), validateJSON(h.JSON), validateTLS(h.CA, h.CertExpiry))
}

// Check sends the request and reads up to 1 MiB of the response body, or 16 MiB if an assertion needs
// more. The cause never quotes the body.
func (h HTTP) Check(ctx context.Context) (result monitor.Result) {
	config, err := netconfig.LoadTLSConfig(h.CA)
	if err != nil {
		return monitor.Failed(err)
	}
	config.InsecureSkipVerify = h.Insecure
	req := httpclient.Request{Method: strings.ToUpper(h.Method), URL: h.URL, Body: h.Body, Headers: h.buildHeaders(), TLS: config, FollowRedirects: !h.expectsRedirect()}
	err = req.Do(ctx, func(resp *http.Response) error {
		status := strings.TrimSpace(strconv.Itoa(resp.StatusCode) + " " + http.StatusText(resp.StatusCode))
		if !h.expectsStatusIn(resp.StatusCode, resp.StatusCode) {
			return fmt.Errorf("status %s, expected %s", status, strings.Join(formatEach(h.expectedStatuses(), StatusRange.String), " or "))
		}
		if err := h.checkHeaders(resp); err != nil {
			return err
		}
		if err := h.checkBody(resp); err != nil {
			return err
		}
		result = evaluateCertificates(collectCertificates(resp), h.CertExpiry, status)
		return nil
	})
	if err != nil {
		result = monitor.Failed(err)
		result.Advisory = errors.Is(err, errBodyTooLarge)
	}
	return result
}

// buildHeaders returns h.Headers with defaults for Accept-Encoding and Content-Type.
func (h HTTP) buildHeaders() map[string]string {
	headers := httpclient.CanonicalizeHeaders(h.Headers)
	// A byte range of a compressed body cannot be decompressed.
	if headers["Accept-Encoding"] == "" && headers["Range"] == "" && !strings.EqualFold(h.Method, http.MethodHead) {
		headers["Accept-Encoding"] = "gzip"
	}
	if headers["Content-Type"] == "" && strings.ContainsAny(h.Body, "{[") && json.Valid([]byte(h.Body)) {
		headers["Content-Type"] = "application/json"
	}
	return headers
}

func (h HTTP) checkHeaders(resp *http.Response) error {
	for _, name := range slices.Sorted(maps.Keys(h.ExpectHeaders)) {
		values := resp.Header.Values(name)
		if strings.EqualFold(name, "Transfer-Encoding") { // net/http removes it from resp.Header.
			values = resp.TransferEncoding
		}
		if values == nil {
			return fmt.Errorf("header %s is missing", name)
		}
		if expected := h.ExpectHeaders[name]; !strings.Contains(strings.Join(values, ", "), expected) {
			return fmt.Errorf("header %s does not contain %q", name, expected)
		}
	}
	return nil
}

// collectCertificates returns the limiting certificate of resp and of each redirect that preceded it.
func collectCertificates(resp *http.Response) (certs []*x509.Certificate) {
	for ; resp != nil; resp = resp.Request.Response {
		if resp.TLS != nil {
			certs = append(certs, findLimitingCertificate(resp.TLS))
		}
	}
	return certs
}

func formatEach[T any](values []T, format func(T) string) (formatted []string) {
	for _, v := range values {
		formatted = append(formatted, format(v))
	}
	return formatted
}
