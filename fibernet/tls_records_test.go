package fibernet_test

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"encoding/hex"
	"regexp"
	"syscall"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/faults"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/bartender/bartender/internal/testcert"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A recordWriter encodes a client's TLS 1.3 records (RFC 8446, sections 5 and 7),
// because crypto/tls sends a KeyUpdate only in reply to one. It never reads.
type recordWriter struct {
	rawConn  *fibernet.Conn
	secret   []byte
	sequence uint64
	records  []byte
}

func runWithRecordWriter(t *testing.T, test func(t *testing.T, c *bartender.Context, peer *recordWriter, server *fibernet.Conn)) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		rawConn, server := newConnPair(t, c, "unix")
		var keys bytes.Buffer
		config := testcert.Client()
		config.KeyLogWriter = &keys
		client := tls.Client(rawConn, config)
		wait := startCall(c, func() error { return server.StartTLSServer(testcert.Server()) })
		require.NoError(t, client.Handshake())
		require.NoError(t, wait())
		if client.ConnectionState().CipherSuite != tls.TLS_AES_128_GCM_SHA256 {
			t.Skip("this machine does not prefer AES-GCM, the only cipher that recordWriter implements")
		}
		secret := regexp.MustCompile(`CLIENT_TRAFFIC_SECRET_0 \w+ (\w+)`).FindStringSubmatch(keys.String())[1]
		test(t, c, &recordWriter{rawConn: rawConn, secret: must(hex.DecodeString(secret))}, server)
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (s *recordWriter) expandLabel(label string, n byte) []byte {
	info := string([]byte{0, n, byte(len("tls13 " + label))}) + "tls13 " + label + "\x00"
	return must(hkdf.Expand(sha256.New, s.secret, info, int(n)))
}

const handshakeRecord, dataRecord = 22, 23

func (s *recordWriter) appendRecord(kind byte, content string) {
	aead, nonce := must(cipher.NewGCM(must(aes.NewCipher(s.expandLabel("key", 16))))), s.expandLabel("iv", 12)
	binary.BigEndian.PutUint64(nonce[4:], binary.BigEndian.Uint64(nonce[4:])^s.sequence)
	s.sequence++
	header := binary.BigEndian.AppendUint16([]byte{dataRecord, 3, 3}, uint16(len(content)+1+aead.Overhead()))
	s.records = aead.Seal(append(s.records, header...), nonce, append([]byte(content), kind), header)
}

// appendKeyUpdate appends a KeyUpdate with update_requested, and derives the next secret.
func (s *recordWriter) appendKeyUpdate() {
	s.appendRecord(handshakeRecord, "\x18\x00\x00\x01\x01")
	s.secret, s.sequence = s.expandLabel("traffic upd", 32), 0
}

func (s *recordWriter) flushRecords(t *testing.T) {
	require.NoError(t, s.rawConn.TryQueue(s.records))
	s.records = nil
}

func TestKeyUpdateDuringBlockedWriteDoesNotDeadlock(t *testing.T) {
	runWithRecordWriter(t, func(t *testing.T, c *bartender.Context, peer *recordWriter, server *fibernet.Conn) {
		writer, waitForWrite := startFiber(c, func() error { return extractError(server.Write(largePayload)) })
		for range 3 {
			peer.appendKeyUpdate()
			peer.appendRecord(dataRecord, "after\n")
			peer.flushRecords(t)
			assert.Equal(t, "after\n", formatResult(server.ReadLine()))
		}
		writer.Cancel()
		assert.ErrorIs(t, waitForWrite(), bartender.ErrCanceled)
	})
}

func TestBadRecordDuringBlockedWriteDoesNotDeadlock(t *testing.T) {
	runWithRecordWriter(t, func(t *testing.T, c *bartender.Context, peer *recordWriter, server *fibernet.Conn) {
		waitForWrite := startCall(c, func() error { return extractError(server.Write(largePayload)) })
		peer.appendRecord(dataRecord, "damaged\n")
		peer.records[7] ^= 1
		peer.flushRecords(t)
		for range 2 {
			assert.ErrorContains(t, extractError(server.ReadLine()), "bad record MAC")
		}
		require.NoError(t, server.Close())
		assert.ErrorIs(t, waitForWrite(), bartender.ErrClosed)
	})
}

func TestUnreadKeyUpdateRepliesAreBounded(t *testing.T) {
	var hasRun bool
	runWithRecordWriter(t, func(t *testing.T, c *bartender.Context, peer *recordWriter, server *fibernet.Conn) {
		if hasRun {
			t.Skip("the test is slow and does not depend on the backend")
		}
		hasRun = true
		waitForWrite := startCall(c, func() error { return extractError(server.Write(largePayload)) })
		var err error
		for updates := 0; err == nil; updates += 10 {
			require.Less(t, updates, 50_000)
			for range 10 {
				peer.appendKeyUpdate()
			}
			peer.appendRecord(dataRecord, "\n")
			peer.flushRecords(t)
			_, err = server.ReadLine()
		}
		assert.ErrorContains(t, err, "does not read")
		assert.ErrorContains(t, waitForWrite(), "does not read")
	})
}

func TestMessageOfTinyRecordsLetsOtherFibersRun(t *testing.T) {
	runWithRecordWriter(t, func(t *testing.T, c *bartender.Context, peer *recordWriter, server *fibernet.Conn) {
		const size = 2000
		for range size {
			peer.appendRecord(dataRecord, "x")
		}
		peer.appendRecord(dataRecord, "\n")
		peer.flushRecords(t)
		require.NoError(t, extractError(server.Peek(1)))
		read := startCall(c, func() error { return extractError(server.ReadLine()) })
		assert.Positive(t, server.Buffered(), "ReadLine did not yield before the end of the message")
		assert.NoError(t, read())
	})
}

func TestTimeoutInsideARecordLeavesTLSUsable(t *testing.T) {
	runWithRecordWriter(t, func(t *testing.T, c *bartender.Context, peer *recordWriter, server *fibernet.Conn) {
		defer looptest.InjectFault(c, func(_ faults.Op, _, n int) (int, syscall.Errno) { return min(n, 3), 0 })()
		peer.appendKeyUpdate()
		peer.appendRecord(dataRecord, "whole\n")
		for _, part := range [][]byte{peer.records[:2], peer.records[2:9], peer.records[9:40]} {
			writeString(t, peer.rawConn, string(part))
			assert.ErrorIs(t, c.Timeout(shortTimeout, func() error { return extractError(server.ReadLine()) }), bartender.ErrTimeout)
		}
		writeString(t, peer.rawConn, string(peer.records[40:]))
		assert.Equal(t, "whole\n", formatResult(server.ReadLine()))
	})
}
