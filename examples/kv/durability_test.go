package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/examples/internal/exampletest"
	"github.com/bartender/bartender/fibernet"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// runMainEnvVar makes the test binary run main.
const runMainEnvVar = "KV_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(runMainEnvVar) != "" {
		main()
		return
	}
	m.Run()
}

func newServerCommand(t *testing.T, directory string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-addr", "127.0.0.1:0", "-dir", directory)
	cmd.Env = append(os.Environ(), runMainEnvVar+"=1")
	return cmd
}

// startProcess runs main in a child process, and returns a client and a function that sends a
// signal and waits for the exit.
func startProcess(t *testing.T, directory string) (exampletest.Peer, func(os.Signal) error) {
	cmd := newServerCommand(t, directory)
	cmd.Stderr = t.Output()
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, errors.Join(err, cmd.Start()))
	t.Cleanup(func() { cmd.Wait() })
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	return exampletest.Dial(t, strings.TrimSpace(strings.TrimPrefix(line, "listening on"))), func(signal os.Signal) error {
		return errors.Join(cmd.Process.Signal(signal), cmd.Wait())
	}
}

func TestAcknowledgedWritesSurviveSIGKILL(t *testing.T) {
	directory, acknowledged := filepath.Join(t.TempDir(), "new", "data"), 0
	for round := range 5 {
		p, stop := startProcess(t, directory)
		p.Send("INCR n\n")
		recovered, err := strconv.Atoi(strings.Trim(p.NextLine(), ":\r\n"))
		require.NoError(t, err)
		require.Greater(t, recovered, acknowledged)
		go func() {
			for err := error(nil); err == nil; {
				_, err = io.WriteString(p.Conn, strings.Repeat("INCR n\n", 50))
			}
		}()
		for acknowledged = recovered; acknowledged < recovered+1000*(round+1); acknowledged++ {
			p.Expect(fmt.Sprintf(":%d\r\n", acknowledged+1))
		}
		require.ErrorContains(t, stop(syscall.SIGKILL), "killed")
	}
}

func TestASecondProcessCannotUseTheDirectory(t *testing.T) {
	directory := t.TempDir()
	_, stop := startProcess(t, directory)
	output, err := newServerCommand(t, directory).CombinedOutput()
	assert.Error(t, err)
	assert.Contains(t, string(output), "cannot lock")
	assert.NoError(t, stop(syscall.SIGTERM))
}

// runSession runs a server on directory in a subtest, sends each pipeline after the reply to the
// previous one, and returns all replies.
func runSession(t *testing.T, directory string, minCompactionSize int64, pipelines ...string) (replies string) {
	t.Run("session", func(t *testing.T) {
		p := exampletest.Dial(t, exampletest.StartServer(t, func(c *bartender.Context, l *fibernet.Listener) error {
			s, err := openStore(c, directory)
			if err != nil {
				return err
			}
			s.log.minCompactionSize = minCompactionSize
			return s.serve(l)
		}))
		for _, pipeline := range pipelines {
			p.Send(pipeline + "\nPING\n")
			for line := p.NextLine(); line != "+PONG\r\n"; line = p.NextLine() {
				replies += strings.TrimSpace(line) + " "
			}
		}
	})
	return strings.TrimSpace(replies)
}

func TestEveryKindOfChangeSurvivesARestart(t *testing.T) {
	for _, minCompactionSize := range []int64{0, defaultMinCompactionSize} {
		directory := t.TempDir()
		runSession(t, directory, minCompactionSize,
			"SET s 1\nINCR s\nSET deleted 1\nLPUSH l a b c\nLPUSH emptied a\nSET empty ''", "DEL deleted\nBLPOP l 0\nBLPOP emptied 0",
			"SET short 1 PX 1\nSET long 1 EX 1000\nSET renewed 1 PX 300\nEXPIRE renewed 1000\nSET persistent 1 PX 300\nSET persistent 2",
			"BLPOP none 0.01\nLPUSH short x\nSET expired 1 PX 300\nINCR expired")
		time.Sleep(300 * time.Millisecond)
		assert.Equal(t, "$1 2 $-1 $-1 $0  $1 1 $1 1 $1 2 $-1 *2 $1 l $1 b :2 :2", runSession(t, directory, minCompactionSize,
			"GET s\nGET deleted\nGET emptied\nGET empty\nGET long\nGET renewed\nGET persistent\nGET expired\nBLPOP l 0\nLPUSH l d\nLPUSH short y"))
	}
}

