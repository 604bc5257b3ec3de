package redact

import (
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"html"
	"net/url"
	"regexp"
	"strconv"
	"strings"
)

// view is a text after zero or more calls of unescape.
type view struct {
	text    string
	origins []span // for each byte of text, its source in the original; nil if text is the original
}

// toOriginal maps a non-empty span of v.text to the original text.
func (v view) toOriginal(s span) span {
	if v.origins == nil {
		return s
	}
	return span{v.origins[s.start].start, v.origins[s.end-1].end}
}

// escapePattern matches one escape sequence of a URL, of HTML, or of a string in JSON, Go or Python.
var escapePattern = regexp.MustCompile(`%[[:xdigit:]]{2}|&#?\w+;|` +
	`\\u[dD][89abAB][[:xdigit:]]{2}\\u[[:xdigit:]]{4}|\\(u[[:xdigit:]]{4}|U[[:xdigit:]]{8}|x[[:xdigit:]]{2}|[abfnrtv"'/\\])`)

// unescape decodes each escape sequence in v once, and reports whether there was any.
func (v view) unescape() (_ view, changed bool) {
	if !strings.ContainsAny(v.text, `%&\`) {
		return v, false
	}
	var text strings.Builder
	origins := make([]span, 0, len(v.text))
	index := 0
	copyUntil := func(end int) {
		text.WriteString(v.text[index:end])
		for ; index < end; index++ {
			origins = append(origins, v.toOriginal(span{index, index + 1}))
		}
	}
	for _, match := range escapePattern.FindAllStringIndex(v.text, -1) {
		copyUntil(match[0])
		decoded := decodeEscape(v.text[match[0]:match[1]])
		text.WriteString(decoded)
		for range len(decoded) {
			origins = append(origins, v.toOriginal(span{match[0], match[1]}))
		}
		index = match[1]
	}
	copyUntil(len(v.text))
	return view{text.String(), origins}, text.Len() != len(v.text)
}

// decodeEscape decodes a match of escapePattern. It returns an invalid one unchanged.
func decodeEscape(escape string) (decoded string) {
	var err error
	switch {
	case escape[0] == '%':
		decoded, err = url.PathUnescape(escape)
	case escape[0] == '&':
		decoded = html.UnescapeString(escape)
	case escape[1] == 'u':
		err = json.Unmarshal([]byte(`"`+escape+`"`), &decoded)
	case escape[1] == '/' || escape[1] == '\'':
		decoded = escape[1:]
	default:
		decoded, err = strconv.Unquote(`"` + escape + `"`)
	}
	if err != nil {
		return escape
	}
	return decoded
}

var (
	// base64Pattern matches both alphabets of base64, and therefore also hexadecimal.
	base64Pattern = regexp.MustCompile(`[\w+/-]{6,}={0,2}`)

	toStandardAlphabet = strings.NewReplacer("-", "+", "_", "/", "=", "")
)

// listDecodings decodes a match of base64Pattern as base64 and as hexadecimal. It
// tries each alignment, because the match may begin with text that is not encoded.
func listDecodings(encoded string) (decodings []string) {
	encoded = toStandardAlphabet.Replace(encoded)
	for offset := range 4 {
		decoded, _ := base64.RawStdEncoding.DecodeString(encoded[offset:]) // On an error, this is the valid prefix.
		decodings = append(decodings, string(decoded))
		if decoded, _ = hex.DecodeString(encoded[offset:]); len(decoded) >= minSubstringLength {
			decodings = append(decodings, string(decoded))
		}
	}
	return decodings
}
