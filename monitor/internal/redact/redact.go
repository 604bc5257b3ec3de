// Package redact removes secrets from text, also where the text quotes only part of one, or has re-encoded it.
package redact

import (
	"cmp"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/charmap"

	"github.com/bartender/bartender/internal/secretname"
)

// Placeholder is the text that replaces a secret.
const Placeholder = "[secret]"

// Lengths in bytes. The shorter a text is, the more likely it occurs in a message by chance.
const (
	minSubstringLength = 4  // a shorter secret is redacted only as a whole word
	gramLength         = 8  // a shorter fragment of a secret is not redacted
	minProseLength     = 16 // a shorter fragment is redacted only if isTokenLike
)

// Redactor replaces secrets. It is immutable, so any goroutine may use it.
type Redactor struct {
	words        map[string]bool           // redacted as whole words
	substrings   map[string]bool           // redacted anywhere; grams covers those of minProseLength or more
	grams        map[[gramLength]byte]bool // every substring of gramLength bytes of every secret
	allFragments bool                      // redact fragments that are not isTokenLike too
}

// New returns a Redactor for secrets.
func New(secrets []string) Redactor {
	r := Redactor{words: map[string]bool{}, substrings: map[string]bool{}, grams: map[[gramLength]byte]bool{}}
	for _, secret := range slices.Compact(slices.Sorted(slices.Values(secrets))) {
		r.addSecret(secret)
		// Command output is split at these separators.
		for field := range strings.FieldsFuncSeq(secret, func(r rune) bool { return r == '\n' || r == '|' }) {
			r.addSecret(field)
		}
		if u, err := url.Parse(strings.TrimSpace(secret)); err == nil && u.Host != "" {
			r.addURLComponents(u)
		}
	}
	return r
}

// NewForResponse returns a Redactor for the response to a request that contained secrets and
// possibleSecrets. It redacts every fragment of either that has at least 8 bytes.
func NewForResponse(secrets, possibleSecrets []string) Redactor {
	r := New(secrets)
	r.allFragments = true
	for _, s := range possibleSecrets {
		if len(s) >= gramLength {
			r.addSecret(s)
		}
	}
	return r
}

// addSecret adds secret, and its unescaped form, which is what Replace finds after it unescapes a
// text. It also adds secret decoded as Latin-1, which is how Python and Node.js read an HTTP header.
func (r Redactor) addSecret(secret string) {
	secret = strings.TrimSpace(secret)
	if secret == "" {
		return
	}
	if len(secret) < minSubstringLength && wordPattern.FindString(secret) == secret {
		r.words[secret] = true
		return
	}
	unescaped, _ := view{text: secret}.unescape()
	latin1, _ := charmap.ISO8859_1.NewDecoder().String(secret) // Every byte is valid.
	for _, s := range slices.Compact([]string{foldPlus(secret), foldPlus(unescaped.text), foldPlus(latin1)}) {
		if len(s) < minProseLength {
			r.substrings[s] = true
		}
		for i := range len(s) - gramLength + 1 {
			r.grams[getGram(s, i)] = true
		}
	}
}

// addURLComponents adds the components of u, which an error message can quote alone. It
// omits short ones that are ordinary words or numbers, such as "status" in a path.
func (r Redactor) addURLComponents(u *url.URL) {
	password, _ := u.User.Password()
	r.addSecret(password)
	names := []string{u.User.Username(), u.Host}
	components := append(strings.Split(u.Path, "/"), u.Path, u.RawQuery, u.Fragment)
	if host := u.Hostname(); host != "localhost" && !net.ParseIP(host).IsLoopback() {
		names = append(names, host, strings.ToLower(host))
		components = append(components, strings.Split(host, ".")...)
	}
	for name, values := range u.Query() {
		if secretname.Match(name) {
			names = append(names, values...)
		}
		components = append(components, values...)
	}
	for _, s := range components {
		if len(s) >= gramLength || isTokenLike(s) {
			names = append(names, s)
		}
	}
	for _, s := range names {
		switch {
		case len(s) < minSubstringLength:
		case len(s) < gramLength && wordPattern.FindString(s) == s:
			r.words[s] = true
		default:
			r.addSecret(s)
		}
	}
}

