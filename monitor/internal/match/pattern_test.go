package match

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPatternsMatchNamesAndPrefixes(t *testing.T) {
	var b PatternIndex[string]
	b.Add("named", "db", "web1")
	b.Add("prefixed", "web*")
	b.Add("all")
	for name, expected := range map[string][]string{"db": {"all", "named"}, "db2": {"all"}, "web": {"all", "prefixed"}, "web1": {"all", "prefixed", "named"}} {
		var actual []string
		b.ContainsFunc(name, func(v string) bool { actual = append(actual, v); return false })
		assert.ElementsMatch(t, expected, actual, name)
	}
}
