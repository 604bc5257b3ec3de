// Package match selects checks by name pattern and by search terms.
package match

import (
	"slices"
	"strings"
)

// PatternIndex maps patterns to values. A pattern is a check name, or a prefix
// followed by *. The cost of a lookup is independent of the number of patterns
// that do not match. The zero value is empty.
type PatternIndex[T any] struct{ byName, byPrefix map[string][]T }

// Add adds value for each of patterns, or for "*" if patterns is empty.
func (index *PatternIndex[T]) Add(value T, patterns ...string) {
	if index.byName == nil {
		index.byName, index.byPrefix = map[string][]T{}, map[string][]T{}
	}
	if len(patterns) == 0 {
		patterns = []string{"*"}
	}
	for _, pattern := range patterns {
		if prefix, hasWildcard := strings.CutSuffix(pattern, "*"); hasWildcard {
			index.byPrefix[prefix] = append(index.byPrefix[prefix], value)
		} else {
			index.byName[pattern] = append(index.byName[pattern], value)
		}
	}
}

// ContainsFunc reports whether predicate is true for a value whose pattern matches name.
func (index *PatternIndex[T]) ContainsFunc(name string, predicate func(T) bool) bool {
	for n := 0; n <= len(name) && len(index.byPrefix) > 0; n++ {
		if slices.ContainsFunc(index.byPrefix[name[:n]], predicate) {
			return true
		}
	}
	return slices.ContainsFunc(index.byName[name], predicate)
}
