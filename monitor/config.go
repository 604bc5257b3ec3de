package monitor

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"os"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/bartender/bartender/monitor/internal/maintenance"
	"github.com/bartender/bartender/monitor/internal/match"
	"github.com/bartender/bartender/monitor/internal/redact"
	"github.com/bartender/bartender/monitor/internal/timefmt"
)

const (
	maxChecks    = 100_000 // in a Config
	maxNameBytes = 200
	maxTextBytes = 500 // of a cause, a description or a comment
	minPeriod    = 10 * time.Millisecond
)

// Config describes the checks to run and the destinations to notify.
type Config struct {
	Checks      []Check
	Notify      []Destination
	Maintenance []Window

	State    string       // the state file; if empty, nothing survives a restart, and the history has the last 10,000 incidents
	Instance string       // names this monitor in notices and pages; the host name
	Secrets  []string     // replaced by [secret] wherever they occur in a cause or an error
	Logger   *slog.Logger // called on the loop, so it must not block for long; slog.Default()

	// Withhold names environment variables that the commands of packages probe
	// and notify do not inherit.
	Withhold []string
}

// Window is a maintenance window, in which checks run but their alarms,
// reminders and remedies are suppressed.
type Window struct {
	From   string        // "02:30" recurs; "2027-03-01 02:30" does not
	For    time.Duration // at most a week, if it recurs
	Days   []string      // on which a recurring window begins, "mon" or "Monday"; every day
	Zone   string        // such as "Europe/Berlin"; local time
	Checks []string      // names, or prefixes that end in *; all, unless there are Groups
	Groups []string      // of checks
}

// ParseDuration parses a duration such as 500ms, 1h30m, "30 s", "1 min",
// "2 days" or 1w. A day is 24 hours. Its error message is worded to follow the
// quoted text, as in `"soon" is not a duration`.
func ParseDuration(text string) (time.Duration, error) { return timefmt.ParseDuration(text) }

// ConfigError is an error in a Config.
type ConfigError struct {
	Path string // the location, in the keys of barwatch's file: "checks.2.raise_after"
	Err  error
}

// Error returns the path and the cause.
func (e *ConfigError) Error() string { return e.Path + ": " + e.Err.Error() }

// Unwrap returns the cause.
func (e *ConfigError) Unwrap() error { return e.Err }

// Validate returns the errors in cfg, each a [*ConfigError], joined by
// [errors.Join]. It may read files, and runs no check.
func (cfg Config) Validate() error {
	_, err := cfg.compile()
	return err
}

// compiledConfig is a valid Config with its defaults filled in and its lookup
// tables built. It is immutable, so any goroutine may read it.
type compiledConfig struct {
	Config
	windows         match.PatternIndex[*maintenance.Window]
	routes          match.PatternIndex[string] // the names of destinations
	heartbeatTokens map[string]string          // by check name
	quietPeriods    map[string]time.Duration   // of the Exceptions checks, by name
	redactor        redact.Redactor

	checkIndexes      map[string]int      // into Checks, by name
	groupMembers      map[string][]string // check names, by group
	searchTexts       []string            // for each check: its folded name, group and description
	dependencyHeights []int               // for each check: the length of its longest chain of dependents
}

func (cfg Config) compile() (*compiledConfig, error) {
	hostname, _ := os.Hostname()
	config := &compiledConfig{Config: cfg, heartbeatTokens: map[string]string{}, quietPeriods: map[string]time.Duration{},
		checkIndexes: map[string]int{}, groupMembers: map[string][]string{}}
	config.Checks, config.Notify = slices.Clone(cfg.Checks), slices.Clone(cfg.Notify)
	config.Instance, config.Logger = cmp.Or(cfg.Instance, hostname, "localhost"), cmp.Or(cfg.Logger, slog.Default())
	secrets := slices.Clone(cfg.Secrets)
	for i, c := range config.Checks {
		if isNil(c.Probe) {
			config.Checks[i].Probe = nil // so that no method is called on a typed nil
			continue
		}
		switch probe := c.Probe.(type) { // The cases are interfaces, so that pointers to probes match too.
		case interface{ heartbeatToken() string }:
			config.heartbeatTokens[c.Name] = probe.heartbeatToken()
			secrets = append(secrets, probe.heartbeatToken())
		case interface{ quietPeriod() time.Duration }:
			config.quietPeriods[c.Name] = probe.quietPeriod()
		}
	}
	config.redactor = redact.New(secrets)

	v := validator{compiledConfig: config}
	v.validateName("instance", config.Instance)
	if len(config.Checks) > maxChecks {
		v.addErrorf("checks", "%d checks; the limit is %d", len(config.Checks), maxChecks)
	}
	for i := range config.Checks {
		v.validateCheck(i, &config.Checks[i])
	}
	v.sortedNames = slices.Sorted(maps.Keys(v.checkIndexes))
	v.validateDependencies()
	v.validateDestinations()
	for i, w := range config.Maintenance {
		path := fmt.Sprint("maintenance.", i)
		window, err := maintenance.Parse(maintenance.Spec{From: w.From, For: w.For, Days: w.Days, Zone: w.Zone})
		if err != nil {
			v.addErrorf(path, "%v", err)
		}
		config.windows.Add(window, v.expandSelection(path, w.Checks, w.Groups)...)
	}
	return config, errors.Join(v.errs...)
}

