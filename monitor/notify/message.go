package notify

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/bartender/bartender/monitor"
)

// selectLatestPerCheck returns the last notice of each check, in order of each check's first
// appearance. A Remedied notice does not replace an earlier notice.
func selectLatestPerCheck(notices []monitor.Notice) (latest []monitor.Notice) {
	indexByCheck := map[string]int{}
	for _, n := range notices {
		i, seen := indexByCheck[n.Check]
		switch {
		case !seen:
			indexByCheck[n.Check] = len(latest)
			latest = append(latest, n)
		case n.Kind != monitor.Remedied:
			latest[i] = n
		}
	}
	return latest
}

// formatTitle returns the title of one notice or of a digest, such as "2 CRITICAL, 1 RECOVERED on
// web1: database and 2 more".
func formatTitle(notices []monitor.Notice) string {
	latest := selectLatestPerCheck(notices)
	if len(latest) == 1 {
		return latest[0].Title()
	}
	counts := map[string]int{}
	for _, n := range latest {
		switch {
		case n.Removed:
			counts["removed"]++
		case n.Kind == monitor.Recovery:
			counts["recovered"]++
		default:
			counts[n.Level.String()]++
		}
	}
	var parts []string
	for _, state := range []string{"critical", "warning", "recovered", "removed"} {
		if counts[state] > 0 {
			parts = append(parts, fmt.Sprint(counts[state], " ", strings.ToUpper(state)))
		}
	}
	return fmt.Sprintf("%s on %s: %s and %d more", strings.Join(parts, ", "), latest[0].Instance, latest[0].Check, len(latest)-1)
}

// findWorstLevel returns the highest level among the latest notices of the checks.
func findWorstLevel(notices []monitor.Notice) monitor.Level {
	return slices.MaxFunc(selectLatestPerCheck(notices), func(a, b monitor.Notice) int { return int(a.Level) - int(b.Level) }).Level
}

// computeMessageID returns the ID of a single notice, or for a digest a hash of all the IDs.
func computeMessageID(notices []monitor.Notice) string {
	if len(notices) == 1 {
		return notices[0].ID
	}
	hash := sha256.New()
	for _, n := range notices {
		fmt.Fprintln(hash, n.ID)
	}
	return fmt.Sprintf("digest-%x", hash.Sum(nil)[:10])
}

// formatter builds messages in which a service will find no links, mentions or formatting.
// escapeText is applied to titles and descriptions, and escapeCode to causes.
type formatter struct{ escapeText, escapeCode func(string) string }

func identity(s string) string { return s }

var plainTextFormatter = formatter{identity, identity}

// formatBody returns the text after the title, in at most maxBytes bytes. If a digest is too long,
// it keeps only the latest notice of each check, and appends the number of omitted notices.
func (f formatter) formatBody(notices []monitor.Notice, maxBytes int) string {
	if len(notices) == 1 {
		n := notices[0]
		body := f.escapeCode(n.Cause)
		if description := "\n" + f.escapeText(n.Description); n.Description != "" && len(body)+len(description) <= maxBytes {
			body += description
		}
		return truncateUTF8(body, maxBytes)
	}
	var lines []string
	for i, n := range notices {
		lines = append(lines, f.formatLine(n))
		if i == 0 && n.Description != "" { // The first notice is the most likely root cause.
			lines = append(lines, f.escapeText(n.Description))
		}
	}
	if joined := strings.Join(lines, "\n"); len(joined) <= maxBytes {
		return joined
	}
	const maxFooterBytes = len("and 1000000 more notices")
	var body strings.Builder
	omittedCount := len(notices)
	for _, n := range selectLatestPerCheck(notices) {
		line := f.formatLine(n) + "\n"
		if body.Len()+len(line)+maxFooterBytes > maxBytes {
			break
		}
		body.WriteString(line)
		omittedCount--
	}
	if omittedCount == 0 {
		return strings.TrimSuffix(body.String(), "\n")
	}
	return fmt.Sprintf("%sand %d more notices", &body, omittedCount)
}

// formatLine returns the line for n in a digest.
func (f formatter) formatLine(n monitor.Notice) string {
	return f.escapeText(n.Title()) + " – " + f.escapeCode(n.Cause)
}

// formatMessage returns the title and the body, in at most maxBytes bytes.
func (f formatter) formatMessage(notices []monitor.Notice, maxBytes int) string {
	header := f.escapeText(formatTitle(notices)) + "\n"
	return header + f.formatBody(notices, maxBytes-len(header))
}

func truncateUTF8(s string, maxBytes int) string {
	if len(s) <= maxBytes {
		return s
	}
	return strings.ToValidUTF8(s[:max(maxBytes, 0)], "")
}
