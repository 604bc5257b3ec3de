package web

import (
	"cmp"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor/internal/timefmt"
)

var (
	//go:embed assets/*.html
	templateFiles embed.FS
	//go:embed assets/style.css
	stylesheetFile string
	//go:embed assets/refresh.js
	refreshScriptFile string

	// A browser normalizes line endings before it computes a hash, and a checkout may have CRLF.
	stylesheet, refreshScript = strings.ReplaceAll(stylesheetFile, "\r", ""), strings.ReplaceAll(refreshScriptFile, "\r", "")
)

var pageTemplates = template.Must(template.New("").Funcs(template.FuncMap{
	"formatAge":      timefmt.FormatAge,
	"formatTime":     timefmt.FormatTime,
	"buildSparkline": buildSparkline,
	"stylesheet":     func() template.CSS { return template.CSS(stylesheet) },
	"refreshScript":  func() template.JS { return template.JS(refreshScript) },
}).ParseFS(templateFiles, "assets/*.html"))

// pageData is the input of the page templates. Every page uses Status for its header.
type pageData struct {
	Status
	History    History
	Form       url.Values
	FormError  string
	StatusCode int    // 0 means 200
	Page       string // the template's name, without ".html"
}

// Headline returns p.Summary, preceded by the number of faults if there are any.
func (p pageData) Headline() string {
	switch len(p.Faults) {
	case 0:
		return p.Summary
	case 1:
		return "1 fault in the monitor; " + p.Summary
	}
	return fmt.Sprint(len(p.Faults), " faults in the monitor; ", p.Summary)
}

// HeadlineClass returns the CSS class of the headline.
func (p pageData) HeadlineClass() string {
	if len(p.Faults) > 0 {
		return "critical"
	}
	return p.WorstState
}

// QueryWith returns the request's query string with key set to value, or without key if value is empty.
func (p pageData) QueryWith(key, value string) template.URL {
	form := url.Values{}
	maps.Copy(form, p.Form)
	form.Set(key, value)
	if value == "" {
		form.Del(key)
	}
	return template.URL("?" + form.Encode())
}

// NextPageQuery returns the query string for the incidents that began before the listed ones.
func (p pageData) NextPageQuery() template.URL {
	incidents := p.History.Incidents
	oldest := incidents[len(incidents)-1].Began
	if incidents[0].Began.Unix() == oldest.Unix() { // until has a resolution of 1 s, so it would return the same page.
		return p.QueryWith("limit", strconv.Itoa(10*len(incidents)))
	}
	return p.QueryWith("until", oldest.Format(time.RFC3339))
}

// SortedDeadLetters returns p.DeadLetters, the latest first.
func (p pageData) SortedDeadLetters() []DeadLetter {
	return slices.SortedStableFunc(slices.Values(p.DeadLetters), func(a, b DeadLetter) int { return b.Time.Compare(a.Time) })
}

// historyRow is an incident or, if Incident is nil, an interval in which the monitor did not run.
type historyRow struct {
	Incident *Incident
	Period
}

// HistoryRows merges the incidents and gaps of p.History, the latest first.
func (p pageData) HistoryRows() (rows []historyRow) {
	h := p.History
	for i := range h.Incidents {
		rows = append(rows, historyRow{&h.Incidents[i], Period{h.Incidents[i].Began, cmp.Or(h.Incidents[i].Ended, h.Time)}})
	}
	for _, gap := range h.Gaps {
		if h.OmittedIncidentCount == 0 || gap.To.After(h.Incidents[len(h.Incidents)-1].Began) {
			rows = append(rows, historyRow{Period: gap})
		}
	}
	slices.SortStableFunc(rows, func(a, b historyRow) int { return b.From.Compare(a.From) })
	return rows
}

// contentSecurityPolicy uses hashes, not nonces, because the refresh script parses later responses
// under the policy of the first.
var contentSecurityPolicy = fmt.Sprintf("default-src 'none'; style-src %s; script-src %s; connect-src 'self'; img-src data:; form-action 'self'",
	formatHashSource(stylesheet), formatHashSource(refreshScript))

func formatHashSource(content string) string {
	hash := sha256.Sum256([]byte(content))
	return "'sha256-" + base64.StdEncoding.EncodeToString(hash[:]) + "'"
}

func renderPage(w http.ResponseWriter, r *http.Request, data pageData) {
	data.Form = r.URL.Query()
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", contentSecurityPolicy)
	w.WriteHeader(cmp.Or(data.StatusCode, http.StatusOK))
	pageTemplates.ExecuteTemplate(w, data.Page+".html", data) // It fails only if the client has disconnected.
}
