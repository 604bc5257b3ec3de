package main

import (
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/notify"
	"github.com/bartender/bartender/monitor/probe"
)

const sampleConfig = `listen: 127.0.0.1:9120
state: barwatch.state
checks:
  - name: shop
    http: {url: "http://127.0.0.1:8080/health", status: 200, contains: ok}
    every: 30s
    timeout: 5s
    raise_after: 3
    clear_after: 2
notify:
  - webhook: {url: "http://127.0.0.1:8081/hook"}
`

func TestConfigIsIndependentOfEncodingAndLineEndings(t *testing.T) {
	clean := strings.Replace(sampleConfig, "shop", "Läden 商店", 1)
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	utf16Data := []byte{0xff, 0xfe}
	for _, u := range utf16.Encode([]rune(crlf)) {
		utf16Data = append(utf16Data, byte(u), byte(u>>8))
	}
	for _, text := range []string{clean, "\ufeff" + crlf, string(utf16Data), "---\n" + clean + "---\n", strings.TrimSpace(clean)} {
		cfg, err := parseConfig("f", []byte(text))
		require.NoError(t, err)
		assert.Equal(t, config{Listen: "127.0.0.1:9120",
			State: "barwatch.state",
			Checks: []monitor.Check{{Name: "Läden 商店", Probe: probe.HTTP{URL: "http://127.0.0.1:8080/health", Statuses: []probe.StatusRange{{Min: 200, Max: 200}}, Contains: "ok"},
				Every: 30 * time.Second, Timeout: 5 * time.Second, RaiseAfter: 3, ClearAfter: 2}},
			Notify: []monitor.Destination{{Action: notify.Webhook{URL: "http://127.0.0.1:8081/hook"}}}}, cfg)
	}
}

