package monitorpage_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

// fixture is a Monitor behind a proxy that can fail, and a browser tab.
type fixture struct {
	*monitor.Monitor
	t           *testing.T
	url         string
	causes      sync.Map     // check name to failure cause; a check without an entry passes
	proxyStatus atomic.Int32 // if not zero, the proxy serves its own page with this status
	tab         context.Context
	config      monitor.Config
}

const longGroupName = "storefront_production_europe_west_customer_facing_services_and_more"

// newFixture starts a Monitor with the checks web0 to web59 and a router check, on which the last 20 depend.
func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, tab: openBrowser(t)}
	cfg := monitor.Config{Instance: "web1", Logger: slog.New(slog.DiscardHandler)}
	for i := range 61 {
		c := monitor.Check{Name: fmt.Sprint("web", i), Every: time.Hour, RaiseAfter: 1, ClearAfter: 1}
		if i < 10 {
			c.Group = longGroupName
		}
		if i == 60 {
			c.Name = "Routér"
		} else if i >= 40 {
			c.DependsOn = []string{"Routér"}
		}
		c.Probe = monitor.Func(func(context.Context) error {
			if cause, failing := f.causes.Load(c.Name); failing {
				return errors.New(cause.(string))
			}
			return nil
		})
		cfg.Checks = append(cfg.Checks, c)
	}
	f.config = cfg
	var err error
	f.Monitor, err = monitor.Start(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { f.Close() })
	for _, c := range cfg.Checks {
		f.runCheck(c.Name)
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if status := int(f.proxyStatus.Load()); status != 0 {
			w.WriteHeader(status)
			io.WriteString(w, "<!doctype html><title>Proxy</title><main>Bad gateway</main>")
			return
		}
		http.StripPrefix("/monitor", f.Monitor).ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	f.url = server.URL + "/monitor/"
	return f
}

func openBrowser(t *testing.T) context.Context {
	path, err := exec.LookPath("chromium")
	if err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	require.NoError(t, err)
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.WindowSize(1200, 700),
		chromedp.DisableGPU, chromedp.WSURLReadTimeout(2*time.Minute), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("disable-quic", true), chromedp.Flag("no-sandbox", os.Geteuid() == 0))
	ctx, cancelTimeout := context.WithTimeout(context.Background(), 5*time.Minute)
	browser, stop := chromedp.NewExecAllocator(ctx, options...)
	tab, _ := chromedp.NewContext(browser)
	t.Cleanup(func() {
		chromedp.Cancel(tab)
		stop()
		cancelTimeout()
	})
	return tab
}

func (f *fixture) runCheck(name string) {
	_, err := f.Recheck(f.t.Context(), name)
	require.NoError(f.t, err)
}

func (f *fixture) failCheck(name, cause string) {
	f.causes.Store(name, cause)
	f.runCheck(name)
}

func (f *fixture) runActions(actions ...chromedp.Action[chromedp.Void]) {
	f.t.Helper()
	require.NoError(f.t, chromedp.Do(f.tab, actions...))
}

// runAndWaitForNavigation runs action, and waits for the page load that it triggers.
func (f *fixture) runAndWaitForNavigation(action chromedp.Action[chromedp.Void]) {
	f.t.Helper()
	_, err := chromedp.RunResponse(f.tab, action)
	require.NoError(f.t, err)
}

// evaluateExpression returns the value of a JavaScript expression as a string.
func (f *fixture) evaluateExpression(expression string) string {
	f.t.Helper()
	text, err := chromedp.Run(f.tab, chromedp.Evaluate[string]("String("+expression+")"))
	require.NoError(f.t, err)
	return text
}

// waitUntilTrue polls a JavaScript expression until the page's automatic refresh makes it true.
func (f *fixture) waitUntilTrue(expression string) {
	f.t.Helper()
	for f.evaluateExpression(expression) != "true" {
		time.Sleep(50 * time.Millisecond)
	}
}

const (
	headlineExpression    = `document.querySelector("h1").textContent`
	firstRowIDExpression  = `document.querySelector("tbody tr").id`
	staleBannerExpression = `document.getElementById("lost")`
)

func rowExpression(name string) string {
	return fmt.Sprintf(`document.getElementById("check %s")`, name)
}

// refreshNow runs one refresh without waiting for its timer.
func (f *fixture) refreshNow() {
	f.t.Helper()
	f.evaluateExpression(`(window.refreshed = false, refreshPage().then(() => refreshed = true), "")`)
	f.waitUntilTrue("refreshed")
}

