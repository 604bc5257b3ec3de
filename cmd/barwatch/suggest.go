package main

import (
	"slices"
	"strings"
)

// gatusKeyHints maps each Gatus configuration key to a hint about its barwatch equivalent.
var gatusKeyHints = map[string]string{
	"endpoints":           "write checks",
	"external-endpoints":  "write checks of the kind heartbeat",
	"alerting":            "write notify, a list of destinations",
	"storage":             "write state: FILE; the history is kept beside it",
	"web":                 "write listen: HOST:PORT",
	"metrics":             "write nothing: /metrics is always served",
	"ui":                  "write nothing; instance names the page",
	"security":            "put a reverse proxy in front, and list its names in hosts",
	"url":                 "write the kind of check: http: URL, tcp: HOST:PORT, ping: HOST or dns: NAME",
	"interval":            "write every",
	"conditions":          "write status, contains, json or cert_expiry under http, or slow for the response time",
	"method":              "write it under http",
	"body":                "write it under http",
	"headers":             "write them under http",
	"graphql":             `write body: '{"query": "…"}' under http`,
	"client":              "write timeout, or insecure and ca under http or tcp",
	"ignore-redirect":     "expect a 3xx status, as in status: 200-399",
	"enabled":             "write nothing; leave out what is not to run",
	"alerts":              "write notify at the top; a destination chooses with checks or groups",
	"default-alert":       "write raise_after and clear_after on checks, and share them with an anchor",
	"failure-threshold":   "write raise_after on the check",
	"success-threshold":   "write clear_after on the check",
	"send-on-resolved":    "write nothing: recoveries are always sent",
	"maintenance-windows": "write maintenance at the top, with checks",
	"start":               "write from",
	"duration":            "write for",
	"timezone":            "write zone",
	"query-name":          "write name under dns",
	"query-type":          "write type under dns",
	"email":               "write mail",
	"custom":              "write webhook, with a body",
	"webhook-url":         "write url",
	"topic":               "put the topic at the end of url",
	"application-token":   "write token",
	"user-key":            "write user",

	"minimum-reminder-interval": "write remind on the check",
}

// suggestKey returns a hint for an unknown key: the closest of keys, a Gatus hint, or else the list of keys.
func suggestKey(key string, keys []string) string {
	if normalized := strings.ToLower(strings.ReplaceAll(key, "-", "_")); slices.Contains(keys, normalized) {
		return "did you mean " + normalized + "?"
	}
	if hint := gatusKeyHints[strings.ReplaceAll(key, "_", "-")]; hint != "" {
		return "for Gatus's " + key + ", " + hint
	}
	if len(keys) == 0 {
		return "there are no settings here"
	}
	distanceTo := func(known string) int { return editDistance(strings.ToLower(key), known) }
	if best := slices.MinFunc(keys, func(a, b string) int { return distanceTo(a) - distanceTo(b) }); distanceTo(best) <= min(2, len(best)/2) {
		return "did you mean " + best + "?"
	}
	return "the keys here are " + strings.Join(keys, ", ")
}

// editDistance returns the Levenshtein distance between a and b, in bytes.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
