package interop_test

import (
	"bufio"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// requireCommand returns a Cmd for an external program. If name is not installed, the test is skipped, or fails if CI=true.
func requireCommand(t *testing.T, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), name, args...)
	if cmd.Err != nil && os.Getenv("CI") != "true" {
		t.Skip(cmd.Err)
	}
	require.NoError(t, cmd.Err)
	return cmd
}

// startAndWaitForOutput starts cmd, reads its stdout up to readyMarker, and returns the remainder of that line.
func startAndWaitForOutput(t *testing.T, cmd *exec.Cmd, readyMarker string) string {
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { cmd.Wait() })
	var output string
	for lines := bufio.NewScanner(out); lines.Scan(); output += lines.Text() + "\n" {
		if _, remainder, ok := strings.Cut(lines.Text(), readyMarker); ok {
			return remainder
		}
	}
	require.FailNow(t, cmd.Path+" did not start", output)
	return ""
}

// startKV runs examples/kv on loopback, and returns its port.
func startKV(t *testing.T) string {
	binaryPath := filepath.Join(t.TempDir(), "kv")
	out, err := exec.Command("go", "build", "-buildvcs=false", "-o", binaryPath, "github.com/bartender/bartender/examples/kv").CombinedOutput()
	require.NoError(t, err, string(out))
	return startAndWaitForOutput(t, exec.CommandContext(t.Context(), binaryPath, "-addr", "127.0.0.1:0"), "listening on 127.0.0.1:")
}

// startRedis runs redis-server on loopback, and returns its port. It picks a free port, because --port 0 disables TCP.
func startRedis(t *testing.T) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	_, port, _ := net.SplitHostPort(l.Addr().String())
	require.NoError(t, l.Close())
	startAndWaitForOutput(t, requireCommand(t, "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", t.TempDir()), "Ready to accept")
	return port
}

// recordTranscript sends each line of script on the first connection or, with the prefix "2 ", on the second,
// and waits for its reply. It returns the bytes that each connection received.
func recordTranscript(t *testing.T, port string, script []string) (received [2]string) {
	var conns [2]net.Conn
	for i := range conns {
		conn, err := net.Dial("tcp", "127.0.0.1:"+port)
		require.NoError(t, err)
		defer conn.Close()
		require.NoError(t, conn.SetDeadline(time.Now().Add(20*time.Second)))
		conns[i] = conn
	}
	for _, line := range script {
		i := 0
		if remainder, isSecond := strings.CutPrefix(line, "2 "); isSecond {
			i, line = 1, remainder
		}
		_, err := io.WriteString(conns[i], line+"\r\n")
		require.NoError(t, err)
		reply := make([]byte, 4096)
		n, err := conns[i].Read(reply)
		require.NoError(t, err, line)
		received[i] += string(reply[:n])
	}
	for i, conn := range conns {
		_, err := io.WriteString(conn, "QUIT\r\n")
		require.NoError(t, err)
		remainder, err := io.ReadAll(conn)
		require.NoError(t, err)
		received[i] += string(remainder)
	}
	return received
}

func TestKVRepliesMatchRedis(t *testing.T) {
	redis, kv := startRedis(t), startKV(t)
	for name, script := range map[string][]string{
		"strings": {"PING", "ping hi", "ECHO 'a b'", "GET k", `SET k ""`, "GET k", "sEt k größe", "GET k", "DEL k k none",
			"*3\r\n$3\r\nSET\r\n$1\r\n\x00\r\n$2\r\n\r\n", "*0\r\n\r\n*2\r\n$3\r\nGET\r\n$1\r\n\x00"},
		"numbers": {"INCR n", "INCR n", "GET n", "SET n -1", "INCR n", "SET n 01", "INCR n", "SET n +1", "INCR n", `SET n ""`, "INCR n",
			"SET n 9223372036854775807", "INCR n", "GET n"},
		"expiry": {"SET a 1 PX 20\r\nINCR a\r\nSET b 1 px 20\r\nSET b 2", "SET c 1 EX 100", "BLPOP none 0.1", "GET a", "GET b", "GET c",
			"EXPIRE a 1", "EXPIRE b 100", "EXPIRE c -1", "GET c", "EXPIRE b x", "SET a 1 EX 0", "SET a 1 PX -1", "SET a 1 EX x",
			"SET a 1 EX", "SET a 1 EX 1 PX 1", "SET a 1 FOR 1", "GET a"},
		"lists": {"LPUSH l a b c", "BLPOP none l 0", "GET l", "INCR l", "SET s 1", "LPUSH s a", "BLPOP s 0", "BLPOP l s 1", "BLPOP l 0",
			"DEL l", "BLPOP l 0.01", "BLPOP l -1", "BLPOP l x", "LPUSH l a", "SET l 1", "GET l"},
		"blocking":  {"2 PING\r\nBLPOP p q 0\r\nECHO after", "LPUSH q a b\r\nBLPOP q 0", "DEL q"},
		"channels":  {"PUBLISH x hi", "2 SUBSCRIBE x y x", "2 PING", "2 PING hi", "PUBLISH x hi", `PUBLISH y ""`, "PUBLISH z hi"},
		"arguments": {"PING a b", "ECHO", "GET", "GET a b", "SET a", "DEL", "INCR", "EXPIRE a", "LPUSH a", "BLPOP a", "SUBSCRIBE", "PUBLISH a"},
	} {
		assert.Equal(t, recordTranscript(t, redis, script), recordTranscript(t, kv, script), name)
	}
}

func TestRedisClientsWorkAgainstKV(t *testing.T) {
	port := startKV(t)
	runTool := func(stdin, tool string, args ...string) string {
		cmd := requireCommand(t, tool, append([]string{"-h", "127.0.0.1", "-p", port}, args...)...)
		cmd.Stdin = strings.NewReader(stdin)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, string(out))
		return string(out)
	}
	runTool("", "redis-benchmark", "-q", "-t", "ping,set,get,incr,lpush", "-P", "16", "-n", "16000")
	assert.Equal(t, "16000\n16001\n", runTool("GET counter:__rand_int__\nLPUSH mylist x\n", "redis-cli"))

	largeValue := strings.Repeat("0123456789", 500_000)
	assert.Equal(t, "OK\n", runTool(largeValue, "redis-cli", "-x", "SET", "big"))
	assert.True(t, runTool("", "redis-cli", "GET", "big") == largeValue+"\n")
	assert.Contains(t, runTool(strings.Repeat("INCR n\r\n", 10_000), "redis-cli", "--pipe"), "errors: 0, replies: 10000")
}