func TestRefreshPreservesSelectionFocusAndScrollPosition(t *testing.T) {
	f := newFixture(t)
	f.failCheck("web30", "the disk is full")
	f.runActions(chromedp.Navigate(f.url))
	f.evaluateExpression(rowExpression("web20") + `.querySelector("a").focus()`)
	f.evaluateExpression(`getSelection().selectAllChildren(` + rowExpression("web21") + `.querySelector(".name"))`)
	viewStateExpression := `[getSelection().toString(), document.activeElement.textContent, Math.round(` + rowExpression("web21") + `.getBoundingClientRect().top)]`
	before := f.evaluateExpression(viewStateExpression)
	require.Regexp(t, `(?s)^web21.*,web20,\d+$`, before)

	f.failCheck("web35", "down")
	f.failCheck("web0", "a cause so long that its row grows, <b>above</b> the one that is being read, and "+fmt.Sprint(make([]int, 100)))
	f.waitUntilTrue(headlineExpression + `.startsWith("3 critical")`)
	assert.Equal(t, before, f.evaluateExpression(viewStateExpression))
	assert.Equal(t, "check web30", f.evaluateExpression(firstRowIDExpression), "the rows keep their order")
	assert.Equal(t, "critical", f.evaluateExpression(rowExpression("web35")+".className"), "the row shows the current state")
	assert.Contains(t, f.evaluateExpression(rowExpression("web0")+".textContent"), "<b>above</b>")

	f.runActions(chromedp.Click(chromedp.CSS("#changed")))
	assert.Equal(t, "check web0", f.evaluateExpression(firstRowIDExpression))
	assert.Equal(t, "MAIN", f.evaluateExpression("document.activeElement.tagName"), "the hidden button passes the focus on")
}

func TestIdlePageRefreshesAndReordersRows(t *testing.T) {
	f := newFixture(t)
	f.runActions(chromedp.Navigate(f.url))
	f.failCheck("Routér", "no route")
	for i := 40; i < 60; i++ {
		f.failCheck(fmt.Sprint("web", i), "unreachable")
	}
	f.waitUntilTrue(headlineExpression + `.startsWith("21 critical")`)
	assert.Equal(t, "check Routér", f.evaluateExpression(firstRowIDExpression))
	assert.Regexp(t, `(?s)since [\d -]*\d\d:\d\d:\d\d.*explains 20 other failures`, f.evaluateExpression(rowExpression("Routér")+".textContent"))

	f.runAndWaitForNavigation(chromedp.SendKeys(chromedp.CSS("input"), " router \r"))
	assert.Equal(t, "1", f.evaluateExpression(`document.querySelectorAll("tbody tr").length`))
	f.runAndWaitForNavigation(chromedp.Click(chromedp.CSS(".name a")))
	assert.Regexp(t, `(?s)Uptime.*unknown.*critical no route.*still open`, f.evaluateExpression(`document.querySelector("main").textContent`))
	f.runAndWaitForNavigation(chromedp.Click(chromedp.CSS("nav a[href=history]")))
	assert.Equal(t, "21", f.evaluateExpression(`document.querySelectorAll(".incidents tbody tr").length`))
}

func TestProxyErrorPageDoesNotReplaceStatusPage(t *testing.T) {
	f := newFixture(t)
	f.runActions(chromedp.Navigate(f.url))
	f.evaluateExpression(`scrollTo(0, 2000)`)
	for _, status := range []int32{http.StatusBadGateway, http.StatusOK} {
		f.proxyStatus.Store(status)
		f.waitUntilTrue("!" + staleBannerExpression + ".hidden")
		assert.Equal(t, "true", f.evaluateExpression(`scrollY > 1000 && document.elementFromPoint(300, `+staleBannerExpression+`.getBoundingClientRect().top + 5) === `+staleBannerExpression), "the banner is visible")
		assert.Equal(t, "check web0", f.evaluateExpression(firstRowIDExpression))
		f.evaluateExpression(staleBannerExpression + ".hidden = true")
	}
	f.waitUntilTrue("!" + staleBannerExpression + ".hidden")

	f.RefuseReload(errors.New("a tab"))
	f.proxyStatus.Store(0)
	f.waitUntilTrue(staleBannerExpression + ".hidden")
	assert.Equal(t, "1 fault in the monitor; 61 ok", f.evaluateExpression(headlineExpression))
	assert.Equal(t, "critical", f.evaluateExpression(`document.getElementById("headline").className`))
}
