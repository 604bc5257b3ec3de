package requesthead

import (
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/net/http/httpguts"
)

func parseRequestLine(line string) (*http.Request, *Error) {
	storage := new(struct { // one allocation for both
		req http.Request
		url url.URL
	})
	req := &storage.req
	req.Method, line, _ = strings.Cut(line, " ")
	req.RequestURI, req.Proto, _ = strings.Cut(line, " ")
	var hasVersion bool
	req.ProtoMajor, req.ProtoMinor, hasVersion = http.ParseHTTPVersion(req.Proto)
	if !hasVersion || !httpguts.ValidHeaderFieldName(req.Method) { // a method has the same token syntax
		return nil, newBadRequestError("malformed request line")
	}
	req.URL, req.Body = &storage.url, http.NoBody
	if parseSimpleTarget(req.RequestURI, req.URL) {
		return req, nil
	}
	var err error
	if req.URL, err = parseTarget(req.Method, req.RequestURI); err != nil {
		return nil, newBadRequestError("malformed request target")
	}
	req.Host = req.URL.Host
	return req, nil
}

// isUnescapedInPath contains the bytes that net/url neither escapes nor unescapes in a path.
var isUnescapedInPath = func() (table [256]bool) {
	for _, b := range []byte("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~$&+,/:;=@") {
		table[b] = true
	}
	return table
}()

// parseSimpleTarget sets u and reports true if target is an absolute path that needs no
// escaping, with no query or a non-empty one.
func parseSimpleTarget(target string, u *url.URL) bool {
	path, query, hasQuery := strings.Cut(target, "?")
	if !strings.HasPrefix(path, "/") || hasQuery && query == "" {
		return false
	}
	for _, b := range []byte(path) {
		if !isUnescapedInPath[b] {
			return false
		}
	}
	for _, b := range []byte(query) {
		if b < ' ' || b == 0x7f {
			return false
		}
	}
	u.Path, u.RawQuery = path, query
	return true
}

func parseTarget(method, target string) (*url.URL, error) {
	if method != http.MethodConnect || strings.HasPrefix(target, "/") {
		return url.ParseRequestURI(target)
	}
	u, err := url.ParseRequestURI("http://" + target) // target is an authority
	if err == nil {
		u.Scheme = ""
	}
	return u, err
}
