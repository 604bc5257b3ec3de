package monitor

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestStatusListsWorstFirst(t *testing.T) {
	cfg := Config{Checks: []Check{
		newImmediateCheck("fine", new(fakeProbe)), {Name: "Failing", Probe: newCriticalProbe()}, newImmediateCheck("warns", &fakeProbe{result: Result{Level: Warning}}),
		newImmediateCheck("down", newCriticalProbe()), newImmediateCheck("later", new(fakeProbe)),
	}}
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(3 * time.Second)
		listNames := func(query string) (names []string) {
			var s Status
			require.NoError(t, json.Unmarshal([]byte(f.getPage("/status.json"+query)), &s))
			assert.Equal(t, "1 critical, 1 warning, 1 failing, 1 pending, 1 ok", s.Summary())
			for _, c := range s.Checks {
				names = append(names, c.Name)
			}
			return append(names, fmt.Sprint("+", s.Omitted))
		}
		assert.Equal(t, []string{"down", "warns", "Failing", "later", "fine", "+0"}, listNames(""))
		assert.Equal(t, []string{"down", "warns", "+3"}, listNames("?limit=2"))
		assert.Equal(t, []string{"Failing", "fine", "+0"}, listNames("?match=f"))
		assert.Equal(t, http.StatusBadRequest, f.sendRequest("GET", "/?limit=many").Code)
		assert.Regexp(t, `(?s)it is critical.*00:00:03.*the probe gave no cause.*not yet.*00:00:00.*<path class="ok" d="M118 20v-2"`, f.getPage("/"))
		metrics := f.getPage("/metrics")
		assert.Contains(t, metrics, "\nbarwatch_check_level{check=\"down\"} 2\n")
		assert.NotContains(t, metrics, `barwatch_check_success{check="later"}`)
	})
}

func TestRootCauseIsListedBeforeItsDependents(t *testing.T) {
	var cfg Config
	for i := range 20 {
		cfg.Checks = append(cfg.Checks, newChildCheck(fmt.Sprint("host", i), newCriticalProbe(), "switch"))
	}
	cfg.Checks = append(cfg.Checks, newImmediateCheck("disk", &fakeProbe{result: Warning.Resultf("full")}), newImmediateCheck("apart", newCriticalProbe()),
		newChildCheck("switch", newCriticalProbe(), "router"), newImmediateCheck("router", newCriticalProbe()))
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(2 * time.Minute)
		checks := f.buildStatus(Query{Limit: 4}).Checks
		assert.Equal(t, "router apart disk host0", fmt.Sprint(checks[0].Name, " ", checks[1].Name, " ", checks[2].Name, " ", checks[3].Name))
		assert.Equal(t, []string{"explains 21 other failures"}, checks[0].Remarks())
		assert.Equal(t, []string{"root cause: router", "alarms held: switch is down"}, checks[3].Remarks())
	})
}

func TestSearchIgnoresSpacesCaseAndAccents(t *testing.T) {
	cfg := Config{Checks: []Check{newImmediateCheck("Café Größe", newCriticalProbe()), {Name: "other", Group: "Łódź", Description: "The till", Probe: newCriticalProbe()}}}
	runWithVirtualTime(t, cfg, func(f fixture) {
		for text, expected := range map[string]string{" cafe ": "Café Größe", "GROSSE  cafe\u0301": "Café Größe", "lodz till": "other", "óther\u00a0": "other"} {
			checks := f.buildStatus(Query{Match: text}).Checks
			require.Len(t, checks, 1, text)
			assert.Equal(t, expected, checks[0].Name)
		}
	})
}

func TestSearchFindsCauses(t *testing.T) {
	cause := "status 503 <Überlast>"
	failing := probeFunc(func(context.Context) Result {
		if cause == "" {
			return Result{Cause: "200 OK"}
		}
		return Critical.Resultf("%s", cause)
	})
	cfg := newConfig(new(fakeAction), newImmediateCheck("shop", failing), newImmediateCheck("db", newCriticalProbe()))
	runWithVirtualTime(t, withStateFile(t, cfg), func(f fixture) {
		f.advanceTime(time.Minute)
		assertMatchCounts := func(text string, checkCount, incidentCount int) {
			assert.Len(t, f.buildStatus(Query{Match: text}).Checks, checkCount, text)
			assert.Len(t, f.queryHistory(HistoryQuery{Match: text}).Incidents, incidentCount, text)
		}
		assertMatchCounts("503", 1, 1)
		assertMatchCounts("db 503", 0, 0)
		assert.NotContains(t, f.getPage("/metrics?match=503"), "shop")
		cause = ""
		f.advanceTime(2 * time.Hour)
		assertMatchCounts("SHOP <uberlast>", 0, 1)
		assertMatchCounts("timeline", 0, 0) // a key of the stored record
	})
}

