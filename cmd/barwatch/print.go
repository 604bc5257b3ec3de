package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/bartender/bartender/monitor"
)

func formatCount(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

func (in invocation) printStatus(s monitor.Status) {
	if in.json {
		printJSON(s)
		return
	}
	fmt.Printf("%s: %s\n", s.Instance, s.Summary())
	for _, fault := range s.Faults {
		fmt.Println("FAULT:", fault)
	}
	fmt.Println()
	printChecks(s.Time, s.Checks...)
	if s.Omitted > 0 {
		fmt.Printf("and %d more; -all lists them\n", s.Omitted)
	}
}

func printJSON[T monitor.Status | monitor.CheckStatus | monitor.History](v T) {
	e := json.NewEncoder(os.Stdout)
	e.SetIndent("", "  ")
	e.Encode(v)
}

func newTableWriter() *tabwriter.Writer { return tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0) }

func printChecks(now time.Time, checks ...monitor.CheckStatus) {
	w := newTableWriter()
	defer w.Flush()
	fmt.Fprintln(w, "STATE\tSINCE\tCHECK\tCHECKED\tTOOK\tCAUSE")
	for _, c := range checks {
		since, checked := "-", "-"
		if c.Incident != nil {
			since = monitor.Clock(c.Incident.Since, now)
		}
		if !c.Checked.IsZero() {
			checked = monitor.Age(now.Sub(c.Checked)) + " ago"
		}
		if remarks := c.Remarks(); remarks != nil {
			c.Cause += " [" + strings.Join(remarks, "; ") + "]"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\n", c.State, since, c.Name, checked, cmp.Or(c.Latency(), "-"), c.Cause)
	}
}

// maxGapRows limits how many entries of History.Unwatched are printed.
const maxGapRows = 5

func printIncidents(h monitor.History) {
	w := newTableWriter()
	defer w.Flush()
	if len(h.Incidents) == 0 {
		fmt.Fprintln(w, "No incidents.")
	} else {
		fmt.Fprintln(w, "FROM\tTO\tLENGTH\tWORST\tCHECK\tCAUSE")
	}
	for _, i := range h.Incidents {
		end, cause := "still open", i.Cause
		if !i.Ended.IsZero() {
			end = monitor.Clock(i.Ended, i.Began.Local())
		}
		if i.Ack != nil {
			cause += " [" + strings.TrimSpace("acknowledged "+i.Ack.String()) + "]"
		}
		if i.Removed {
			cause += " [the check was removed]"
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%s\n", i.Began.Local().Format(time.DateTime), end, monitor.Age(i.Length(h.Time)), i.Level, i.Check, cause)
	}
	if h.Omitted > 0 {
		fmt.Fprintf(w, "and %d earlier; -all, -since and -until list them\n", h.Omitted)
	}
	for _, gap := range h.Unwatched[:min(len(h.Unwatched), maxGapRows)] {
		fmt.Fprintf(w, "Not watched from %s to %s (%s).\n", gap.From.Local().Format(time.DateTime), monitor.Clock(gap.To, gap.From.Local()), monitor.Age(gap.To.Sub(gap.From)))
	}
	if len(h.Unwatched) > maxGapRows {
		fmt.Fprintln(w, "There are earlier gaps too; -json lists them.")
	}
}

func printUptime(h monitor.History) {
	w := newTableWriter()
	defer w.Flush()
	fmt.Fprintln(w, "\nUPTIME\tDAY\tWEEK\tMONTH\tYEAR")
	rows := h.Checks
	if len(rows)+h.ChecksOmitted > 1 {
		rows = append([]monitor.CheckUptime{{Name: "(all of them)", Uptimes: h.Uptime}}, rows...)
	}
	for _, row := range rows {
		fmt.Fprint(w, row.Name)
		for _, u := range row.All() {
			fmt.Fprint(w, "\t", u)
			if caveat := u.Doubt(); caveat != "" {
				fmt.Fprintf(w, " (%s)", caveat)
			}
		}
		fmt.Fprintln(w)
	}
	if h.ChecksOmitted > 0 {
		fmt.Fprintf(w, "and %d more; -all lists them\n", h.ChecksOmitted)
	}
}
