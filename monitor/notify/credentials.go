package notify

import (
	"encoding/base64"
	"encoding/json"
	"html"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/bartender/bartender/internal/secretname"
	"github.com/bartender/bartender/monitor/internal/redact"
)

// credentials are the values in a request that may grant access. A receiver can echo them in an
// error response, which is stored and displayed. The Monitor redacts only Config.Secrets, which
// does not include literal values in an action's settings.
type credentials struct {
	definite []string // redacted regardless of length
	possible []string // each substring of at least 8 bytes is redacted
}

// addNamedValue adds value as a definite credential if secretname.Match(name), and otherwise as a possible one.
func (c *credentials) addNamedValue(name, value string) {
	if secretname.Match(name) {
		c.definite = append(c.definite, value)
	} else {
		c.possible = append(c.possible, value)
	}
}

// collectCredentials returns the credentials in e's URL, headers and body.
func (e endpoint) collectCredentials() credentials {
	c := credentials{slices.Clone(e.bodyCredentials.definite), slices.Clone(e.bodyCredentials.possible)}
	for name, value := range e.headers {
		words := strings.Fields(value)
		c.possible = append(c.possible, words...)
		if len(words) > 0 { // The last word, because a scheme such as Bearer may come first.
			c.addNamedValue(name, words[len(words)-1])
		}
	}
	u, err := url.Parse(e.url)
	if err != nil {
		return c
	}
	isSeparator := func(r rune) bool { return strings.ContainsRune("/?&=", r) }
	c.possible = append(c.possible, strings.FieldsFunc(u.Path+"/"+u.RequestURI(), isSeparator)...)
	c.possible = append(c.possible, u.Hostname())
	for name, values := range u.Query() {
		for _, value := range values {
			c.addNamedValue(name, value)
		}
	}
	if u.User != nil {
		password, _ := u.User.Password()
		c.possible = append(c.possible, u.User.Username())
		c.definite = append(c.definite, password, encodeBase64(u.User.Username()+":"+password))
	}
	return c
}

func encodeBase64(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }

var (
	jsonKeyPattern      = regexp.MustCompile(`"[A-Za-z_.-]+"\s*:`)
	unquotedRunPattern  = regexp.MustCompile(`(?s)(\\.|[^"\\])+`)
	alphanumericPattern = regexp.MustCompile(`[\pL\pN]`)

	// namedValuePattern matches "name": "value", name=value and <name>value.
	namedValuePattern = regexp.MustCompile(`([\w-]+)["']?\s*[:=>]\s*(?:"([^"{]+)|'([^'{]+)|([^\s"'&<,{}\[\]]+))`)
)

// extractTemplateCredentials treats all literal text in a body template as a possible credential,
// except JSON keys, which a useful error message mentions.
func extractTemplateCredentials(template string) (c credentials) {
	for _, text := range unquotedRunPattern.FindAllString(jsonKeyPattern.ReplaceAllString(template, `"`), -1) {
		if alphanumericPattern.MatchString(text) {
			c.possible = append(c.possible, listDecodings(text)...)
		}
	}
	for _, match := range namedValuePattern.FindAllStringSubmatch(template, -1) {
		name, value := match[1], strings.Join(match[2:], "")
		for _, decoded := range listDecodings(value) {
			c.addNamedValue(name, decoded)
		}
	}
	return c
}

// listDecodings returns text unchanged, and decoded as XML, as a form value and as a JSON string.
func listDecodings(text string) []string {
	decodings := []string{text, html.UnescapeString(text)}
	if formDecoded, err := url.QueryUnescape(text); err == nil {
		decodings = append(decodings, formDecoded)
	}
	var jsonDecoded string
	if err := json.Unmarshal([]byte(`"`+text+`"`), &jsonDecoded); err == nil {
		decodings = append(decodings, jsonDecoded)
	}
	return slices.Compact(decodings)
}

// redactResponse returns response on one line, with the credentials redacted. It matches
// substrings, because a response may be truncated or may quote only part of a credential.
func (c credentials) redactResponse(response string) string {
	return strings.Join(strings.Fields(redact.NewForResponse(c.definite, c.possible).Replace(response)), " ")
}
