// Package web serves the monitor's HTML pages, JSON, metrics and heartbeat
// endpoint. It reaches the monitor only through a [Backend].
package web

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor/internal/timefmt"
)

const (
	defaultRowLimit       = 200             // checks or incidents on a page without a limit parameter
	defaultUptimeRowLimit = 50              // likewise, for the uptime table of the history page
	healthTimeout         = 5 * time.Second // for the loop to answer /healthz
)

// Backend supplies the data of the pages. Its methods are called concurrently,
// and an error from one gives status 503.
type Backend interface {
	Now() time.Time
	Ping(ctx context.Context) error

	Status(ctx context.Context, q StatusQuery) (Status, error)
	CheckStatus(ctx context.Context, name string) (Status, error) // Checks has only that check, or is empty
	History(ctx context.Context, q HistoryQuery) (History, error)
	Metrics(ctx context.Context, q StatusQuery) (Metrics, error)

	// These two write nothing if they return an error.
	WriteStatusJSON(ctx context.Context, w io.Writer, q StatusQuery) error
	WriteHistoryJSON(ctx context.Context, w io.Writer, q HistoryQuery) error

	HeartbeatToken(name string) (token string, ok bool)
	RecordHeartbeat(name string) error
}

// StatusQuery is convertible to monitor.Query, which documents it.
type StatusQuery struct {
	Match, Group string
	Limit        int
}

// HistoryQuery is convertible to monitor.HistoryQuery, which documents it.
type HistoryQuery struct {
	Match, Check string
	Since, Until time.Time
	Limit        int
}

var errBadQuery = errors.New("bad query") // status 400

type handler struct {
	backend Backend
	mux     *http.ServeMux
}

// NewHandler returns the handler for the paths that monitor.Monitor.ServeHTTP documents.
func NewHandler(backend Backend) http.Handler {
	h := &handler{backend, http.NewServeMux()}
	h.addRoute("GET /{$}", h.serveStatusPage)
	h.addRoute("GET /check", h.serveCheckPage)
	h.addRoute("GET /history", h.serveHistoryPage)
	h.addRoute("GET /status.json", h.serveStatusJSON)
	h.addRoute("GET /history.json", h.serveHistoryJSON)
	h.addRoute("GET /metrics", h.serveMetrics)
	h.addRoute("GET /healthz", h.serveHealth)
	h.addRoute("GET /heartbeat/{name...}", h.serveHeartbeat)
	h.addRoute("POST /heartbeat/{name...}", h.serveHeartbeat)
	h.addRoute("/heartbeat", h.serveHeartbeat) // Otherwise the mux redirects it.
	return h
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	h.mux.ServeHTTP(prefixRedirects(w, r))
}

