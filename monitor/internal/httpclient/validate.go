package httpclient

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"

	"golang.org/x/net/http/httpguts"
)

// ValidateURL returns an error unless raw is an http or https URL. The error never quotes raw,
// which may contain a secret.
func ValidateURL(raw string) error {
	u, err := url.Parse(encodeURL(raw))
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return errors.New("url must be a valid URL that begins with http:// or https://")
	}
	_, err = strconv.ParseUint(u.Port(), 10, 16)
	if errors.Is(err, strconv.ErrRange) {
		return errors.New("url has a port above 65535")
	}
	return nil
}

// ValidateMethod returns an error if net/http would reject method.
func ValidateMethod(method string) error {
	_, err := http.NewRequest(method, "", nil)
	return err
}

// CanonicalizeHeaders returns a copy of headers with http.CanonicalHeaderKey applied to each name.
func CanonicalizeHeaders(headers map[string]string) map[string]string {
	canonical := make(map[string]string, len(headers))
	for name, value := range headers {
		canonical[http.CanonicalHeaderKey(name)] = value
	}
	return canonical
}

// ValidateHeaders returns an error if net/http would reject a name or a value in headers.
func ValidateHeaders(headers map[string]string) error {
	for name, value := range headers {
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return fmt.Errorf("header %q has a character that is not allowed", name)
		}
	}
	return nil
}
