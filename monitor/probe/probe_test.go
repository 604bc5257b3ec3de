package probe

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bartender/bartender/monitor"
)

type validatingProbe interface {
	monitor.Probe
	Validate() error
}

// assertResult validates and runs p, and matches "level: cause" against pattern.
func assertResult(t *testing.T, p validatingProbe, pattern string) {
	t.Helper()
	require.NoError(t, p.Validate())
	r := p.Check(t.Context())
	assert.Regexp(t, "^"+pattern, fmt.Sprint(r.Level, ": ", r.Cause))
}

func writeFile(t *testing.T, path, content string) string {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// startTCPServer listens on a new loopback port and calls fn for each connection.
func startTCPServer(t *testing.T, fn func(net.Conn)) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			fn(conn)
			conn.Close()
		}
	}()
	return l.Addr().String()
}

func TestHTTP(t *testing.T) {
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "[%s%s]", r.Header.Get("X-Key"), r.Referer())
	}))
	defer other.Close()
	mux := http.NewServeMux()
	mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("X-Version", "v1.2")
		fmt.Fprintf(w, "%s %s %s %s", r.Method, r.Host, r.Header.Get("X-Key"), body)
	})
	mux.HandleFunc("/endless", func(w http.ResponseWriter, r *http.Request) {
		for r.Context().Err() == nil {
			w.Write(make([]byte, 64<<10))
		}
	})
	mux.HandleFunc("/truncated", func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Content-Length", "10") })
	mux.Handle("/cross-origin", http.RedirectHandler(other.URL, http.StatusFound))
	mux.Handle("/resend", http.RedirectHandler(other.URL, http.StatusTemporaryRedirect))
	mux.Handle("/resend-here", http.RedirectHandler("/echo", http.StatusTemporaryRedirect))
	mux.HandleFunc("/invalid-location", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Location", "/%zz?"+r.URL.RawQuery)
		w.WriteHeader(http.StatusFound)
	})
	mux.Handle("/loop", http.RedirectHandler("/loop", http.StatusFound))
	server := httptest.NewServer(mux)
	defer server.Close()
	url, key := server.URL, map[string]string{"x-key": "k", "host": "shop"}

	assertResult(t, HTTP{URL: url + "/echo", Method: "post", Body: "b", Headers: key, Contains: "POST shop k b"}, "ok: 200 OK$")
	assertResult(t, HTTP{URL: url + "/none"}, "critical: status 404 Not Found, expected 2xx")
	assertResult(t, HTTP{URL: url + "/none", Status: 404}, "ok")
	assertResult(t, HTTP{URL: url + "/echo", Status: 204}, "critical: status 200 OK, expected 204")
	assertResult(t, HTTP{URL: url + "/echo", Contains: "PUT"}, `critical: the body does not contain "PUT"`)
	assertResult(t, HTTP{URL: url + "/echo", Matches: regexp.MustCompile(`^GET \d`)}, "ok")
	assertResult(t, HTTP{URL: url + "/echo", Matches: regexp.MustCompile(`^PUT`)}, `critical: the body does not match "\^PUT"`)
	assertResult(t, HTTP{URL: url + "/echo", ExpectHeaders: map[string]string{"x-version": "v1"}}, "ok")
	assertResult(t, HTTP{URL: url + "/echo", ExpectHeaders: map[string]string{"x-version": "v2"}}, "critical: header x-version does not contain")
	assertResult(t, HTTP{URL: url + "/echo", ExpectHeaders: map[string]string{"etag": ""}}, "critical: header etag is missing")
	assertResult(t, HTTP{URL: url + "/endless", Contains: "ok"}, `critical: the body does not contain "ok"; only the first 16 MiB were examined$`)
	assertResult(t, HTTP{URL: url + "/truncated"}, "critical: reading the body: the server closed the connection$")
	assertResult(t, HTTP{URL: url + "/cross-origin?key=secret", Headers: key, Contains: "[]"}, "ok")
	assertResult(t, HTTP{URL: url + "/cross-origin", Status: 302}, "ok: 302 Found")
	assertResult(t, HTTP{URL: url + "/loop?key=secret"}, "critical: more than 10 redirects$")
	assertResult(t, HTTP{URL: url + "/resend", Method: "POST", Body: "secret"}, "critical: redirected to another server, which must not receive the request body")
	assertResult(t, HTTP{URL: url + "/resend-here", Method: "POST", Body: "secret", Contains: "secret"}, "ok")
	assertResult(t, HTTP{URL: url + "/cross-origin", Method: "POST", Body: "secret"}, "ok")
	assertResult(t, HTTP{URL: url + "/invalid-location?key=secret"}, "critical: redirected to a URL that is not valid$")
	closingAddress := startTCPServer(t, func(conn net.Conn) { conn.Read(make([]byte, 64<<10)) })
	for _, p := range []validatingProbe{HTTP{URL: "http://" + closingAddress}, HTTP{URL: "https://" + closingAddress}, TCP{Address: closingAddress, TLS: true}} {
		assertResult(t, p, "critical: .*the server closed the connection$")
	}
	echoAddress := startTCPServer(t, func(conn net.Conn) { io.Copy(conn, conn) })
	assertResult(t, HTTP{URL: "http://" + echoAddress + "/secret"}, "critical: the reply is not valid HTTP$")
}