var (
	wordPattern = regexp.MustCompile(`[\pL\pN]+`)

	// tokenLikePattern matches a letter next to a digit, and a capital letter inside a word.
	tokenLikePattern = regexp.MustCompile(`\pL[_-]?\d|\d[_-]?\pL|\pL\p{Lu}`)
)

// isTokenLike reports whether s looks like part of a key, and not like words, a number or an address.
func isTokenLike(s string) bool { return tokenLikePattern.MatchString(s) }

// foldPlus replaces "+" with a space, so that a secret matches whether or not it was encoded as a form value.
func foldPlus(s string) string { return strings.ReplaceAll(s, "+", " ") }

func getGram(s string, index int) (gram [gramLength]byte) {
	copy(gram[:], s[index:])
	return gram
}

// span is the half-open range of bytes start..end.
type span struct{ start, end int }

// maxEscapeDepth is the number of nested escapings that Replace removes, as for a URL in JSON in HTML.
const maxEscapeDepth = 3

// Replace returns s with each secret replaced by [Placeholder].
func (r Redactor) Replace(s string) string {
	if len(r.words)+len(r.substrings)+len(r.grams) == 0 {
		return s
	}
	var spans []span
	v, changed := view{text: s}, true
	for depth := 0; changed && depth <= maxEscapeDepth; depth++ {
		for _, match := range slices.Concat(r.findSubstrings(v.text), r.findWords(v.text), r.findEncoded(v.text)) {
			spans = append(spans, v.toOriginal(match))
		}
		v, changed = v.unescape()
	}
	if len(spans) == 0 {
		return s
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	var output strings.Builder
	end := 0
	for _, match := range spans {
		if match.start >= end {
			output.WriteString(s[end:match.start])
			output.WriteString(Placeholder)
		}
		end = max(end, match.end)
	}
	return output.String() + s[end:]
}

// findSubstrings returns the secrets in s, and the fragments of secrets.
func (r Redactor) findSubstrings(s string) (spans []span) {
	s = foldPlus(s)
	for start := 0; start < len(s) && len(r.substrings) > 0; start++ {
		for end := start + 1; end <= len(s) && end-start < minProseLength; end++ {
			if r.substrings[s[start:end]] {
				spans = append(spans, span{start, end})
			}
		}
	}
	for i := 0; i+gramLength <= len(s); i++ {
		start := i
		for i+gramLength <= len(s) && r.grams[getGram(s, i)] {
			i++
		}
		if end := i - 1 + gramLength; i > start && (r.allFragments || end-start >= minProseLength || isTokenLike(s[start:end])) {
			spans = append(spans, span{start, end})
		}
	}
	return spans
}

func (r Redactor) findWords(s string) (spans []span) {
	if len(r.words) == 0 {
		return nil
	}
	for _, match := range wordPattern.FindAllStringIndex(s, -1) {
		if r.words[s[match[0]:match[1]]] {
			spans = append(spans, span{match[0], match[1]})
		}
	}
	return spans
}

// findEncoded returns the runs of base64 or hexadecimal in s that contain a secret when decoded.
func (r Redactor) findEncoded(s string) (spans []span) {
	for _, match := range base64Pattern.FindAllStringIndex(s, -1) {
		if slices.ContainsFunc(listDecodings(s[match[0]:match[1]]), func(decoded string) bool {
			return r.words[decoded] || slices.ContainsFunc(r.findSubstrings(decoded), func(m span) bool { return m.end-m.start >= minSubstringLength })
		}) {
			spans = append(spans, span{match[0], match[1]})
		}
	}
	return spans
}
