package interop_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/notify"
)

const specialCharsName = `größe "a\b" {c}`

// startMonitor starts a Monitor, and returns it with a function that sets the result of its probe and rechecks it.
func startMonitor(t *testing.T, action monitor.Action) (*monitor.Monitor, func(error)) {
	var result atomic.Pointer[error]
	result.Store(new(error))
	m, err := monitor.Start(monitor.Config{
		Instance: "web1", Logger: slog.New(slog.DiscardHandler), Notify: []monitor.Destination{{Action: action}},
		Checks: []monitor.Check{
			{Name: specialCharsName, Probe: monitor.Func(func(context.Context) error { return *result.Load() }), Every: time.Hour, RaiseAfter: 1, ClearAfter: 1},
			{Name: "not run yet", Probe: monitor.Exceptions{}},
		},
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m, func(probeErr error) {
		result.Store(&probeErr)
		_, err := m.Recheck(t.Context(), specialCharsName)
		require.NoError(t, err)
	}
}

func TestPromtoolAcceptsTheMetrics(t *testing.T) {
	promtool := requireCommand(t, "promtool", "check", "metrics")
	m, setResult := startMonitor(t, notify.Log{Logger: slog.New(slog.DiscardHandler)})
	setResult(errors.New("down\n# TYPE x\""))
	page := httptest.NewRecorder()
	m.ServeHTTP(page, httptest.NewRequest("GET", "/metrics", nil))
	require.Contains(t, page.Body.String(), `barwatch_check_level{check="größe \"a\\b\" {c}"} 2`)
	promtool.Stdin = page.Body
	lintOutput, err := promtool.CombinedOutput()
	assert.NoError(t, err)
	assert.Empty(t, string(lintOutput))
}

// startAlertmanager runs Alertmanager on loopback, with clustering off, and returns its URL.
func startAlertmanager(t *testing.T) string {
	dir := t.TempDir()
	config := filepath.Join(dir, "alertmanager.yml")
	require.NoError(t, os.WriteFile(config, []byte("route: {receiver: nobody}\nreceivers: [{name: nobody}]\n"), 0o600))
	cmd := requireCommand(t, "prometheus-alertmanager", "--config.file="+config, "--storage.path="+dir,
		"--web.listen-address=127.0.0.1:0", "--web.external-url=http://127.0.0.1/", "--cluster.listen-address=")
	log, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { cmd.Wait() })
	var output string
	for lines := bufio.NewScanner(log); lines.Scan(); output += lines.Text() + "\n" {
		if m := regexp.MustCompile(`Listening on.* address=(\S+)`).FindStringSubmatch(lines.Text()); m != nil {
			return "http://" + m[1]
		}
	}
	require.FailNow(t, "Alertmanager did not start", output)
	return ""
}

func TestAlertmanagerTracksIncidentSeverityAndResolution(t *testing.T) {
	url := startAlertmanager(t)
	m, setResult := startMonitor(t, notify.Alertmanager{URL: url, Labels: map[string]string{"team": "ops"}})
	type alert struct{ Labels, Annotations map[string]string }
	waitForFiringAlerts := func(delivered uint64) (alerts []alert) {
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			s, err := m.Status(context.Background(), monitor.Query{})
			require.NoError(t, err)
			assert.Equal(t, monitor.DestinationStatus{Name: "alertmanager", Delivered: delivered}, s.Destinations[0])
		}, 20*time.Second, 5*time.Millisecond)
		resp, err := http.Get(url + "/api/v2/alerts")
		require.NoError(t, err)
		defer resp.Body.Close()
		require.NoError(t, json.NewDecoder(resp.Body).Decode(&alerts))
		return alerts
	}

	setResult(monitor.Warn(errors.New("slow")))
	alerts := waitForFiringAlerts(1)
	require.Len(t, alerts, 1)
	labels := map[string]string{"alertname": specialCharsName, "instance": "web1", "severity": "warning", "team": "ops", "incident": alerts[0].Labels["incident"]}
	assert.Equal(t, alert{labels, map[string]string{"summary": "WARNING: " + specialCharsName + " on web1", "description": "slow"}}, alerts[0])

	for i, step := range []struct {
		severity string
		probeErr error
	}{{"critical", errors.New("down")}, {"warning", monitor.Warn(errors.New("slow again"))}} {
		setResult(step.probeErr)
		alerts, labels["severity"] = waitForFiringAlerts(uint64(2+i)), step.severity
		require.Len(t, alerts, 1)
		assert.Equal(t, labels, alerts[0].Labels)
		assert.Equal(t, step.probeErr.Error(), alerts[0].Annotations["description"])
	}

	setResult(nil)
	assert.Empty(t, waitForFiringAlerts(4))
}