func TestHTTPSCertificates(t *testing.T) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	ca := writeFile(t, t.TempDir()+"/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	assertResult(t, HTTP{URL: server.URL, Status: 404}, "critical: tls: failed to verify")
	assertResult(t, HTTP{URL: server.URL, Status: 404, Insecure: true}, "ok")
	assertResult(t, HTTP{URL: server.URL, Status: 404, CA: ca}, `ok: 404 Not Found; the certificate has \d+d left`)
	assertResult(t, HTTP{URL: server.URL, Status: 404, CA: ca, CertExpiry: 200 * 365 * 24 * time.Hour}, "warning: the certificate expires in")

	plain := httptest.NewServer(http.NotFoundHandler())
	defer plain.Close()
	redirecting := httptest.NewTLSServer(http.RedirectHandler(plain.URL, http.StatusFound))
	defer redirecting.Close()
	assertResult(t, HTTP{URL: redirecting.URL, Status: 404, CA: ca, CertExpiry: 200 * 365 * 24 * time.Hour}, "warning: the certificate expires in")

	levelFor := func(daysUsed, daysLeft int) monitor.Level {
		cert := &x509.Certificate{NotBefore: time.Now().AddDate(0, 0, -daysUsed), NotAfter: time.Now().AddDate(0, 0, daysLeft)}
		return evaluateCertificates([]*x509.Certificate{cert}, 0, "").Level
	}
	assert.Equal(t, []monitor.Level{monitor.OK, monitor.Warning, monitor.OK, monitor.Critical, monitor.Critical, monitor.OK},
		[]monitor.Level{levelFor(70, 20), levelFor(80, 10), levelFor(3, 3), levelFor(90, -1), levelFor(88, 2), levelFor(4, 2)})
}

func TestCancelledProbeClosesItsConnection(t *testing.T) {
	for _, probe := range []func(string) monitor.Probe{
		func(addr string) monitor.Probe { return HTTP{URL: "http://" + addr} },
		func(addr string) monitor.Probe { return HTTP{URL: "https://" + addr} }, // cancelled during the TLS handshake
		func(addr string) monitor.Probe { return TCP{Address: addr, Send: "hello", Expect: "never"} },
	} {
		ctx, cancel := context.WithCancel(t.Context())
		closed := make(chan bool)
		addr := startTCPServer(t, func(conn net.Conn) {
			conn.Read(make([]byte, 1))
			cancel()
			io.Copy(io.Discard, conn)
			close(closed)
		})
		assert.Equal(t, monitor.Critical, probe(addr).Check(ctx).Level)
		<-closed
	}
}

func TestTCP(t *testing.T) {
	addr := startTCPServer(t, func(conn net.Conn) { io.CopyN(conn, conn, 4) })
	assertResult(t, TCP{Address: addr}, "ok: connected")
	assertResult(t, TCP{Address: addr, Send: "PING", Expect: "PIN"}, "ok")
	assertResult(t, TCP{Address: addr, Send: "PING", Expect: "PONG and more"}, `critical: the reply does not begin with "PONG and more"`)
	assertResult(t, TCP{Address: addr, Send: "PING", Expect: "PING!"}, `critical: waiting for "PING!": the server closed the connection$`)
}

