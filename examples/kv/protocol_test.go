package main

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func encodeCommand(args ...string) string {
	command := fmt.Sprintf("*%d\r\n", len(args))
	for _, arg := range args {
		command += fmt.Sprintf("$%d\r\n%s\r\n", len(arg), arg)
	}
	return command
}

// parseInChunks feeds input to a parser chunkSize bytes at a time, in a new buffer each time.
func parseInChunks(input []byte, chunkSize int) (commands [][]string, err error) {
	var p parser
	for consumed, available := 0, 0; available < len(input); {
		available = min(available+chunkSize, len(input))
		buffer := bytes.Clone(input[consumed:available])
		for rest := buffer; ; {
			args, n, err := p.parseCommand(rest)
			if err != nil {
				return commands, err
			} else if n == 0 {
				break
			}
			var command []string
			for _, arg := range args {
				command = append(command, string(arg))
			}
			commands, rest, consumed = append(commands, command), rest[n:], consumed+n
		}
		clear(buffer)
	}
	return commands, nil
}

func FuzzParser(f *testing.F) {
	for _, seed := range []string{
		encodeCommand("SET", "k", "a\r\nb") + encodeCommand("GET", ""), "PING\r\n\nSET 'a b' \"\"\n", "*0\r\n*-1\r\n",
		"*1\r\n$1\r\nab\r\n", "*1\r\n:1\r\n", "*0000000000001\r\n", "*9999999999\r\n", "GET \"k\"x\n",
	} {
		f.Add([]byte(seed), uint8(0))
		f.Add([]byte(seed), uint8(6))
	}
	f.Fuzz(func(t *testing.T, input []byte, chunkSize uint8) {
		unsplit, unsplitErr := parseInChunks(input, len(input))
		split, splitErr := parseInChunks(input, int(chunkSize)+1)
		require.Equal(t, unsplitErr, splitErr)
		require.Equal(t, unsplit, split)

		// Any bytes can be sent as arguments.
		args := strings.Split(string(input), " ")
		decoded, err := parseInChunks([]byte(encodeCommand(args...)), int(chunkSize)+1)
		require.NoError(t, err)
		require.Equal(t, [][]string{args}, decoded)
	})
}

// The test overwrites the bytes that have been validated, so parsing them again would fail.
func TestAPartialCommandIsNotParsedAgain(t *testing.T) {
	var p parser
	command := []byte(encodeCommand(strings.Fields(strings.Repeat("word ", 100))...))
	overwritten := bytes.Clone(command)
	for available := range len(command) {
		_, n, err := p.parseCommand(overwritten[:available])
		require.NoError(t, err)
		require.Zero(t, n)
		clear(overwritten[1:max(available-len("$4\r\nword\r\n"), 1)])
	}
	args, n, err := p.parseCommand(command)
	require.NoError(t, err)
	assert.Len(t, args, 100)
	assert.Len(t, command, n)
}

func TestACommandThatExceedsTheSizeLimitIsRejected(t *testing.T) {
	input := make([]byte, maxCommandSize)
	copy(input, fmt.Sprintf("*1\r\n$%d\r\n", maxCommandSize))
	_, _, err := new(parser).parseCommand(input)
	assert.Equal(t, errTooLarge, err)
}

func TestPrefetchRetainsNoStateFromATruncatedInput(t *testing.T) {
	var p prefetcher
	entries := map[string]*entry{"k": {value: []byte{1}}, "list": {}}
	pipeline := encodeCommand("GET", "list") + "PING\n" + encodeCommand("GET", "none") + encodeCommand("SET", "k", "v")
	for available := range len(pipeline) + 1 {
		p.prefetch(entries, []byte(pipeline[:available]))
	}
	assert.EqualValues(t, 1, p.loadSink, "only the complete pipeline contains the key k")
	assert.Empty(t, p.keys)
}
