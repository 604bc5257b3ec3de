package probe

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

func startHTTPServer(t *testing.T, h http.HandlerFunc) string {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return server.URL
}

func startStaticServer(t *testing.T, header, value, body string) string {
	return startHTTPServer(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set(header, value)
		io.WriteString(w, body)
	})
}

// newCertificate returns a self-signed certificate for name, issued 90 days ago, and the path of its PEM file.
func newCertificate(t *testing.T, name string, remaining time.Duration) (tls.Certificate, string) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{DNSNames: []string{name}, NotBefore: time.Now().Add(-90 * day), NotAfter: time.Now().Add(remaining)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	file := writeFile(t, t.TempDir()+"/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}, file
}

// startTLSServer starts a server that presents the certificate matching the SNI name, or else certs[0].
func startTLSServer(t *testing.T, h http.HandlerFunc, certs ...tls.Certificate) string {
	server := httptest.NewUnstartedServer(h)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.TLS = &tls.Config{Certificates: certs}
	server.StartTLS()
	t.Cleanup(server.Close)
	return server.URL
}

func TestHostHeaderSelectsTheCertificate(t *testing.T) {
	echoRequest := func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, r.Host, " ", r.TLS.NegotiatedProtocol, " ", string(body))
	}
	host := map[string]string{"Host": "bücher.test"}
	other, otherCA := newCertificate(t, "localhost", 300*day)
	valid, ca := newCertificate(t, "xn--bcher-kva.test", 60*day)
	expired, _ := newCertificate(t, "xn--bcher-kva.test", -day)
	assertResult(t, HTTP{URL: startTLSServer(t, echoRequest, other, valid), Headers: host, CA: ca, Contains: "xn--bcher-kva.test http/1.1"}, "ok: 200 OK; the certificate has 59d")
	assertResult(t, HTTP{URL: startTLSServer(t, echoRequest, other, expired), Headers: host, Insecure: true}, "critical: the certificate expired")

	gateway := startTLSServer(t, echoRequest, other)
	assertResult(t, HTTP{URL: gateway, Headers: host, CA: otherCA}, "critical: .*not xn--bcher-kva.test")
	assertResult(t, HTTP{URL: strings.Replace(gateway, "127.0.0.1", "localhost", 1), Headers: host, CA: otherCA, Method: "POST", Body: "sent", Contains: "sent"}, "ok")
}

func TestCertificateNearExpiryIsCriticalButAdvisory(t *testing.T) {
	cert, ca := newCertificate(t, "shop.test", 2*day)
	url := startTLSServer(t, func(http.ResponseWriter, *http.Request) {}, cert)
	for _, p := range []monitor.Probe{
		HTTP{URL: url, Insecure: true},
		TCP{Address: strings.TrimPrefix(url, "https://"), TLS: true, ServerName: "shop.test", CA: ca, Send: "GET / HTTP/1.0\r\n\r\n", Expect: "HTTP/1.0 200"},
	} {
		r := p.Check(t.Context())
		assert.Equal(t, monitor.Critical, r.Level)
		assert.Contains(t, r.Cause, "expires in 47h")
		assert.True(t, r.Advisory)
	}
	assertResult(t, TCP{Address: strings.TrimPrefix(url, "https://"), TLS: true, CA: ca}, "critical: tls: failed to verify")
}

func TestExpiryUsesLongestValidChain(t *testing.T) {
	expiringIn := func(days time.Duration) *x509.Certificate {
		return &x509.Certificate{NotAfter: time.Now().Add(days * day)}
	}
	leaf := expiringIn(60)
	assert.Same(t, leaf, findLimitingCertificate(&tls.ConnectionState{VerifiedChains: [][]*x509.Certificate{{leaf, expiringIn(1)}, {leaf, expiringIn(900)}}}))
}

