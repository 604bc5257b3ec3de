package web

import (
	"net/http"
	"net/url"
	"path"
	"strings"
)

// prefixRedirects keeps the redirects of a ServeMux, which are to absolute paths, under the
// prefix that http.StripPrefix has removed from r.
func prefixRedirects(w http.ResponseWriter, r *http.Request) (http.ResponseWriter, *http.Request) {
	original, err := url.ParseRequestURI(r.RequestURI)
	if err != nil {
		return w, r
	}
	prefix, wasStripped := strings.CutSuffix(original.EscapedPath(), r.URL.EscapedPath())
	if !wasStripped || prefix == "" {
		return w, r
	}
	if strings.HasSuffix(prefix, "/") { // Restore the slash, or the redirect would be to the same URL.
		r = r.Clone(r.Context())
		r.URL.Path, r.URL.RawPath = "/"+r.URL.Path, "/"+r.URL.EscapedPath()
	}
	return prefixedWriter{w, strings.TrimSuffix(path.Clean(prefix), "/")}, r
}

type prefixedWriter struct {
	http.ResponseWriter
	prefix string
}

func (w prefixedWriter) WriteHeader(status int) {
	if location := w.Header().Get("Location"); location != "" {
		w.Header().Set("Location", w.prefix+location)
	}
	w.ResponseWriter.WriteHeader(status)
}
