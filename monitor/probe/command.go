package probe

import (
	"cmp"
	"context"
	"errors"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/internal/command"
)

// Command is a program and its arguments, run without a shell. Exit status 0 is OK and any other
// is Critical, with two exceptions for Nagios plugins. Status 1 is Warning if the first line of
// standard output contains "warn" (case-insensitive). Status 3 from a plugin is an advisory
// result, because it reports a failure of the plugin. The first line of output, without any
// performance data after "|", is the cause.
type Command []string

// Validate checks that the program exists.
func (c Command) Validate() error { return command.Validate(c) }

// Check runs the program. When ctx ends, its process group is killed.
func (c Command) Check(ctx context.Context) monitor.Result {
	stdout, stderr, err := command.Run(ctx, c, nil, "")
	stdout = clientWarningPattern.ReplaceAllString(stdout, "")
	line := extractCause(cmp.Or(stdout, skipWarnings(stderr)))
	if err == nil {
		return monitor.Result{Cause: line}
	}
	result := monitor.Failed(err)
	if stdout == "" && containsWarn(line) { // A warning on standard error does not explain the failure.
		line = result.Cause + "; " + line
	}
	result.Cause = cmp.Or(line, result.Cause)
	if exit, exited := errors.AsType[*exec.ExitError](err); exited {
		if exit.ExitCode() == 1 && containsWarn(extractCause(stdout)) {
			result.Level = monitor.Warning
		}
		result.Advisory = exit.ExitCode() == 3 && c.isPluginError(stdout+"\n"+stderr)
	}
	return result
}

var (
	// clientWarningPattern matches a leading diagnostic such as "mysql: [Warning] ...", which 2>&1 puts on standard output.
	clientWarningPattern = regexp.MustCompile(`^(\S+: \[Warning\].*\s*)+`)
	pluginErrorPattern   = regexp.MustCompile(`(?m)\b(UNKNOWN|Unknown)\b|^[Uu]sage:`)
)

// isPluginError reports whether exit status 3 means UNKNOWN. From systemctl and init scripts it
// means that the service is stopped.
func (c Command) isPluginError(output string) bool {
	return strings.HasPrefix(filepath.Base(c[0]), "check_") || pluginErrorPattern.MatchString(output)
}

// extractCause returns the first line of output, without performance data.
func extractCause(output string) string {
	line, _, _ := strings.Cut(output, "\n")
	line, _, _ = strings.Cut(line, "|")
	return strings.TrimSpace(line)
}

func containsWarn(line string) bool { return strings.Contains(strings.ToLower(line), "warn") }

// skipWarnings removes leading warning lines from stderr, but never its last line. Database
// clients print a warning about a password argument before they print the connection error.
func skipWarnings(stderr string) string {
	for {
		line, rest, more := strings.Cut(stderr, "\n")
		if !more || !containsWarn(line) {
			return stderr
		}
		stderr = strings.TrimSpace(rest)
	}
}