func TestRedirectForwardsCredentialsOnlyToSameServer(t *testing.T) {
	echoRequest := func(w http.ResponseWriter, r *http.Request) {
		user, _, _ := r.BasicAuth()
		fmt.Fprintf(w, "%s|%s|%s|%s|%s|%s", r.Host, user, r.Header.Get("X-Key"), r.Header.Get("Cookie"), r.UserAgent(), r.Header.Get("Accept-Language"))
	}
	siteURL := startHTTPServer(t, func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("to") == "" {
			echoRequest(w, r)
			return
		}
		http.SetCookie(w, &http.Cookie{Name: "session", Value: "1"})
		http.Redirect(w, r, r.FormValue("to"), http.StatusFound)
	})
	urlWithCredentials := strings.Replace(siteURL, "://", "://ann:pw@", 1)
	headers := map[string]string{"X-Key": "k", "User-Agent": "me", "Accept-Language": "de"}
	assertResult(t, HTTP{URL: urlWithCredentials + "?to=" + siteURL, Headers: headers, Contains: "|ann|k|session=1|me|de"}, "ok")
	assertResult(t, HTTP{URL: urlWithCredentials + "?to=" + startTLSServer(t, echoRequest), Insecure: true, Headers: headers, Contains: "|ann|k|session=1|me|de"}, "ok")
	otherOrigin := strings.Replace(startHTTPServer(t, echoRequest), "127.0.0.1", "localhost", 1)
	assertResult(t, HTTP{URL: urlWithCredentials + "?to=" + otherOrigin, Headers: headers, Contains: "||||me|de"}, "ok")

	// A redirect to the name in the Host header goes to the server in the URL.
	headers["Host"] = "localhost:1"
	assertResult(t, HTTP{URL: urlWithCredentials + "?to=http://LOCALHOST:1/next", Headers: headers, Contains: ":1|ann|k|"}, "ok")
	assertResult(t, HTTP{URL: urlWithCredentials + "?to=/next", Headers: headers, Contains: "localhost:1|ann|k|session=1|"}, "ok")
}

func TestURLsAreEncodedAsABrowserWould(t *testing.T) {
	url := startHTTPServer(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/login" {
			w.Header().Set("Location", "/a%2Fb c?scope=openid größe")
			w.WriteHeader(http.StatusFound)
		}
		fmt.Fprint(w, r.RequestURI, " ", r.Header.Get("Content-Type"), ".")
	})
	for _, path := range []string{"/login", "/a%2Fb c?scope=openid größe", "/a%2Fb%20c?scope=openid%20gr%C3%B6%C3%9Fe#top"} {
		assertResult(t, HTTP{URL: url + path, Contains: "/a%2Fb%20c?scope=openid%20gr%C3%B6%C3%9Fe ."}, "ok")
	}
	assertResult(t, HTTP{URL: url, Method: "POST", Body: `{"a": 1}`, Contains: "application/json."}, "ok")
}

func TestCompressedBodiesAreDecompressed(t *testing.T) {
	for _, tc := range []struct {
		coding    string
		newWriter func(io.Writer) io.WriteCloser
	}{
		{"gzip", func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) }},
		{"deflate", func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) }},
		{"deflate", func(w io.Writer) io.WriteCloser { z, _ := flate.NewWriter(w, 5); return z }},
		{"br", func(w io.Writer) io.WriteCloser { return brotli.NewWriter(w) }},
		{"zstd", func(w io.Writer) io.WriteCloser { z, _ := zstd.NewWriter(w); return z }},
	} {
		var body bytes.Buffer
		z := tc.newWriter(&body)
		io.WriteString(z, strings.Repeat("the shop is open. ", 100))
		require.NoError(t, z.Close())
		h := HTTP{URL: startStaticServer(t, "Content-Encoding", tc.coding, body.String()), Contains: "open. the shop is open. the",
			Headers: map[string]string{"accept-encoding": tc.coding}, ExpectHeaders: map[string]string{"Content-Encoding": tc.coding}}
		assertResult(t, h, "ok")
		assertResult(t, HTTP{URL: startStaticServer(t, "Content-Encoding", tc.coding, body.String()[:body.Len()/2])}, "critical: reading the body")
	}
}