func TestConfigErrorsReportLineAndCause(t *testing.T) {
	t.Setenv("SECRET", "hunter2(")
	for _, tc := range []struct{ old, new, expected string }{
		{"every", "evry", "f:6: evry: unknown key; did you mean every?"},
		{"contains", "body_has", "f:5: body_has: unknown key; the keys here are body, ca, cert_expiry, contains,"},
		{"http:", "htp:", "f:5: htp: unknown key; did you mean http?"},
		{"30s", "30", `f:6: every: "30" is not a duration, such as`},
		{"30s", "-1s", "f:6: every: -1s is negative"},
		{"30s", "[30s]", "f:6: every: expected a single value"},
		{"30s", "${SECRET}", `f:6: every: "${SECRET}" is not a duration`},
		{"30s", "${UNSET_HERE}", "f:6: every: the environment variable UNSET_HERE is not set"},
		{"contains: ok", `matches: "${SECRET}"`, `f:5: matches: "${SECRET}" does not expand to a valid value`},
		{"contains: ok", `ca: "${SECRET}"`, "f:5: http: open [secret]: no such file"},
		{"after: 3", "after: three", `f:8: raise_after: "three" is not an integer`},
		{"timeout: 5s", "every: 5s", "f:7: every: duplicate key"},
		{"timeout: 5s", "load:", "f:7: load: this entry already has a kind"},
		{"timeout: 5s", "depends_on: db", `f:7: depends_on: no check is named "db"`},
		{"timeout: 5s", "remedy: {attempts: 1}", "f:7: remedy: this entry needs one of webhook,"},
		{"http://127.0.0.1:8080", "127.0.0.1:8080", "f:5: http: url must be"},
		{"notify:", "  - {name: shop, disk: }\nnotify:", `f:10: name: duplicate name "shop"`},
		{"notify:", "  - {name: db}\nnotify:", "f:10: checks: this entry needs one of http, tcp,"},
		{"notify:", "  - {disk: }\nnotify:", "f:10: name: a name is required"},
		{"notify:", "  - {name: job, heartbeat: {within: 1h}}\nnotify:", "f:10: heartbeat: token is required"},
		{"notify:", "    depends_on: [db]\n  - {name: db, disk: , depends_on: shop}\nnotify:", "f:11: depends_on: dependency cycle: shop -> db -> shop"},
		{"notify:", "maintenance: {from: 2am, for: 1h}\nnotify:", `f:10: maintenance: from: "2am" is neither`},
		{"notify:", "---\nnotify:", "f:10: a second document"},
		{`hook"}`, "hook\"}\n    min_level: fatal", `f:12: min_level: "fatal" is not ok, warning or critical`},
		{`hook"}`, "hook\"}\n    checks: [db*]", `f:12: checks: no check matches "db*"`},
		{"127.0.0.1:9120", "9120", "f:1: listen: write host:port"},
		{"127.0.0.1:9120", "127.0.0.1:91200", "f:1: listen: write host:port"},
		{"barwatch.state", strings.Repeat("long/", 30), "f:2: state: the control socket path"},
		{"    every", "\tevery", "f:6: this line is indented with a tab"},
		{"    timeout", "\ttimeout", "f:7: this line is indented with a tab"},
		{"state: ", "state:\u00a0", "f:2: this line has a no-break space"},
		{"listen", "```yaml\nlisten", "f:1: this line is a Markdown fence"},
		{"timeout: 5s", "slow: 15s", "f:7: slow: 15s is above the timeout, 10s"},
		{"30s", "1M", `f:6: every: "1M" is not a duration: M could mean months`},
		{"every", "interval", "f:6: interval: unknown key; for Gatus's interval, write every"},
		{"checks:", "endpoints:", "f:3: endpoints: unknown key; for Gatus's endpoints, write checks"},
		{"raise_after", "raise-after", "did you mean raise_after?"},
		{"200", "ok", `f:5: status: "ok" is not a status`},
		{"notify:", "hosts: https://shop\nnotify:", `f:10: hosts: "https://shop" is not a host name`},
		{`hook"}`, "hook\"}\n    groups: web", `f:12: groups: no check is in the group "web"`},
		{"notify:", "notify:\n  - {log: , digest: true}", "f:11: digest: log takes one notice at a time"},
		{"contains: ok", "contains: ${SECRET}", "${NAME} needs quotes"},
		{"shop", "gr\xf6\xdfe", "f:4: not valid UTF-8"},
		{"contains: ok", "contains: null", "f:5: contains: a value is missing"},
		{"notify:", "  - {name: ls, command: [ls, ~]}\nnotify:", "f:10: command: a value is missing"},
		{"contains: ok", "contains: !secret word", "f:5: contains: YAML reads !secret as a tag"},
		{"contains: ok", "json: {ok: }", "f:5: ok: a value is missing"},
		{"contains: ok", "json: {db: {status: up}}", "f:5: db: expected a value or a list; write a nested key as a path"},
		{":8080", ":80800", "f:5: http: url has a port above 65535"},
		{sampleConfig, "", "f: the file is empty"},
		{sampleConfig, "listen: off", "f:1: checks: at least one check is required"},
		{sampleConfig, "listen: off\nchecks: {name: a, heartbeat: {within: 1h, token: sesame}}", "f:2: heartbeat: heartbeats cannot be received"},
		{sampleConfig, "words", "f:1: the file: expected keys and values"},
		{sampleConfig, "checks: &a [{<<: &b {<<: *b}}]", "more than 5000000 values"},
	} {
		_, err := parseConfig("f", []byte(strings.Replace(sampleConfig, tc.old, tc.new, 1)))
		if assert.ErrorContains(t, err, tc.expected) {
			assert.NotContains(t, err.Error(), "hunter2")
		}
	}
}

func TestAnchorsAndEnvironmentVariablesAreExpanded(t *testing.T) {
	t.Setenv("KEY", `a: "b" ${c}`)
	t.Setenv("N", "4")
	cfg, err := parseConfig("f", []byte(`
x-slow: &slow {every: 1d12h, raise_after: "${N}"}
checks:
  - {<<: *slow, name: "a${N}", command: [echo, "${KEY}", "$${HOME} $HOME"], remedy: {command: "true"}}
  - {name: b, every: 1m, <<: [*slow], disk: {warning: 80%}}
`))
	require.NoError(t, err)
	assert.Equal(t, []monitor.Check{
		{Name: "a4", Every: 36 * time.Hour, RaiseAfter: 4, Probe: probe.Command{"echo", `a: "b" ${c}`, "${HOME} $HOME"}, Remedy: &monitor.Remedy{Action: notify.Command{"true"}}},
		{Name: "b", Every: time.Minute, RaiseAfter: 4, Probe: probe.Disk{Warning: 80}},
	}, cfg.Checks)
	assert.Equal(t, []string{`a: "b" ${c}`}, cfg.Secrets)
}

