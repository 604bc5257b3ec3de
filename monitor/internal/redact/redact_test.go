package redact

import (
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"html"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
)

func stripQuotes(s string) string { return s[1 : len(s)-1] }

var escapers = map[string]func(string) string{
	"none": func(s string) string { return s },
	"form": url.QueryEscape,
	"path": url.PathEscape,
	"html": html.EscapeString,
	"go":   func(s string) string { return stripQuotes(strconv.QuoteToASCII(s)) },
	"lowercase percent": func(s string) string {
		return regexp.MustCompile(`%..`).ReplaceAllStringFunc(url.QueryEscape(s), strings.ToLower)
	},
	"php json": func(s string) string {
		quoted, _ := json.Marshal(s)
		return strings.ReplaceAll(stripQuotes(string(quoted)), "/", `\/`)
	},
	"json, all escaped": func(s string) (escaped string) {
		for _, unit := range utf16.Encode([]rune(s)) {
			escaped += fmt.Sprintf(`\u%04X`, unit)
		}
		return escaped
	},
}

var sampleSecrets = []string{"k9/Qz+7x/Lm2=", "grün-Käse7", `a "b" & <c>`, "pass🔑word", "hunter2", `50%41 \n off`, "correct horse battery staple"}

func TestSecretIsRedactedUnderAnyTwoEscapings(t *testing.T) {
	for _, secret := range sampleSecrets {
		r := New([]string{secret})
		for innerName, inner := range escapers {
			for outerName, outer := range escapers {
				assert.Equal(t, "key: [secret].", r.Replace("key: "+outer(inner(secret))+"."), "%q, %s, %s", secret, innerName, outerName)
			}
		}
	}
}

func TestSecretIsRedactedAfterBeingDecodedAsLatin1(t *testing.T) {
	assert.Equal(t, `key "[secret]"`, New([]string{"p@ss/wörd"}).Replace(`key "p@ss\/w\u00c3\u00b6rd"`))
}

func TestSecretIsRedactedInsideBase64AndHexadecimal(t *testing.T) {
	for _, secret := range sampleSecrets {
		r := New([]string{secret})
		for _, encode := range []func([]byte) string{base64.StdEncoding.EncodeToString, base64.RawURLEncoding.EncodeToString, hex.EncodeToString} {
			for _, prefix := range []string{"", "a:", "ann:", "anna:"} {
				for name, escape := range escapers {
					assert.Equal(t, "key: [secret].", r.Replace("key: "+escape(encode([]byte(prefix+secret)))+"."), "%q, %s", prefix+secret, name)
				}
			}
		}
	}
}

func TestEachComponentOfSecretURLIsRedacted(t *testing.T) {
	r := New([]string{"https://deploy:p%40ss@Qx7tenant.chat.test:8443/status/T0A1/privatetopic/Zk3vB9xW2mQ7rLp5?key=plum&room=R2d2#Frag9"})
	for _, component := range []string{
		"deploy", "p@ss", "p%40ss", "Qx7tenant", "qx7tenant.chat.test", "Qx7tenant.chat.test:8443", "T0A1", "privatetopic",
		"Zk3vB9xW2mQ7rLp5", "Zk3vB9xW", "2mQ7rLp5", "/status/T0A1", "plum", "R2d2", "Frag9",
	} {
		assert.Equal(t, "no [secret] here", r.Replace("no "+component+" here"), component)
	}
}

func TestOrdinaryTextIsNotRedacted(t *testing.T) {
	r := New([]string{"http://127.0.0.1:8081/api/status?v=2", "my-connection-pool", "db.example.com", "10.0.0.17:5432", "3"})
	for _, text := range []string{
		"status 503 Service Unavailable, expected 200", "dial tcp 127.0.0.1:9090: connection refused",
		"lookup www.example.com: no such host", "dial tcp 10.0.0.18:5432: 100% of 2 tries & a \\ failed",
	} {
		assert.Equal(t, text, r.Replace(text))
	}
}

func FuzzReplace(f *testing.F) {
	f.Add(`\ud83d\u0041 &#0; %ff \U99999999`, "k9/Qz+7x")
	f.Fuzz(func(t *testing.T, text, secret string) {
		secret = "s3cr" + strings.TrimSpace(secret)
		assert.Contains(t, New([]string{secret}).Replace(text+secret+text), Placeholder)
	})
}
