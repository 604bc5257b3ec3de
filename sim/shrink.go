package sim

import (
	"regexp"
	"slices"
	"strings"
)

// shrinkFaults returns a subset of ids with which the failure still occurs. reproduce runs the
// test with a candidate; if the failure occurs, it returns the IDs that were in fact injected.
//
// It omits ranges of IDs, and halves their length until omitting any single one makes the failure
// disappear. If reproduce returns an error, it returns that with the smallest subset so far.
func shrinkFaults(ids []string, reproduce func(candidate []string) (injected []string, failed bool, err error)) ([]string, error) {
	for length := len(ids); length > 0; {
		shrunk := false
		for start := 0; start < len(ids); {
			injected, failed, err := reproduce(slices.Concat(ids[:start], ids[min(start+length, len(ids)):]))
			switch {
			case err != nil:
				return ids, err
			case failed:
				ids, shrunk = injected, true
			default:
				start += length
			}
		}
		if length > 1 || !shrunk {
			length /= 2
		}
	}
	return ids, nil
}

var sourceLocationPattern = regexp.MustCompile(`^\s*\S+:\d+:`)

// getFailureSignature identifies the kind of a failure, so that shrinking does not replace it by
// another: it is the source location of the first error, or else the first line of the cause.
func (r *runResult) getFailureSignature() string {
	if len(r.Errors) > 0 {
		return sourceLocationPattern.FindString(r.Errors[0])
	}
	firstLine, _, _ := strings.Cut(r.Cause, "\n")
	return firstLine
}

func newFaultFilter(ids []string) faultFilter {
	filter := faultFilter{}
	for _, id := range ids {
		filter[id] = true
	}
	return filter
}