func TestUnquotedJSONAssertionsKeepTheirMeaning(t *testing.T) {
	for unquoted, expected := range map[string]string{
		"null": "null", "~": "null", "[]": "[]", "{}": "{}", "1.10": "1.10",
		"[a, 0x10, ~, {b: true}, 2027-01-02]": `["a",16,null,{"b":true},"2027-01-02"]`,
		"!= down":                             "!= down", "!=down": "!=down", "!= null": "!= null", "!= []": "!= []",
	} {
		cfg, err := parseConfig("f", []byte("checks:\n  name: a\n  http:\n    url: http://shop\n    json:\n      nodes.0: "+unquoted+"\n"))
		require.NoError(t, err, unquoted)
		assert.Equal(t, map[string]string{"nodes.0": expected}, cfg.Checks[0].Probe.(probe.HTTP).JSON)
	}
}

func TestShorthandsAndUnitVariantsAreAccepted(t *testing.T) {
	t.Setenv("EMPTY", "")
	cfg, err := parseConfig("f", []byte(`
checks:
  - {name: a, http: "http://shop:${EMPTY:-80}/", every: 1 min, timeout: 30 s, remind: 1w}
  - {name: b, tcp: "db:${UNSET_HERE:-5432}", every: 1.5 Days, remind: 1h 30m}
  - {name: c, http: {url: "http://shop", status: [2xx, "301, 401-403"], json: {ok: true}}}
  - {name: d, file: {path: dump, min_size: 10 MB}}
notify:
  - {slack: "https://chat.example.com/x", min_level: CRITICAL, digest: no}
`))
	require.NoError(t, err)
	assert.Equal(t, []monitor.Check{
		{Name: "a", Probe: probe.HTTP{URL: "http://shop:80/"}, Every: time.Minute, Timeout: 30 * time.Second, Remind: 7 * 24 * time.Hour},
		{Name: "b", Probe: probe.TCP{Address: "db:5432"}, Every: 36 * time.Hour, Remind: 90 * time.Minute},
		{Name: "c", Probe: probe.HTTP{URL: "http://shop", JSON: map[string]string{"ok": "true"},
			Statuses: []probe.StatusRange{{Min: 200, Max: 299}, {Min: 301, Max: 301}, {Min: 401, Max: 403}}}},
		{Name: "d", Probe: probe.File{Path: "dump", MinSize: 10e6}},
	}, cfg.Checks)
	assert.Equal(t, []monitor.Destination{{Action: notify.Slack{URL: "https://chat.example.com/x"}, MinLevel: monitor.Critical, Digest: new(false)}}, cfg.Notify)
	assert.Empty(t, cfg.Secrets)
}

func TestCredentialsAreDistinguishedFromOtherVariables(t *testing.T) {
	for name, value := range map[string]string{
		"SMTP": "smtp-pw", "CHAT": "https://chat.example.com/key", "BEAT": "42", "AUTH": "bearer-key", "SHARED": "shared-key", "PASSED": "passed-key",
		"SITE": "shop.example.com", "LOGIN": "login-pw", "QUERY": "query-key", "TRIES": "3", "PORT": "8080", "DB_PIN": "1234",
	} {
		t.Setenv(name, value)
	}
	cfg, err := parseConfig("f", []byte(`
pass_env: PASSED
checks:
  - {name: a, heartbeat: {within: 1h, token: "${BEAT}"}}
  - {name: b, http: {url: "http://u:${LOGIN}@${SITE}:${PORT}/?k=${QUERY}", headers: {A: "${AUTH}", B: "${SHARED}", C: "${PASSED}"}}}
  - {name: c, command: [echo, "${SHARED}", "${TRIES}", "${DB_PIN}"]}
notify:
  - mail: {server: "mail:587", from: a@x, to: b@x, username: u, password: "${SMTP}"}
  - slack: ${CHAT}
`))
	require.NoError(t, err)
	assert.Equal(t, []string{"AUTH", "BEAT", "CHAT", "LOGIN", "QUERY", "SMTP"}, cfg.Withhold)
	assert.Subset(t, cfg.Secrets, []string{"42", "shop.example.com", "shared-key", "1234"})
	assert.NotContains(t, cfg.Secrets, "3")
	assert.NotContains(t, cfg.Secrets, "8080")
}

