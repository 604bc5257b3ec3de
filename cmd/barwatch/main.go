// Barwatch watches services and this machine, and raises alarms.
//
// "barwatch help" lists its commands. Each takes -config FILE. Without it,
// barwatch reads barwatch.yaml if there is one, and otherwise watches this
// machine's disk, memory and load. The manual begins at docs/monitor.md.
package main

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"
	_ "time/tzdata" // Maintenance windows use time zones, and containers often lack the zone database.
)

const usage = `Usage: barwatch COMMAND [-config FILE]

  run                           watch until interrupted; SIGHUP reloads the file
  validate                      validate the file, and run nothing
  check [-json]                 validate the file and run every check once
  test [DESTINATION...]         send a test notice
  status [-all] [-json] [TEXT]  show the checks that TEXT finds, worst first
  history [-since T] [-until T] [-all] [-json] [TEXT]
                                show incidents and uptime; T is like 12h, 22:00 or 2027-03-01
  recheck [-json] NAME          run one check now
  ack NAME [COMMENT]            stop an incident's reminders and remedies
  silence NAME FOR [COMMENT]    hold a check's alarms; FOR is like 2h, or 0 to end it
  version                       show the version

For ack and silence, NAME may end in *. Without -config, barwatch reads
barwatch.yaml if there is one, and otherwise watches this machine.
Exit status: 0 success, 1 a check or a test notice failed, 2 any other error.
`

// errFailureReported is returned by a command that has already printed a failed check or notice.
// It causes exit status 1.
var errFailureReported = errors.New("a check or a test notice failed")

var commands = map[string]struct {
	run              func(invocation) error
	minArgs, maxArgs int  // bounds on the number of positional arguments
	acceptsComment   bool // the arguments after minArgs are a comment
}{
	"run":      {run: runMonitor},
	"validate": {run: validateFile},
	"check":    {run: checkOnce},
	"test":     {run: sendTestNotice, maxArgs: math.MaxInt},
	"status":   {run: showStatus, maxArgs: math.MaxInt},
	"history":  {run: showHistory, maxArgs: math.MaxInt},
	"recheck":  {run: recheckNow, minArgs: 1, maxArgs: 1},
	"ack":      {run: acknowledgeIncidents, minArgs: 1, maxArgs: math.MaxInt, acceptsComment: true},
	"silence":  {run: silenceChecks, minArgs: 2, maxArgs: math.MaxInt, acceptsComment: true},
	"version":  {run: showVersion},
}

func main() {
	err := executeCommand(os.Args[1:])
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Print(usage)
	case errors.Is(err, errFailureReported):
		os.Exit(1)
	case err != nil:
		fmt.Fprintln(os.Stderr, "barwatch:", err)
		os.Exit(2)
	}
}

func executeCommand(args []string) error {
	in, err := parseArgs(args)
	if err != nil {
		return fmt.Errorf("%w\n\n%s", err, usage)
	}
	for _, name := range defaultConfigFiles {
		if in.configFile.displayPath == "" && fileExists(name) {
			in.configFile.displayPath = name
		}
	}
	// Paths in the configuration are relative to its directory, not to the caller's working directory.
	if in.configFile.displayPath != "" {
		info, err := os.Stat(in.configFile.displayPath)
		if err != nil {
			return err
		}
		if info.IsDir() {
			return fmt.Errorf("%s is a directory", in.configFile.displayPath)
		}
		if err := os.Chdir(filepath.Dir(in.configFile.displayPath)); err != nil {
			return err
		}
	}
	return commands[in.command].run(in)
}
