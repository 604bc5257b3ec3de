package child

import (
	"bytes"
	"flag"
	"io"
	"net/http"
	"strconv"
)

// PagePath is what HTTP clients ask for.
const PagePath = "/menu"

// PageSize is the flag for the size of an HTTP server's page.
var PageSize = flag.Int("page", 64, "size of the page that an HTTP server sends")

// Page returns the body of a response.
func Page(size int) []byte {
	const line = "tea, cider and ginger beer\n"
	return bytes.Repeat([]byte(line), size/len(line)+1)[:size]
}

// Site returns a ServeMux with a few routes, of which PagePath is one.
func Site() http.Handler {
	page := Page(*PageSize)
	length := strconv.Itoa(len(page))
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+PagePath, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		if len(page) > 2048 { // it would be chunked
			w.Header().Set("Content-Length", length)
		}
		w.Write(page)
	})
	mux.HandleFunc("POST "+PagePath, func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.Copy(io.Discard, r.Body); err == nil {
			w.Write(page)
		}
	})
	for _, pattern := range []string{"GET /{$}", "GET /orders/{id}", "POST /orders"} {
		mux.Handle(pattern, http.NotFoundHandler())
	}
	return mux
}
