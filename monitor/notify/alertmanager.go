package notify

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"time"

	"github.com/bartender/bartender/monitor"
)

// Alertmanager sends incidents to a Prometheus Alertmanager as alerts. The labels are alertname
// (the check's name), instance, severity and incident. The annotations are summary, description
// (the cause) and, if the check has them, group and about (the check's description).
type Alertmanager struct {
	URL     string            // the base URL, such as http://127.0.0.1:9093
	Labels  map[string]string // added to every alert
	Headers map[string]string
	CA      string // a PEM file to trust instead of the system's roots
}

// alertTTL is how long an alert keeps firing if the monitor does not renew it.
const alertTTL = 15 * time.Minute

type alert struct {
	Labels      map[string]string `json:"labels"`
	Annotations map[string]string `json:"annotations"`
	StartsAt    time.Time         `json:"startsAt"`
	EndsAt      time.Time         `json:"endsAt"`
}

func (a Alertmanager) buildEndpoint(target string) endpoint {
	return endpoint{url: target, headers: a.Headers, ca: a.CA}
}

// Validate checks the URL, the labels, the headers and the CA file.
func (a Alertmanager) Validate() error {
	for name := range a.Labels {
		if !labelNamePattern.MatchString(name) {
			return fmt.Errorf("label %q must contain only letters, digits and _, and must not begin with a digit", name)
		}
		if _, reserved := (Alertmanager{}).buildAlert(monitor.Notice{}, 0, time.Time{}).Labels[name]; reserved {
			return fmt.Errorf("label %q is set by the monitor", name)
		}
	}
	return a.buildEndpoint(a.URL).validate()
}

var labelNamePattern = regexp.MustCompile(`^[a-zA-Z_][a-zA-Z0-9_]*$`)

// Do fires, renews or resolves n's alert.
func (a Alertmanager) Do(ctx context.Context, n monitor.Notice) error {
	return a.Refresh(ctx, []monitor.Notice{n})
}

// Refresh renews the alerts of open incidents, which Alertmanager would
// otherwise expire, or lose when it restarts.
func (a Alertmanager) Refresh(ctx context.Context, open []monitor.Notice) error {
	var alerts []alert
	for _, n := range open {
		// Labels identify an alert, so a change of severity fires a new alert and must resolve the old one.
		if n.Previous != n.Level && n.Previous != monitor.OK {
			alerts = append(alerts, a.buildAlert(n, n.Previous, time.Now()))
		}
		if n.Level != monitor.OK && n.Kind != monitor.Remedied {
			alerts = append(alerts, a.buildAlert(n, n.Level, time.Now().Add(alertTTL)))
		}
	}
	target, err := url.JoinPath(a.URL, "api/v2/alerts")
	if err != nil {
		return errors.New("url is not valid")
	}
	for batch := range slices.Chunk(alerts, 1000) {
		if err := postJSON(ctx, a.buildEndpoint(target), batch, request{}); err != nil {
			return err
		}
	}
	return nil
}

func (a Alertmanager) buildAlert(n monitor.Notice, level monitor.Level, endsAt time.Time) alert {
	labels := map[string]string{"alertname": n.Check, "instance": n.Instance, "severity": level.String(), "incident": n.Incident}
	maps.Copy(labels, a.Labels)
	startsAt := n.Opened.Round(0)
	if now := time.Now(); startsAt.After(now) { // The clock was set back.
		startsAt = now
	}
	if startsAt.After(endsAt) { // Alertmanager rejects such an alert.
		startsAt = endsAt
	}
	annotations := map[string]string{"summary": n.Title(), "description": n.Cause}
	if n.Group != "" {
		annotations["group"] = n.Group
	}
	if n.Description != "" {
		annotations["about"] = n.Description
	}
	return alert{labels, annotations, startsAt, endsAt}
}
