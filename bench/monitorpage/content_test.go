package monitorpage_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const mainTextExpression = `document.querySelector("main").innerText`

func TestNewFaultsAndIncidentsAppearWhileTheUserIsActive(t *testing.T) {
	f := newFixture(t)
	f.runActions(chromedp.Navigate(f.url + "check?name=web3"))
	f.evaluateExpression(`addEventListener("securitypolicyviolation", () => window.violated = true)`)
	f.evaluateExpression(rowExpression("web3") + `.querySelector("a").focus()`)
	f.evaluateExpression(`getSelection().selectAllChildren(` + rowExpression("web3") + `)`)
	f.failCheck("web3", "status 503")
	f.RefuseReload(errors.New("a tab"))
	f.refreshNow()
	text := f.evaluateExpression(mainTextExpression)
	assert.Regexp(t, `(?s)a tab.*Incidents.*status 503.*still open`, text)
	assert.NotContains(t, text, "No incidents")
	assert.Regexp(t, `(?s)^critical.*status 503`, f.evaluateExpression(rowExpression("web3")+".innerText"))
	assert.Equal(t, "web3", f.evaluateExpression("document.activeElement.textContent"))
	assert.Equal(t, "undefined", f.evaluateExpression("window.violated"))
}

func TestSearchAndGroupCombine(t *testing.T) {
	f := newFixture(t)
	f.failCheck("web3", "status 503")
	f.failCheck("web30", "status 503")
	const rowIDs = `[...document.querySelectorAll(".checks tbody tr")].map(row => row.id)`
	f.runActions(chromedp.Navigate(f.url))
	f.runAndWaitForNavigation(chromedp.SendKeys(chromedp.CSS("input[type=search]"), "503\r"))
	assert.Equal(t, "check web3,check web30", f.evaluateExpression(rowIDs))
	f.runAndWaitForNavigation(chromedp.Click(chromedp.CSS("#groups a")))
	assert.Equal(t, "check web3", f.evaluateExpression(rowIDs))
	f.runAndWaitForNavigation(chromedp.SendKeys(chromedp.CSS("input[type=search]"), "\r"))
	assert.Equal(t, "check web3", f.evaluateExpression(rowIDs))
	f.runAndWaitForNavigation(chromedp.Click(chromedp.CSS("#groups a")))
	assert.Equal(t, "check web3,check web30", f.evaluateExpression(rowIDs))
}

func TestPageOfRenamedCheckSaysSoAndLinksBack(t *testing.T) {
	f := newFixture(t)
	f.runActions(chromedp.Navigate(f.url + "check?name=web3"))
	f.config.Checks = slices.Clone(f.config.Checks)
	f.config.Checks[3].Name = "shop"
	require.NoError(t, f.Reload(t.Context(), f.config))
	f.refreshNow()
	assert.Equal(t, "true", f.evaluateExpression(staleBannerExpression+".hidden"))
	assert.Contains(t, f.evaluateExpression(mainTextExpression), "No check has this name")
	f.runAndWaitForNavigation(chromedp.Click(chromedp.CSS("#removed a")))
	assert.Equal(t, "61", f.evaluateExpression(`document.querySelectorAll("tbody tr").length`))
}

// minContrastExpression computes the lowest WCAG contrast ratio of a badge, over all states and both color schemes.
const minContrastExpression = `(() => {
	const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
	const computeLuminance = (...layers) => {
		layers.forEach(color => { canvas.fillStyle = color; canvas.fillRect(0, 0, 1, 1); });
		const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(v => v / 255).map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
		return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
	};
	const badge = document.querySelector("tr .state");
	return Math.min(...["light", "dark"].flatMap(scheme => ["ok", "pending", "warning", "critical", "critical explained"].map(state => {
		document.documentElement.style.colorScheme = scheme;
		badge.closest("tr").className = state;
		const style = getComputedStyle(badge), page = getComputedStyle(document.getElementById("top"));
		const ratio = computeLuminance(style.color) / computeLuminance(page.backgroundColor, style.backgroundColor);
		return Math.max(ratio, 1 / ratio);
	})));
})()`

func TestPagesAreReadableOnAPhone(t *testing.T) {
	f := newFixture(t)
	f.failCheck("web3", "status 503")
	f.runActions(chromedp.EmulateViewport(390, 720))
	for _, page := range []string{"check?name=web3", "history", ""} {
		f.runActions(chromedp.Navigate(f.url + page))
		assert.Equal(t, "true", f.evaluateExpression(`document.documentElement.scrollWidth <= 390`), page)
		assert.Equal(t, "true", f.evaluateExpression(`[...document.querySelectorAll("header *")].every(e => e.scrollWidth <= e.clientWidth)`), page)
		assert.Equal(t, "true", f.evaluateExpression(`[...document.querySelectorAll(".uptime .name")].every(e => e.clientWidth > 300)`), page)
	}
	f.proxyStatus.Store(502)
	f.refreshNow()
	assert.Equal(t, "true", f.evaluateExpression(staleBannerExpression+`.getBoundingClientRect().bottom <= document.querySelector("input").getBoundingClientRect().top`))
	assert.Equal(t, "true", f.evaluateExpression(minContrastExpression+" >= 4.5"))
}