func TestDefaultStatePathUsesSystemdStateDirectory(t *testing.T) {
	t.Chdir(t.TempDir())
	defer func(old string) { serviceStateDirectory = old }(serviceStateDirectory)
	serviceStateDirectory = t.TempDir()
	service := serviceStateDirectory + "/watch.state"
	t.Setenv("STATE_DIRECTORY", serviceStateDirectory+":/other")
	assert.Equal(t, service, defaultStatePath("watch.yaml"))
	require.NoError(t, os.WriteFile(service, nil, 0o600))

	t.Setenv("STATE_DIRECTORY", "")
	assert.Equal(t, "watch.state", defaultStatePath("watch.yaml"))
	assert.Equal(t, service, findDefaultStatePath("watch.yaml"), "found without STATE_DIRECTORY")

	t.Setenv("STATE_DIRECTORY", serviceStateDirectory)
	require.NoError(t, os.WriteFile("watch.state", nil, 0o600))
	assert.Equal(t, "watch.state", defaultStatePath("watch.yaml"), "an existing state file in the configuration's directory takes precedence")
}

func TestStatePathIsReadFromInvalidConfig(t *testing.T) {
	t.Chdir(t.TempDir())
	for text, expected := range map[string]string{
		"checks: [{token: '${UNSET_HERE}'}]\r\nstate: a.state # here\r\n": "a.state",
		"\ufeffstate: b.state\nchecks: [":                                 "b.state",
		"{checks: [], state: c.state}":                                    "c.state",
		"state: >-\n  d.state":                                            "d.state",
		"checks: [":                                                       "f.state",
	} {
		require.NoError(t, os.WriteFile("f", []byte(text), 0o600))
		actual, err := configSource{"f"}.readStatePath()
		assert.NoError(t, err, text)
		assert.Equal(t, expected, actual)
	}
}

func TestEachConfigFileHasSeparateStateFile(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, name := range []string{"barwatch.yaml", "staging.yml"} {
		require.NoError(t, os.WriteFile(name, []byte("checks: {name: a, disk: }"), 0o600))
	}
	for name, expected := range map[string]string{"barwatch.yaml": "barwatch.state", "etc/staging.yml": "staging.state", "": "this-machine.state"} {
		cfg, err := configSource{name}.loadConfig()
		require.NoError(t, err)
		assert.Equal(t, expected, cfg.State)
		found, err := configSource{name}.readStatePath()
		require.NoError(t, err)
		assert.Equal(t, expected, found)
	}
	_, err := parseConfig("staging.yml", []byte("state: ./staging.yml\nchecks: {name: a, disk: }"))
	assert.EqualError(t, err, `staging.yml:1: state: "./staging.yml" is the configuration file; use a different path`)
}

func TestManualHasValidFilesAndEveryKey(t *testing.T) {
	pages, err := filepath.Glob("../../docs/monitor*.md")
	require.NoError(t, err)
	var manual []byte
	for _, page := range pages {
		text, err := os.ReadFile(page)
		require.NoError(t, err)
		manual = append(manual, text...)
	}
	for _, name := range []string{"SLACK_URL", "BACKUP_TOKEN", "SMTP_PASSWORD"} {
		t.Setenv(name, "http://127.0.0.1/")
	}
	files := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(manual, -1)
	require.NotEmpty(t, files)
	for _, f := range files {
		_, err := parseConfig("monitor.md", f[1])
		assert.NoError(t, err)
	}
	for _, types := range implementations {
		for _, typ := range types {
			if typ.Kind() == reflect.Struct {
				lookupFields(typ)
			}
		}
	}
	for _, fields := range fieldCache {
		for key := range fields {
			assert.True(t, strings.Contains(string(manual), "`"+key+"`"), key)
		}
	}
}

func TestOperatorHasANameWithoutUSER(t *testing.T) {
	t.Setenv("SUDO_USER", "")
	t.Setenv("USER", "")
	assert.NotEmpty(t, newNote(nil).By)
}