// sanitize redacts s, makes it one line and truncates it to maxTextBytes. All external
// text passes through it. Redaction is first, so that truncation cannot leave part of a secret.
func (config *compiledConfig) sanitize(s string) string {
	s = toSingleLine(config.redactor.Replace(s))
	if len(s) > maxTextBytes {
		s = strings.ToValidUTF8(s[:maxTextBytes-len("…")], "") + "…"
	}
	return s
}

// toSingleLine returns s trimmed and as valid UTF-8, with spaces for control characters and line separators.
func toSingleLine(s string) string {
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if unicode.IsControl(r) || r > unicode.MaxLatin1 && unicode.In(r, unicode.Zl, unicode.Zp, unicode.Bidi_Control) {
			return ' '
		}
		return r
	}, s))
}

// getKindName returns the lower-case type name of a Probe or an Action: "http", "webhook".
func getKindName(component any) string {
	name := fmt.Sprintf("%T", component)
	return strings.ToLower(name[strings.LastIndexByte(name, '.')+1:])
}

// validator collects the errors in a compiledConfig while it fills in the defaults and lookup tables.
type validator struct {
	*compiledConfig
	sortedNames []string // of the checks
	errs        []error
}

func (v *validator) addErrorf(path, format string, args ...any) {
	v.errs = append(v.errs, &ConfigError{path, errors.New(v.sanitize(fmt.Sprintf(format, args...)))})
}

// applyDefault adds an error if *setting is negative, and replaces a zero with defaultValue.
func applyDefault[T int | time.Duration](v *validator, path string, setting *T, defaultValue T) {
	if *setting < 0 {
		v.addErrorf(path, "%v is negative", *setting)
	}
	*setting = cmp.Or(*setting, defaultValue)
}

func (v *validator) validateName(path, name string) {
	switch {
	case name == "":
		v.addErrorf(path, "a name is required")
	case len(name) > maxNameBytes:
		v.addErrorf(path, "the name has %d bytes; the limit is %d", len(name), maxNameBytes)
	case name != toSingleLine(name) || strings.Contains(name, "*"):
		v.addErrorf(path, "%q: a name must not have a *, a control character, or leading or trailing space", name)
	}
}

func isNil(component any) bool {
	r := reflect.ValueOf(component)
	return component == nil || (r.Kind() == reflect.Func || r.Kind() == reflect.Pointer) && r.IsNil()
}

// validateComponent validates a Probe or an Action. role is "probe" or "action".
func (v *validator) validateComponent(path, role string, component any) {
	if isNil(component) {
		v.addErrorf(path, "no %s is given", role)
	} else if p, ok := component.(interface{ Validate() error }); ok {
		if err := p.Validate(); err != nil {
			v.addErrorf(path+"."+getKindName(component), "%v", err)
		}
	}
}

func (v *validator) validateCheck(i int, c *Check) {
	path := fmt.Sprint("checks.", i)
	v.validateName(path+".name", c.Name)
	if _, isDuplicate := v.checkIndexes[c.Name]; isDuplicate && c.Name != "" {
		v.addErrorf(path+".name", "duplicate name %q", c.Name)
	}
	v.checkIndexes[c.Name] = i
	v.validateComponent(path, "probe", c.Probe)
	if c.Group != "" {
		v.validateName(path+".group", c.Group)
		v.groupMembers[c.Group] = append(v.groupMembers[c.Group], c.Name)
	}
	c.Description = v.sanitize(c.Description)
	v.searchTexts = append(v.searchTexts, match.FoldText(strings.TrimSpace(c.Name+" "+c.Group+" "+c.Description)))

	every, raiseAfter, clearAfter := 30*time.Second, 3, 2
	if p, ok := c.Probe.(interface{ evaluationWindow() time.Duration }); ok { // Run it four times per window.
		every = min(every, max(p.evaluationWindow()/4, minPeriod))
	}
	if c.isPassive() {
		raiseAfter, clearAfter = 1, 1
	}
	applyDefault(v, path+".every", &c.Every, every)
	if c.Every > 0 && c.Every < minPeriod {
		v.addErrorf(path+".every", "%v is below the minimum period, %v", c.Every, minPeriod)
	}
	applyDefault(v, path+".timeout", &c.Timeout, min(max(c.Every, time.Second), 10*time.Second))
	applyDefault(v, path+".slow", &c.Slow, 0)
	if c.Slow > c.Timeout && c.Timeout > 0 {
		v.addErrorf(path+".slow", "%v is above the timeout, %v, so a run would fail before it was slow; lower it or raise timeout", c.Slow, c.Timeout)
	}
	applyDefault(v, path+".retry", &c.Retry, 30*time.Second)
	c.Retry = max(c.Retry, minPeriod)
	applyDefault(v, path+".remind", &c.Remind, 0)
	applyDefault(v, path+".raise_after", &c.RaiseAfter, raiseAfter)
	applyDefault(v, path+".clear_after", &c.ClearAfter, clearAfter)
	c.RaiseAfter = min(c.RaiseAfter, math.MaxInt/4) // so that 3*RaiseAfter cannot overflow in package threshold
	if c.Remedy != nil {
		c.Remedy = new(*c.Remedy)
		v.validateComponent(path+".remedy", "action", c.Remedy.Action)
		applyDefault(v, path+".remedy.cooldown", &c.Remedy.Cooldown, 5*time.Minute)
		applyDefault(v, path+".remedy.attempts", &c.Remedy.Attempts, 3)
		applyDefault(v, path+".remedy.timeout", &c.Remedy.Timeout, time.Minute)
	}
}