func TestBodiesAreDecodedFromTheirCharset(t *testing.T) {
	for _, tc := range [][2]string{
		{"text/html; charset=ISO-8859-1", "ge\xf6ffnet"},
		{"text/html; charset=ISO-8859-1", "geöffnet"},
		{"text/html", "<meta charset=macintosh>ge\x9affnet"},
		{"text/plain", "\xff\xfeg\x00e\x00\xf6\x00f\x00f\x00"},
	} {
		url := startStaticServer(t, "Content-Type", tc[0], tc[1])
		assertResult(t, HTTP{URL: url, Contains: "geöff"}, "ok")
		assertResult(t, HTTP{URL: url, Contains: "geüff"}, "critical")
	}
}

func TestListsAndRangesOfStatuses(t *testing.T) {
	url := startHTTPServer(t, func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, "/", http.StatusFound) })
	parseRanges := func(texts ...string) []StatusRange {
		all := make([]StatusRange, len(texts))
		for i, text := range texts {
			require.NoError(t, all[i].UnmarshalText([]byte(text)))
		}
		return all
	}
	assertResult(t, HTTP{URL: url, Statuses: parseRanges("200 - 399")}, "ok: 302")
	assertResult(t, HTTP{URL: url, Statuses: parseRanges("2XX", "301", "401-403")}, "critical: status 302 Found, expected 2xx or 301 or 401-403$")
}

func TestJSONAssertions(t *testing.T) {
	url := startStaticServer(t, "Content-Type", "application/json", "\ufeff"+`{"ok": false, "status": "up", "version": "1.10", "lag": "0.5",
		"id": 9007199254740993, "error": null, "jobs": [{"age": 1.0}, {"age": 70}], "a.b": 1}`)
	for _, tc := range [][3]string{
		{"ok", "true", "critical: ok in the JSON is false, expected true$"},
		{"ok", "false", "ok"},
		{"status", "up", "ok"},
		{"status", "!= up", "critical: status in the JSON is not as expected: != up$"},
		{"status", "> 0", "critical"},
		{"version", "1.1", "critical"},
		{"lag", "<= 0.5", "ok"},
		{"id", "9007199254740992", "critical"},
		{"error", "null", "ok"},
		{"jobs.#", ">= 2", "ok"},
		{"$.jobs[0].age", "1", "ok"},
		{"jobs.1.age", "<60", "critical: jobs.1.age in the JSON is 70, expected < 60$"},
		{`a\.b`, "1", "ok"},
		{"db.up", "!= false", "critical: the JSON has no db.up$"},
	} {
		assertResult(t, HTTP{URL: url, JSON: map[string]string{tc[0]: tc[1]}}, tc[2])
	}
	assertResult(t, HTTP{URL: startStaticServer(t, "Server", "x", `{"ok": true`), JSON: map[string]string{"ok": "true"}}, "critical: the body is not JSON")
}

func TestStalledBodiesAreEvictedForActiveBody(t *testing.T) {
	const bodyCount = 60
	partialBody := make([]byte, 900_000)
	readErrors := make(chan error, bodyCount)
	var stalled []*io.PipeWriter
	for range bodyCount {
		r, w := io.Pipe()
		go func() {
			_, _, err := readBuffered(r, true)
			readErrors <- err
		}()
		w.Write(partialBody)
		stalled = append(stalled, w)
	}
	bufferedBodies.Lock()
	assert.LessOrEqual(t, bufferedBodies.blockCount*blockSize, maxBufferedBytes)
	bufferedBodies.Unlock()
	assertResult(t, HTTP{URL: startStaticServer(t, "Server", "x", "<html>"+strings.Repeat("x", 900_000)+"</html>"), Matches: regexp.MustCompile(`^<html>x`), Contains: "x</html>"}, "ok")

	stalled[0].Close()
	assert.True(t, monitor.Failed(<-readErrors).Inconclusive, "an evicted body that reaches EOF gives an inconclusive result")
	for _, w := range stalled[1:] {
		w.CloseWithError(os.ErrDeadlineExceeded)
		assert.Equal(t, os.ErrDeadlineExceeded, <-readErrors)
	}
	assert.Zero(t, bufferedBodies.blockCount)
}

