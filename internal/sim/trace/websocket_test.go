package trace

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const upgradeRequest = "GET /chat HTTP/1.1\r\nHost: server\r\nUpgrade: WebSocket\r\n\r\n"

// maskedHello is the masked text frame of RFC 6455, section 5.7.
const maskedHello = "\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58"

func decodeInChunks(stream string, chunkSize int) string {
	var decoder WebSocketDecoder
	var text []byte
	for chunk := range slices.Chunk([]byte(stream), chunkSize) {
		text = append(text, decoder.Decode(chunk)...)
	}
	return string(text)
}

func TestFramesAreUnmaskedHoweverTheStreamIsSplit(t *testing.T) {
	stream := upgradeRequest + maskedHello + "\x89\x00" + "\xc2\x7e\x00\x02ab" + "\x80\x7f\x00\x00\x00\x00\x00\x00\x00\x01c" + maskedHello
	for chunkSize := 1; chunkSize <= len(stream); chunkSize++ {
		assert.Equal(t, upgradeRequest+"[text] Hello[ping] [binary, compressed] ab[continuation] c[text] Hello", decodeInChunks(stream, chunkSize), chunkSize)
	}
}

func TestTheFrameAfterALongPayloadIsDecoded(t *testing.T) {
	var decoder WebSocketDecoder
	decoder.Decode([]byte(upgradeRequest))
	assert.Len(t, decoder.Decode([]byte("\x82\xfe\x03\xe9\x01\x02\x03\x04"+strings.Repeat("\x00", 999))), detailedPrefixLength+1)
	assert.Equal(t, "\x04\x01[text] Hello", string(decoder.Decode([]byte("\x00\x00"+maskedHello))))
}

func TestOtherProtocolsAreUnchanged(t *testing.T) {
	for _, head := range []string{"GET /key\n", "GET / HTTP/1.1\r\nHost: server\r\n\r\n", "SET upgrade: websocket\r\n\r\n"} {
		assert.Equal(t, head+maskedHello, decodeInChunks(head+maskedHello, 3))
	}
}