func TestCommandFollowsNagios(t *testing.T) {
	shellCommand := func(script string) Command { return Command{"sh", "-c", script} }
	assertResult(t, shellCommand(`echo "DISK OK | /=2643MB;5948"; echo more`), "ok: DISK OK$")
	assertResult(t, shellCommand(`echo "DISK Warning: low"; exit 1`), "warning: DISK Warning: low$")
	assertResult(t, shellCommand(`echo warn >&2; exit 1`), "critical: exit status 1; warn$")
	assertResult(t, shellCommand(`echo 'mysql: [Warning] Using a password'; exit 1`), "critical: exit status 1$")
	assertResult(t, shellCommand(`echo 'mysql: [Warning] Using a password'; echo 'ERROR 2002'; exit 1`), "critical: ERROR 2002$")
	assertResult(t, shellCommand(`exit 1`), "critical: exit status 1$")
	assertResult(t, shellCommand(`echo "down | warn=3"; echo warning; exit 1`), "critical: down$")
	assertResult(t, shellCommand(`printf 'Warning: a password is unsafe here\nCould not connect\n' >&2; exit 1`), "critical: Could not connect$")
	assertResult(t, shellCommand(`echo WARNING; exit 2`), "critical")
	assertResult(t, shellCommand(`echo broken >&2; exit 2`), "critical: broken$")
	assertResult(t, shellCommand(`exit 3`), "critical: exit status 3$")
	assertResult(t, Command{"echo", "$HOME; `id`"}, regexp.QuoteMeta("ok: $HOME; `id`"))
	assert.Len(t, shellCommand(`head -c 1000000 /dev/zero`).Check(t.Context()).Cause, 64<<10)
}

func TestOnlyPluginErrorsAreAdvisory(t *testing.T) {
	for script, expected := range map[string]bool{
		`echo 'DISK UNKNOWN - bad option'; exit 3`:             true,
		`printf 'Could not parse arguments\nUsage:\n'; exit 3`: true,
		`echo inactive; exit 3`:                                false, // systemctl is-active
		`echo 'Unknown host'; exit 2`:                          false,
	} {
		result := Command{"sh", "-c", script}.Check(t.Context())
		assert.Equal(t, monitor.Critical, result.Level, script)
		assert.Equal(t, expected, result.Advisory, script)
	}
	assert.True(t, Command{"/usr/lib/nagios/plugins/check_load"}.isPluginError(""))
}

func TestCancelledCommandKillsItsProcessGroup(t *testing.T) {
	fifo := filepath.Join(t.TempDir(), "fifo")
	require.NoError(t, exec.Command("mkfifo", fifo).Run())
	ctx, cancel := context.WithCancel(t.Context())
	go Command{"sh", "-c", `sleep 600 >"$0" & wait`, fifo}.Check(ctx)
	f, err := os.Open(fifo) // returns when the grandchild has opened the FIFO
	require.NoError(t, err)
	defer f.Close()
	cancel()
	_, err = io.ReadAll(f) // returns when the grandchild has exited
	assert.NoError(t, err)
}

func TestDisk(t *testing.T) {
	assertResult(t, Disk{Path: t.TempDir()}, `\w+: \d+% (of inodes )?used`)
	if (Disk{Mounted: true}).Validate() == nil {
		assertResult(t, Disk{Path: t.TempDir(), Mounted: true}, "critical: nothing is mounted on")
		assertResult(t, Disk{Mounted: true}, `\w+: \d+% `)
	}
	assertResult(t, Disk{Path: t.TempDir() + "/unmounted"}, "critical: statfs .*no such file")
	assert.Equal(t, monitor.Warning.Resultf("90%% used, 9.0 GiB free"), Disk{}.evaluateUsage(fileSystemStats{1 << 30, 100, 19, 9, 0, 0}))
	assert.Equal(t, monitor.Critical.Resultf("99%% of inodes used"), Disk{}.evaluateUsage(fileSystemStats{1 << 30, 100, 90, 90, 100, 1}))
	assert.Equal(t, monitor.Critical, Disk{Critical: 50}.evaluateUsage(fileSystemStats{1, 100, 40, 40, 0, 0}).Level)
}

