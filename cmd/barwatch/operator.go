package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"strings"
	"time"

	"github.com/bartender/bartender/monitor"
)

const (
	defaultRowLimit = 50               // without -all
	controlTimeout  = 10 * time.Second // recheck has none, because the check's own timeout applies
)

// rowLimit returns the number of rows to request, or 0 for all.
func (in invocation) rowLimit() int {
	if in.all {
		return 0
	}
	return defaultRowLimit
}

func showStatus(in invocation) error {
	q := monitor.Query{Match: strings.Join(in.args, " "), Limit: in.rowLimit()}
	s, err := sendControlRequest[monitor.Status](in.configFile, "status", controlRequest{Query: q}, controlTimeout)
	if err == nil {
		in.printStatus(s)
	}
	return err
}

func recheckNow(in invocation) error {
	c, err := sendControlRequest[monitor.CheckStatus](in.configFile, "recheck", controlRequest{Name: in.args[0]}, 0)
	if err != nil {
		return err
	}
	if in.json {
		printJSON(c)
	} else {
		printChecks(time.Now(), c)
	}
	if c.Recent[len(c.Recent)-1].Level != monitor.OK {
		return errFailureReported
	}
	return nil
}

func acknowledgeIncidents(in invocation) error {
	n, err := sendControlRequest[int](in.configFile, "ack", controlRequest{Name: in.args[0], Note: newNote(in.args[1:])}, controlTimeout)
	if err == nil {
		fmt.Println("acknowledged", formatCount(n, "incident"))
	}
	return err
}

func silenceChecks(in invocation) error {
	d, err := monitor.ParseDuration(in.args[1])
	if err != nil {
		return fmt.Errorf("%q %w", in.args[1], err)
	}
	n, err := sendControlRequest[int](in.configFile, "silence", controlRequest{Name: in.args[0], For: d, Note: newNote(in.args[2:])}, controlTimeout)
	if err == nil && d == 0 {
		fmt.Println("lifted the silence of", formatCount(n, "check"))
	} else if err == nil {
		fmt.Println("silenced", formatCount(n, "check"), "until", time.Now().Add(d).Format("2006-01-02 15:04:05 MST"))
	}
	return err
}

func newNote(words []string) monitor.Note {
	return monitor.Note{By: getOperatorName(), Comment: strings.Join(words, " ")}
}

// getOperatorName returns the name of the user who ran the command. Containers and cron jobs often do not set USER.
func getOperatorName() string {
	if name := cmp.Or(os.Getenv("SUDO_USER"), os.Getenv("USER")); name != "" {
		return name
	}
	uid := strconv.Itoa(os.Getuid())
	if account, err := user.LookupId(uid); err == nil {
		return account.Username
	}
	return "uid " + uid
}

func showHistory(in invocation) error {
	q := monitor.HistoryQuery{Match: strings.Join(in.args, " "), Since: in.since, Until: in.until, Limit: in.rowLimit()}
	h, err := sendControlRequest[monitor.History](in.configFile, "history", controlRequest{History: q}, controlTimeout)
	if errors.Is(err, errNotRunning) {
		statePath, _ := in.configFile.readStatePath() // sendControlRequest has just read it without error.
		h, err = monitor.ReadHistory(statePath, q)
	}
	if err != nil {
		return err
	}
	if in.json {
		printJSON(h)
		return nil
	}
	printIncidents(h)
	printUptime(h)
	return nil
}