func TestRedirectsStayUnderThePrefix(t *testing.T) {
	m := startMonitor(t, newConfig(new(fakeAction), newImmediateCheck("db", newCriticalProbe())))
	for _, prefix := range []string{"/monitor", "/monitor/"} {
		for target, expected := range map[string]string{
			"/monitor/heartbeat": "401 ", "/monitor/history": "200 ", "/monitor/check?name=typo": "404 ",
			"/monitor/a/../history?limit=1": "307 /monitor/history?limit=1", "/monitor//history": "307 /monitor/history",
		} {
			w := httptest.NewRecorder()
			http.StripPrefix(prefix, m).ServeHTTP(w, httptest.NewRequest("GET", target, nil))
			assert.Equal(t, expected, fmt.Sprint(w.Code, " ", w.Header().Get("Location")), "%s under %s", target, prefix)
		}
	}
}

func TestPassingCheckWithIncidentShowsItsLastFailure(t *testing.T) {
	c := CheckStatus{Cause: "200 OK", Recent: []Sample{{Level: OK}}, Incident: &Incident{Cause: "status 503", Flapping: true}}
	assert.Equal(t, []string{"flapping, and passing now", "last failure: status 503"}, c.Remarks())
}

func TestHeadlineIsOKOnlyWithoutPendingChecksOrFaults(t *testing.T) {
	cfg := Config{Checks: []Check{{Name: "job", Probe: Heartbeat{day, "sesame"}}}}
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Hour)
		assert.Contains(t, f.getPage("/"), `id="headline" class="pending"`)
		f.sendRequest("POST", "/heartbeat/job?token=sesame")
		f.advanceTime(0)
		assert.Contains(t, f.getPage("/"), `id="headline" class="ok"`)
		assert.Error(t, f.Reload(t.Context(), Config{Checks: []Check{{Name: "bad"}}}))
		assert.Regexp(t, `(?s)id="headline" class="critical".*1 fault in the monitor; 1 ok.*the last reload was refused`, f.getPage("/"))
		assert.Equal(t, "ok\n", f.getPage("/healthz"))
		f.reloadConfig(cfg)
		assert.Contains(t, f.getPage("/"), `id="headline" class="ok"`)
	})
}

func TestShortSecretIsReplacedOnlyAsAWord(t *testing.T) {
	p, err := Config{Secrets: []string{"3", "hunter2"}}.compile()
	require.NoError(t, err)
	assert.Equal(t, "status 503 for pin=[secret] -p[secret]", p.sanitize("status 503 for pin=3 -phunter2"))
}

func TestExternalTextIsEscapedAndSanitized(t *testing.T) {
	receiver := new(fakeAction)
	probe := &fakeProbe{result: Result{Level: Critical, Cause: "<script>alert(1)</script>\r\nBcc: x\x1b[2J\xff\u202e" + strings.Repeat("é", 1000)}}
	runWithVirtualTime(t, newConfig(receiver, newImmediateCheck(`a"b\<i>`, probe)), func(f fixture) {
		f.advanceTime(0)
		page := f.getPage("/?match=%22b")
		assert.Contains(t, page, "&lt;script&gt;alert(1)")
		assert.NotRegexp(t, "<i>|<script>alert", page+f.getPage("/history")+f.getPage("/check?name=a%22b%5C%3Ci%3E"))
		assert.Contains(t, f.getPage("/metrics"), `barwatch_check_level{check="a\"b\\<i>"} 2`)
	})
	cause := receiver.notices[0].Cause
	assert.True(t, strings.HasPrefix(cause, "<script>alert(1)</script>  Bcc: x [2J\ufffd é"), cause)
	assert.True(t, utf8.ValidString(cause) && len(cause) <= maxTextBytes)
}

func TestSecretsAreRedactedFromAllOutputs(t *testing.T) {
	const secret = `hunter2 "&/`
	var logOutput bytes.Buffer
	receiver := new(fakeAction)
	secretText := fmt.Sprintf("%s %q %s hunter2-token ", secret, secret, url.QueryEscape(secret))
	probe := &fakeProbe{result: Result{Level: Critical, Cause: strings.Repeat(secretText, 30)}}
	cfg := withStateFile(t, newConfig(receiver, newImmediateCheck("db", probe), Check{Name: "job", Probe: &Heartbeat{time.Hour, "hunter2-token"}}))
	cfg.Notify = append(cfg.Notify, Destination{Action: ActionFunc(func(context.Context, Notice) error { panic(secretText) })})
	cfg.Secrets, cfg.Logger = []string{secret + "\n"}, slog.New(slog.NewTextHandler(&logOutput, nil))
	var pages string
	runWithVirtualTime(t, cfg, func(f fixture) {
		f.advanceTime(time.Minute)
		pages = f.getPage("/") + f.getPage("/status.json") + f.getPage("/metrics") + f.getPage("/history.json")
	})
	state, _ := os.ReadFile(cfg.State)
	for _, text := range []string{logOutput.String(), pages, string(state), receiver.notices[0].Cause} {
		assert.Contains(t, text, "[secret]")
		assert.NotContains(t, text, "hunt")
	}
}

func TestPartsOfASecretURLAreSecrets(t *testing.T) {
	p, err := Config{Secrets: []string{"postgres://app:p%40ss@db/shop", "https://chat.test/hooks/T0/B0?v=2&key=0123456789"}}.compile()
	require.NoError(t, err)
	assert.Equal(t, "app/[secret] refused by db; no [secret]; bad key [secret]; 2 tries",
		p.sanitize("app/p@ss refused by db; no /hooks/T0/B0; bad key 0123456789; 2 tries"))
}