func TestHostProbesReadProc(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux")
	}
	assertResult(t, Memory{}, `\w+: \d+% used`)
	assertResult(t, Load{}, `\w+: load \d`)
	defer func(original string) { procDirectory = original }(procDirectory)
	procDirectory = t.TempDir()
	for _, p := range []validatingProbe{Memory{}, Swap{}, CPU{}, Load{}, Process{Name: "x"}} {
		assert.ErrorIs(t, p.Validate(), errors.ErrUnsupported)
	}
	writeFile(t, procDirectory+"/meminfo", "MemTotal: 10485760 kB\nMemFree: 1 kB\nMemAvailable: 524288 kB\n")
	writeFile(t, procDirectory+"/loadavg", "0.1 256 0.2 1/2 3\n")
	writeFile(t, procDirectory+"/stat", "cpu  1 2\n"+strings.Repeat("cpu7 1 2\n", 64)) // more than this process may use
	writeFile(t, procDirectory+"/self/stat", "")
	writeFile(t, procDirectory+"/7/stat", "7 (odd) name) S 1")
	writeFile(t, procDirectory+"/8/stat", "8 (dead) Z 1")
	writeFile(t, procDirectory+"/9/stat", "9 (prometheus-aler) S 1")
	writeFile(t, procDirectory+"/9/cmdline", "/usr/bin/prometheus-alertmanager\x00-v")
	assertResult(t, Memory{}, "warning: 95% used, 0.5 GiB available")
	assertResult(t, Load{}, "critical: load 256.00 on 64 CPUs")
	assertResult(t, Load{Warning: 5}, "ok")
	assertResult(t, Swap{}, "ok: no swap space$")
	writeFile(t, procDirectory+"/meminfo", "SwapTotal: 10485760 kB\nSwapFree: 1048576 kB\n")
	assertResult(t, Swap{}, "warning: 90% used, 1.0 GiB free$")
	assertResult(t, Swap{Critical: 25}, "critical")
	assertResult(t, Process{Name: "odd) name"}, "ok: process 7")
	assertResult(t, Process{Name: "dead"}, "critical")
	assertResult(t, Process{Name: "prometheus-alertmanager"}, "ok: process 9")
	assertResult(t, Process{Name: "prometheus-alerter"}, "critical")
}

func TestPIDFile(t *testing.T) {
	exited, path := exec.Command("true"), t.TempDir()+"/pid"
	require.NoError(t, exited.Run())
	assertResult(t, Process{PIDFile: path}, "critical: open")
	assertResult(t, Process{PIDFile: writeFile(t, path, fmt.Sprintln(os.Getpid()))}, "ok")
	assertResult(t, Process{PIDFile: writeFile(t, path, fmt.Sprintln(exited.Process.Pid))}, `critical: process \d+ is not running`)
	assertResult(t, Process{PIDFile: writeFile(t, path, "-1")}, "critical: .* contains no process ID")
}

func TestValidateRejectsInvalidSettings(t *testing.T) {
	const url = "http://127.0.0.1/"
	for expected, p := range map[string]validatingProbe{
		"begins with http://": HTTP{URL: "shop/health"},
		"status 42":           HTTP{URL: url, Status: 42},
		"invalid method":      HTTP{URL: url, Method: "G T"},
		`header "X"`:          HTTP{URL: url, Headers: map[string]string{"X": "a\r\nb"}},
		`header "Größe"`:      HTTP{URL: url, Headers: map[string]string{"Größe": "a"}},
		"HEAD has no body":    HTTP{URL: url, Method: "head", Contains: "ok"},
		"no PEM certificate":  HTTP{URL: url, CA: writeFile(t, t.TempDir()+"/ca", "text")},
		"host:port":           TCP{Address: "db"},
		`type "AXFR"`:         DNS{Name: "a", Type: "AXFR"},
		"not an IP address":   DNS{Name: "a", Server: "udp://dns"},
		"warning (90) and critical (80) must satisfy 0 < warning <= critical": Disk{Warning: 90, Critical: 80},
		"critical <= 100":   Disk{Critical: 120},
		"pid_file or name":  Process{},
		"status 300-200":    HTTP{URL: url, Statuses: []StatusRange{{300, 200}}},
		"< needs a number":  HTTP{URL: url, JSON: map[string]string{"depth": "< many"}},
		"need tls: true":    TCP{Address: "db:1", Insecure: true},
		"not the URL":       TCP{Address: "tcp://db:1"},
		"server_name is":    TCP{Address: "/run/db.sock", TLS: true},
		"not a domain name": DNS{Name: "https://shop.test"},
		"a name or an IP":   Ping{Host: "icmp://localhost"},
		"above max_size":    File{Path: "f", MinSize: 2, MaxSize: 1},
		"write a list":      Command{"check_disk -w 10"},
	} {
		assert.ErrorContains(t, p.Validate(), expected)
	}
}