func TestJSONAssertionsOnArraysAndYAMLSpellings(t *testing.T) {
	const body = `{"down":[{"s":"down"},{"s":"down"}], "mixed":[{"s":"up","n":1},{"s":"down"}], "up":[{"s":"up","n":1},{"s":"up","n":9}],
		"empty":[], "list":["a", "b"], "db":{"s":"down"}, "true":true, "false":false, "null":null, "n":1000, "word":"yes"}`
	for _, tc := range []struct {
		path, assertion string
		expected        bool
	}{
		{"down.#.s", "!= down", false}, {"mixed.#.s", "!= down", false}, {"up.#.s", "!= down", true},
		{"$.up[*].s", "up", true}, {"mixed.#.s", "up", false}, {"up.#.n", "< 10", true}, {"up.#.n", "< 9", false},
		{"mixed.#.n", "< 10", false}, {"up.#.typo", "!= down", false}, {"empty.#.s", "!= down", false},
		{"up.#.s", `["up","up"]`, true}, {`up.#(s=="down")#.s`, "[]", true}, {"up.#", "2", true},
		{"list", "!= a", false}, {"list", "!= c", true}, {"list", `["a","b"]`, true}, {"list", `!= ["a","b"]`, false},
		{"empty", "!= null", true}, {"empty", "a", false}, {"db", "!= down", false}, {"db", "!= null", true},
		{"db.s", `!= "down"`, false}, {"db.s", "== 'down'", true},
		{"true", "True", true}, {"true", "yes", true}, {"false", "!= FALSE", false}, {"false", "off", true},
		{"null", "~", true}, {"null", "!= Null", false}, {"word", "true", false}, {"word", "yes", true},
		{"n", "1_000", true}, {"n", "0x3E8", true}, {"n", "+1e3", true}, {"n", "<= 0o1750", true}, {"n", "> 1000", false},
	} {
		assertions := map[string]string{tc.path: tc.assertion}
		require.NoError(t, validateJSON(assertions))
		assert.Equal(t, tc.expected, checkJSON(assertions, []byte(body)) == nil, "%s: %s", tc.path, tc.assertion)
	}
}

func TestLargeBodyIsExaminedUpToTheLimitAndThenAdvisory(t *testing.T) {
	for _, paddingSize := range []int{initialBodyBytes, maxBodyBytes} {
		body := `{"padding":"` + strings.Repeat("x", paddingSize) + `","status":"up"}`
		var compressed bytes.Buffer
		w, _ := gzip.NewWriterLevel(&compressed, gzip.BestSpeed)
		io.WriteString(w, body)
		require.NoError(t, w.Close())
		for _, url := range []string{startStaticServer(t, "Content-Type", "application/json; charset=utf-8", body), startStaticServer(t, "Content-Encoding", "gzip", compressed.String())} {
			healthy := HTTP{URL: url, Contains: "up", JSON: map[string]string{"status": "up"}}.Check(t.Context())
			if paddingSize == maxBodyBytes {
				assert.True(t, healthy.Advisory, healthy.Cause)
				continue
			}
			assert.Equal(t, monitor.OK, healthy.Level, healthy.Cause)
			unhealthy := HTTP{URL: url, JSON: map[string]string{"status": "!= up"}}.Check(t.Context())
			assert.Equal(t, monitor.Critical.Resultf("status in the JSON is not as expected: != up"), unhealthy)
		}
	}
}

func TestExpecting304StillFollowsRedirects(t *testing.T) {
	server := httptest.NewServer(http.RedirectHandler(startStaticServer(t, "Server", "x", ""), http.StatusFound))
	defer server.Close()
	assertResult(t, HTTP{URL: server.URL, Statuses: []StatusRange{{200, 200}, {304, 304}}}, "ok: 200 OK$")
}
