package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/probe"
)

const (
	defaultListen          = "127.0.0.1:9120"
	defaultConfigStateFile = "this-machine.state"
)

// defaultConfigFiles are tried in order if -config is not given.
var defaultConfigFiles = []string{"barwatch.yaml", "barwatch.yml"}

// fileSchema defines the top-level keys of the YAML file. Nested keys are derived from the fields
// of the monitor's types, so the file format always matches the Go API.
type fileSchema struct {
	Listen, State, Instance string
	Hosts, PassEnv          []string
	Checks                  []monitor.Check
	Notify                  []monitor.Destination
	Maintenance             []monitor.Window
}

type config struct {
	monitor.Config
	Listen string
	Hosts  []string
}

// configSource identifies a configuration file. The working directory must be the file's directory.
type configSource struct {
	displayPath string // as given on the command line; empty for the built-in configuration
}

func (s configSource) readFile() ([]byte, error) { return os.ReadFile(filepath.Base(s.displayPath)) }

func (s configSource) loadConfig() (config, error) {
	if s.displayPath == "" {
		slog.Info("no " + defaultConfigFiles[0] + " here and no -config: using the checks of this machine")
		return buildDefaultConfig(), nil
	}
	data, err := s.readFile()
	if err != nil {
		return config{}, err
	}
	// The syntax tree of a large file is bigger than the running monitor, so return its memory to the OS.
	defer debug.FreeOSMemory()
	return parseConfig(s.displayPath, data)
}

func buildDefaultConfig() config {
	cfg := config{State: defaultStatePath(""), Listen: defaultListen}
	for _, c := range []monitor.Check{
		{Name: "disk", Probe: probe.Disk{}}, {Name: "memory", Probe: probe.Memory{}}, {Name: "load", Probe: probe.Load{}},
	} {
		if (monitor.Config{Checks: []monitor.Check{c}}).Validate() == nil { // The probe is supported on this platform.
			cfg.Checks = append(cfg.Checks, c)
		}
	}
	return cfg
}

// parseConfig decodes and validates data. Each line of the error has the form "name:line: cause".
func parseConfig(name string, data []byte) (config, error) {
	root, err := parseSingleDocument(name, data)
	if err != nil {
		return config{}, err
	}
	var f fileSchema
	d := decoder{fileName: name, lines: map[string]int{}}
	d.decodeValue(root, reflect.ValueOf(&f).Elem(), "")
	if err := d.joinErrors(); err != nil {
		return config{}, err
	}
	cfg := config{Listen: cmp.Or(f.Listen, defaultListen), Hosts: f.Hosts,
		Checks: f.Checks, Notify: f.Notify, Maintenance: f.Maintenance, State: cmp.Or(f.State, defaultStatePath(name)),
		Instance: f.Instance, Secrets: d.env.secrets, Withhold: d.env.listCredentialOnlyVariables(f.PassEnv)}
	validateConfig(cfg, &d)
	return cfg, d.joinErrors()
}

// validateConfig adds to d the errors that decoding individual values does not detect.
func validateConfig(cfg config, d *decoder) {
	for i, host := range cfg.Hosts {
		if host == "" || strings.ContainsAny(host, "/* ") {
			d.addErrorf(fmt.Sprint("hosts.", i), "%q is not a host name, such as status.example.com", host)
		}
	}
	_, port, _ := net.SplitHostPort(cfg.Listen)
	if _, err := strconv.ParseUint(port, 10, 16); err != nil && cfg.Listen != "off" {
		d.addErrorf("listen", "write host:port, such as %s, or off", defaultListen)
	}
	for i, c := range cfg.Checks {
		if _, isHeartbeat := c.Probe.(monitor.Heartbeat); isHeartbeat && cfg.Listen == "off" {
			d.addErrorf(fmt.Sprint("checks.", i, ".heartbeat"), "heartbeats cannot be received while listen is off")
		}
	}
	if maxLength := len(syscall.RawSockaddrUnix{}.Path) - 1; len(controlSocketPath(cfg.State)) > maxLength {
		d.addErrorf("state", "the control socket path %s exceeds this system's limit of %d bytes; use a shorter or a relative path", controlSocketPath(cfg.State), maxLength)
	}
	if isSameFile(cfg.State, filepath.Base(d.fileName)) { // The monitor would rename it as a damaged state file.
		d.addErrorf("state", "%q is the configuration file; use a different path", cfg.State)
	}
	if len(cfg.Checks) == 0 { // A truncated file must not close every incident.
		d.addErrorf("checks", "at least one check is required")
	}
	if joined, ok := cfg.Validate().(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			e, _ := errors.AsType[*monitor.ConfigError](err)
			d.addErrorf(e.Path, "%v", e.Err)
		}
	}
}

func isSameFile(a, b string) bool {
	infoA, _ := os.Stat(a)
	infoB, _ := os.Stat(b)
	return os.SameFile(infoA, infoB) // false if either is missing
}
