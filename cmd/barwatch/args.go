package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor"
)

// invocation is a parsed command line.
type invocation struct {
	command      string
	configFile   configSource
	args         []string
	all, json    bool
	since, until time.Time
}

func (in *invocation) newFlagSet() *flag.FlagSet {
	flags := flag.NewFlagSet("barwatch", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.Func("config", "", func(path string) error {
		if path == "" { // Probably an unset shell variable.
			return errors.New("a file is required")
		}
		in.configFile.displayPath = path
		return nil
	})
	flags.BoolVar(&in.all, "all", false, "")
	flags.BoolVar(&in.json, "json", false, "")
	flags.BoolFunc("version", "", func(string) error {
		in.command = "version"
		return nil
	})
	for name, bound := range map[string]*time.Time{"since": &in.since, "until": &in.until} {
		flags.Func(name, "", func(text string) (err error) {
			*bound, err = monitor.ParseTime(text, time.Now())
			return err
		})
	}
	return flags
}

// parseArgs accepts flags at any position before "--". Within the COMMENT of ack and silence, only
// -config is parsed as a flag.
func parseArgs(args []string) (invocation, error) {
	var in invocation
	flags, flagsEnded := in.newFlagSet(), false
	for len(args) > 0 {
		arg, consumedCount := args[0], 1
		name, _, hasValue := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		command := commands[in.command]
		inComment := command.acceptsComment && len(in.args) >= command.minArgs
		switch {
		case arg == "--" && !flagsEnded:
			flagsEnded = true
		case !flagsEnded && len(arg) > 1 && arg[0] == '-' && (!inComment || name == "config"):
			if !hasValue && (name == "config" || name == "since" || name == "until") {
				consumedCount = min(2, len(args))
			}
			if err := flags.Parse(args[:consumedCount]); err != nil {
				return in, err
			}
		case in.command == "":
			in.command = arg
		default:
			in.args = append(in.args, arg)
		}
		args = args[consumedCount:]
	}
	command, known := commands[in.command]
	switch {
	case in.command == "":
		return in, errors.New("no command")
	case in.command == "help":
		return in, flag.ErrHelp
	case !known:
		return in, fmt.Errorf("unknown command %q", in.command)
	case len(in.args) < command.minArgs || len(in.args) > command.maxArgs:
		return in, fmt.Errorf("wrong number of arguments for %s", in.command)
	}
	return in, nil
}