// visitState is a check's state in the depth-first search of the dependency graph.
type visitState int

const (
	unvisited visitState = iota
	onStack              // its parents are being visited
	visited
)

// validateDependencies adds errors for unknown parents and for cycles, in one
// depth-first search, and computes dependencyHeights.
func (v *validator) validateDependencies() {
	var stack []string
	var topologicalOrder []int
	states := make([]visitState, len(v.Checks))
	var visitCheck func(int)
	visitCheck = func(i int) {
		if states[i] != unvisited {
			return
		}
		states[i] = onStack
		stack = append(stack, v.Checks[i].Name)
		for _, name := range v.Checks[i].DependsOn {
			path := fmt.Sprint("checks.", i, ".depends_on")
			switch parent, ok := v.checkIndexes[name]; {
			case !ok:
				v.addErrorf(path, "no check is named %q", name)
			case states[parent] == onStack:
				v.addErrorf(path, "dependency cycle: %s -> %s", strings.Join(stack[slices.Index(stack, name):], " -> "), name)
			default:
				visitCheck(parent)
			}
		}
		states[i] = visited
		stack = stack[:len(stack)-1]
		topologicalOrder = append(topologicalOrder, i)
	}
	for i := range v.Checks {
		visitCheck(i)
	}
	v.dependencyHeights = make([]int, len(v.Checks))
	for _, i := range slices.Backward(topologicalOrder) {
		for _, name := range v.Checks[i].DependsOn {
			parent := v.checkIndexes[name]
			v.dependencyHeights[parent] = max(v.dependencyHeights[parent], v.dependencyHeights[i]+1)
		}
	}
}

func (v *validator) validateDestinations() {
	usedNames, unnamedCounts := map[string]bool{}, map[string]int{}
	for i := range v.Notify {
		d, path := &v.Notify[i], fmt.Sprint("notify.", i)
		v.validateComponent(path, "action", d.Action)
		if d.Name == "" {
			kind := getKindName(d.Action)
			d.Name = kind
			unnamedCounts[kind]++
			if unnamedCounts[kind] > 1 {
				d.Name = fmt.Sprint(kind, "-", unnamedCounts[kind])
			}
		}
		v.validateName(path+".name", d.Name)
		if usedNames[d.Name] {
			v.addErrorf(path+".name", "duplicate name %q", d.Name)
		}
		usedNames[d.Name] = true
		applyDefault(v, path+".timeout", &d.Timeout, 30*time.Second)
		v.routes.Add(d.Name, v.expandSelection(path, d.Checks, d.Groups)...)
		digester, isDigester := d.Action.(Digester)
		if d.Digest == nil {
			d.Digest = new(isDigester && !isNil(d.Action) && digester.ForPeople())
		} else if *d.Digest && !isDigester {
			v.addErrorf(path+".digest", "%s takes one notice at a time", getKindName(d.Action))
		}
	}
}

// expandSelection returns patterns and the names of the checks in groups. It adds an error for each that matches no check.
func (v *validator) expandSelection(path string, patterns, groups []string) []string {
	v.validatePatterns(path+".checks", patterns)
	patterns = slices.Clone(patterns)
	for _, group := range groups {
		if v.groupMembers[group] == nil {
			v.addErrorf(path+".groups", "no check is in the group %q", group)
		}
		patterns = append(patterns, v.groupMembers[group]...)
	}
	return patterns
}

// validatePatterns adds an error for each pattern that matches no check.
func (v *validator) validatePatterns(path string, patterns []string) {
	for _, p := range patterns {
		prefix, hasWildcard := strings.CutSuffix(p, "*")
		i, exact := slices.BinarySearch(v.sortedNames, prefix)
		if !exact && !(hasWildcard && i < len(v.sortedNames) && strings.HasPrefix(v.sortedNames[i], prefix)) {
			v.addErrorf(path, "no check matches %q", p)
		}
	}
}