// addRoute registers serve for pattern, and maps its error to an HTTP status.
func (h *handler) addRoute(pattern string, serve func(http.ResponseWriter, *http.Request) error) {
	h.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		switch err := serve(w, r); {
		case errors.Is(err, errBadQuery):
			http.Error(w, err.Error(), http.StatusBadRequest)
		case err != nil:
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
}

func parseLimit(r *http.Request, defaultLimit int) (int, error) {
	text := cmp.Or(r.FormValue("limit"), strconv.Itoa(defaultLimit))
	limit, err := strconv.Atoi(text)
	if err != nil || limit < 0 {
		return 0, fmt.Errorf("%w: limit must be a positive integer, or 0 for all rows, not %q", errBadQuery, text)
	}
	return limit, nil
}

func parseStatusQuery(r *http.Request, defaultLimit int) (StatusQuery, error) {
	limit, err := parseLimit(r, defaultLimit)
	return StatusQuery{Match: r.FormValue("match"), Group: r.FormValue("group"), Limit: limit}, err
}

func parseHistoryQuery(r *http.Request, now time.Time) (HistoryQuery, error) {
	limit, err := parseLimit(r, defaultRowLimit)
	if err != nil {
		return HistoryQuery{}, err
	}
	q := HistoryQuery{Match: r.FormValue("match"), Check: r.FormValue("name"), Limit: limit}
	for key, bound := range map[string]*time.Time{"since": &q.Since, "until": &q.Until} {
		if text := r.FormValue(key); text != "" {
			*bound, err = timefmt.ParsePastTime(text, now)
			if err != nil {
				return HistoryQuery{}, fmt.Errorf("%w: %s: %w", errBadQuery, key, err)
			}
		}
	}
	return q, nil
}

func (h *handler) loadHistory(r *http.Request) (History, error) {
	q, err := parseHistoryQuery(r, h.backend.Now())
	if err != nil {
		return History{}, err
	}
	return h.backend.History(r.Context(), q)
}

func (h *handler) serveStatusPage(w http.ResponseWriter, r *http.Request) error {
	q, err := parseStatusQuery(r, defaultRowLimit)
	if err != nil {
		return err
	}
	status, err := h.backend.Status(r.Context(), q)
	if err == nil {
		renderPage(w, r, pageData{Page: "status", Status: status})
	}
	return err
}

func (h *handler) serveHistoryPage(w http.ResponseWriter, r *http.Request) error {
	status, err := h.backend.Status(r.Context(), StatusQuery{Limit: 1})
	if err != nil {
		return err
	}
	data := pageData{Page: "history", Status: status}
	data.History, err = h.loadHistory(r)
	if errors.Is(err, errBadQuery) { // Render the form anyway, so that the user can correct it.
		data.FormError, data.StatusCode = err.Error(), http.StatusBadRequest
	} else if err != nil {
		return err
	}
	if history := &data.History; len(history.Checks) > defaultUptimeRowLimit && r.FormValue("limit") == "" {
		history.OmittedCheckCount += len(history.Checks) - defaultUptimeRowLimit
		history.Checks = history.Checks[:defaultUptimeRowLimit]
	}
	renderPage(w, r, data)
	return nil
}

func (h *handler) serveCheckPage(w http.ResponseWriter, r *http.Request) error {
	name := r.FormValue("name")
	status, err := h.backend.CheckStatus(r.Context(), name)
	if err != nil {
		return err
	}
	history, err := h.loadHistory(r)
	if err != nil {
		return err
	}
	data := pageData{Page: "check", Status: status, History: history}
	if name == "" || len(status.Checks)+len(history.Incidents) == 0 {
		data.History, data.StatusCode = History{}, http.StatusNotFound
	}
	renderPage(w, r, data)
	return nil
}

func (h *handler) serveStatusJSON(w http.ResponseWriter, r *http.Request) error {
	q, err := parseStatusQuery(r, 0)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	return h.backend.WriteStatusJSON(r.Context(), w, q)
}

func (h *handler) serveHistoryJSON(w http.ResponseWriter, r *http.Request) error {
	q, err := parseHistoryQuery(r, h.backend.Now())
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	return h.backend.WriteHistoryJSON(r.Context(), w, q)
}

func (h *handler) serveMetrics(w http.ResponseWriter, r *http.Request) error {
	q, err := parseStatusQuery(r, 0)
	if err != nil {
		return err
	}
	metrics, err := h.backend.Metrics(r.Context(), q)
	if err == nil {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		writeMetrics(w, metrics)
	}
	return err
}

// serveHealth reports only that the loop responds. It ignores checks and faults,
// because the endpoint is unauthenticated, and a restart would not fix them.
func (h *handler) serveHealth(w http.ResponseWriter, r *http.Request) error {
	ctx, cancel := context.WithTimeout(r.Context(), healthTimeout)
	defer cancel()
	err := h.backend.Ping(ctx)
	if err == nil {
		fmt.Fprintln(w, "ok")
	}
	return err
}

func (h *handler) serveHeartbeat(w http.ResponseWriter, r *http.Request) error {
	name := r.PathValue("name")
	expectedToken, exists := h.backend.HeartbeatToken(name)
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		token = r.URL.Query().Get("token")
	}
	if !exists || subtle.ConstantTimeCompare([]byte(token), []byte(expectedToken)) != 1 {
		w.Header().Set("WWW-Authenticate", "Bearer")
		http.Error(w, "no heartbeat has that name and token", http.StatusUnauthorized)
		return nil
	}
	err := h.backend.RecordHeartbeat(name)
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}