func TestCompactionBoundsTheLogAndKeepsConcurrentChanges(t *testing.T) {
	const keyCount, roundCount = 200, 20
	directory, value := t.TempDir(), strings.Repeat("v", 8<<10) // 1.6 MB, so a compaction takes several steps
	var pipelines []string
	for i := range keyCount * roundCount / 10 {
		var pipeline string
		for j := range 10 {
			pipeline += fmt.Sprintf("SET k%d %s\n", (10*i+j)%keyCount, value)
		}
		pipelines = append(pipelines, pipeline+fmt.Sprintf("INCR n%d\nLPUSH l%d a b\nBLPOP l%[2]d 0\nDEL d%[2]d\nSET d%d 1", i%20, i%20, (i+10)%20))
	}
	runSession(t, directory, 0, pipelines...)
	info, err := os.Stat(filepath.Join(directory, "kv.log"))
	require.NoError(t, err)
	assert.Less(t, info.Size(), int64(5*keyCount*len(value)))
	var commands, expected []string
	for i := range 20 {
		commands = append(commands, fmt.Sprintf("INCR n%d\nLPUSH l%[1]d c\nDEL d%[1]d", i))
		expected = append(expected, fmt.Sprintf(":21 :21 :%d", 1-i/10))
	}
	for i := range keyCount {
		commands, expected = append(commands, fmt.Sprint("DEL k", i)), append(expected, ":1")
	}
	assert.Equal(t, strings.Join(expected, " "), runSession(t, directory, 0, strings.Join(commands, "\n")))
}

// buildLog returns a log with three frames, which set the keys a, b and c, and the offset of the
// end of each frame.
func buildLog() (content []byte, ends []int) {
	content = []byte(fileHeader)
	for _, key := range []string{"a", "b", "c"} {
		payload := record{kind: recordSet, key: []byte(key), value: bytes.Repeat([]byte("v"), 2*sectorSize)}.appendTo(nil)
		content = append(append(content, encodeFrameHeader(int64(len(content)), payload)...), payload...)
		ends = append(ends, len(content))
	}
	return content, ends
}

func parseKeys(content []byte) (keys string, err error) {
	_, _, err = parseLog(content, func(r record) error {
		keys += string(r.key)
		return nil
	})
	return keys, err
}

func TestATornLastFrameIsDropped(t *testing.T) {
	content, ends := buildLog()
	for size := ends[1]; size < ends[2]; size++ {
		keys, err := parseKeys(content[:size])
		require.NoError(t, err)
		require.Equal(t, "ab", keys)
	}
	for start := ends[1] / sectorSize * sectorSize; start < ends[2]; start += sectorSize {
		torn := bytes.Clone(content)
		clear(torn[max(start, ends[1]):min(start+sectorSize, ends[2])])
		directory := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(directory, "kv.log"), torn, 0o600))
		assert.Equal(t, "$-1 +OK", runSession(t, directory, defaultMinCompactionSize, "GET c\nSET d 1"))
		assert.Equal(t, ":3", runSession(t, directory, defaultMinCompactionSize, "DEL a b c d"))
	}
}

func TestEveryFlippedBitAndEveryZeroedSectorBeforeTheLastFrameIsAnError(t *testing.T) {
	content, ends := buildLog()
	for i := range 8 * len(content) {
		content[i/8] ^= 1 << (i % 8)
		_, err := parseKeys(content)
		require.Error(t, err, "bit %d", i)
		content[i/8] ^= 1 << (i % 8)
	}
	for start := 0; start+sectorSize <= ends[1]; start += sectorSize {
		corrupted := bytes.Clone(content)
		clear(corrupted[start : start+sectorSize])
		_, err := parseKeys(corrupted)
		require.Error(t, err, "offset %d", start)
	}
}

func TestAnInvalidLogIsReportedAndLeftUnchanged(t *testing.T) {
	corrupted, ends := buildLog()
	corrupted[ends[0]+100]++
	for expected, content := range map[string][]byte{
		fmt.Sprintf("kv.log: the frame at offset %d is corrupt", ends[0]): corrupted,
		`unsupported log version "2"`:                                     []byte(fileHeaderPrefix + "2\n"),
		"not a log":                                                       {},
	} {
		name := filepath.Join(t.TempDir(), "kv.log")
		require.NoError(t, os.WriteFile(name, content, 0o600))
		assert.ErrorContains(t, bartender.Run(context.Background(), func(c *bartender.Context) error {
			_, err := openStore(c, filepath.Dir(name))
			return err
		}), expected)
		actual, err := os.ReadFile(name)
		require.NoError(t, err)
		assert.Equal(t, content, actual)
	}
}
