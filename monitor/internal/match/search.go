package match

import (
	"cmp"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// FoldText returns s case-folded and without diacritics, for searching.
func FoldText(s string) string {
	if !strings.ContainsFunc(s, func(r rune) bool { return r > unicode.MaxASCII }) {
		return strings.ToLower(s)
	}
	return strings.Map(func(r rune) rune {
		if unicode.Is(unicode.Mn, r) {
			return -1
		}
		return cmp.Or(baseLetters[r], r)
	}, norm.NFKD.String(cases.Fold().String(s)))
}

// baseLetters maps letters that NFKD does not decompose to the ASCII letters that users type for them.
var baseLetters = map[rune]rune{'ø': 'o', 'ł': 'l', 'đ': 'd', 'ħ': 'h', 'ı': 'i'}

// Terms is the folded words of a search query.
type Terms []string

// ParseTerms folds query and splits it at white space.
func ParseTerms(query string) Terms { return strings.Fields(FoldText(query)) }

// Matches reports whether folded, a result of [FoldText], contains all of terms.
func (terms Terms) Matches(folded string) bool {
	return !slices.ContainsFunc(terms, func(term string) bool { return !strings.Contains(folded, term) })
}

// Unmatched returns the terms that folded, a result of [FoldText], does not contain.
func (terms Terms) Unmatched(folded string) Terms {
	return slices.DeleteFunc(slices.Clone(terms), func(term string) bool { return strings.Contains(folded, term) })
}

// MatchesTexts reports whether each of terms is in one of texts, which need not be folded.
func (terms Terms) MatchesTexts(texts ...string) bool {
	return len(terms) == 0 || terms.Matches(FoldText(strings.Join(texts, " ")))
}

// MayMatchJSON is a prefilter for MatchesTexts. It returns false only if that would for every
// selection of the strings in encoded.
func (terms Terms) MayMatchJSON(encoded []byte) bool {
	folded := FoldText(string(encoded))
	return !slices.ContainsFunc(terms, func(term string) bool {
		return !strings.ContainsAny(term, `"\<>&`) && !strings.Contains(folded, term) // JSON escapes those characters.
	})
}
