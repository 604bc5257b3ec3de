package main

import (
	"bufio"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/examples/internal/exampletest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestMain runs main if RUN_ECHO is set, so that tests can start and signal the command as a
// subprocess.
func TestMain(m *testing.M) {
	if os.Getenv("RUN_ECHO") != "" {
		main()
		return
	}
	m.Run()
}

func newCommand(t *testing.T, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], args...)
	cmd.Env = append(os.Environ(), "RUN_ECHO=1", "GORACE=atexit_sleep_ms=0")
	return cmd
}

func TestEchoesAndDrainsOnInterrupt(t *testing.T) {
	for _, backend := range bartender.Backends() {
		t.Run(string(backend), func(t *testing.T) {
			cmd := newCommand(t, "-addr", "127.0.0.1:0", "-backend", string(backend))
			stdout, err := cmd.StdoutPipe()
			require.NoError(t, err)
			require.NoError(t, cmd.Start())
			line, err := bufio.NewReader(stdout).ReadString('\n')
			require.NoError(t, err)
			addr, ok := strings.CutPrefix(strings.TrimSpace(line), "listening on ")
			require.True(t, ok, line)

			client, payload := exampletest.Dial(t, addr), strings.Repeat("0123456789", 200_000)
			go io.WriteString(client.Conn, payload)
			client.Expect(payload)

			require.NoError(t, cmd.Process.Signal(os.Interrupt))
			require.Eventually(t, func() bool {
				conn, err := net.Dial("tcp", addr)
				if err == nil {
					conn.Close()
				}
				return err != nil
			}, exampletest.Timeout, time.Millisecond, "the server still accepts connections after SIGINT")
			client.Send("final message")
			require.NoError(t, client.Conn.CloseWrite())
			assert.Equal(t, "final message", client.ReadToEOF())
			assert.NoError(t, cmd.Wait())
		})
	}
}

func TestInvalidFlagsAreReported(t *testing.T) {
	for expected, args := range map[string][]string{
		"missing port": {"-addr", "127.0.0.1"},
		"iocp":         {"-addr", "127.0.0.1:0", "-backend", "iocp"},
	} {
		output, err := newCommand(t, args...).CombinedOutput()
		assert.Error(t, err)
		assert.Contains(t, string(output), expected)
	}
}
