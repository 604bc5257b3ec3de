package fiberhttp_test

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"mime/multipart"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A newBodyFunc returns a body that contains "tea", but that blocks until release is closed.
type newBodyFunc func(t *testing.T, release <-chan struct{}) io.Reader

// writeInTwoSteps writes prefix to w on a goroutine, and suffix once release is closed.
func writeInTwoSteps(w io.WriteCloser, release <-chan struct{}, prefix, suffix string) {
	go func() {
		defer w.Close()
		io.WriteString(w, prefix)
		<-release
		io.WriteString(w, suffix)
	}()
}

func wrapPipe(prefix, suffix string, wrap func(io.Reader) (io.Reader, error)) newBodyFunc {
	return func(t *testing.T, release <-chan struct{}) io.Reader {
		r, w := io.Pipe()
		writeInTwoSteps(w, release, prefix, suffix)
		body, err := wrap(r)
		require.NoError(t, err)
		return body
	}
}

func newDownloadBody(usesHTTP2 bool) newBodyFunc {
	return func(t *testing.T, release <-chan struct{}) io.Reader {
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.(http.Flusher).Flush()
			<-release
			io.WriteString(w, "tea")
		}))
		server.EnableHTTP2 = usesHTTP2
		server.StartTLS()
		t.Cleanup(server.Close)
		resp, err := server.Client().Get(server.URL)
		require.NoError(t, err)
		return resp.Body
	}
}

// A lineReader returns the lines of its input, without their terminators.
type lineReader struct{ scanner *bufio.Scanner }

func (r lineReader) Read(p []byte) (int, error) {
	if !r.scanner.Scan() {
		return 0, io.EOF
	}
	return copy(p, r.scanner.Bytes()), nil
}

// The server's fiber releases each body, so reading it on the loop would deadlock.
func TestBlockingRequestBodyDoesNotBlockTheLoop(t *testing.T) {
	var compressed bytes.Buffer
	encoder := gzip.NewWriter(&compressed)
	io.WriteString(encoder, "tea")
	encoder.Close()
	const gzipHeaderSize = 10
	for name, newBody := range map[string]newBodyFunc{
		"io.Pipe": wrapPipe("t", "ea", func(r io.Reader) (io.Reader, error) { return r, nil }),
		"long MultiReader": wrapPipe("t", "ea", func(r io.Reader) (io.Reader, error) {
			return io.MultiReader(append(slices.Repeat([]io.Reader{strings.NewReader("")}, 1000), r)...), nil
		}),
		"nested": wrapPipe("t", "ea", func(r io.Reader) (io.Reader, error) {
			return bufio.NewReader(io.TeeReader(io.LimitReader(r, 9), io.Discard)), nil
		}),
		"gzip": wrapPipe(compressed.String()[:gzipHeaderSize], compressed.String()[gzipHeaderSize:],
			func(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) }),
		"multipart": wrapPipe("--b\r\nA: b\r\n\r\nt", "ea\r\n--b--\r\n",
			func(r io.Reader) (io.Reader, error) { return multipart.NewReader(r, "b").NextPart() }),
		"Scanner": wrapPipe("t", "ea", func(r io.Reader) (io.Reader, error) { return lineReader{bufio.NewScanner(r)}, nil }),
		"wrapped os.Pipe": func(t *testing.T, release <-chan struct{}) io.Reader {
			r, w, err := os.Pipe()
			require.NoError(t, err)
			t.Cleanup(func() { r.Close() })
			writeInTwoSteps(w, release, "t", "ea")
			return io.LimitReader(r, 9)
		},
		"net.Pipe": func(_ *testing.T, release <-chan struct{}) io.Reader {
			r, w := net.Pipe()
			writeInTwoSteps(w, release, "t", "ea")
			return r
		},
		"HTTP/1 response": newDownloadBody(false),
		"HTTP/2 response": newDownloadBody(true),
	} {
		t.Run(name, func(t *testing.T) {
			looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
				release := make(chan struct{})
				body := newBody(t, release)
				url := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
					close(release)
					echoBody(w, r)
				}))
				assert.Equal(t, "tea", mustFetchBody(t, newClient(c), url, body))
			})
		})
	}
}

func TestBodyThatIsWrittenForFibersIsReadInAFiber(t *testing.T) {
	looptest.RunInFiber(t, func(t *testing.T, c *bartender.Context) {
		client, echoURL := newClient(c), formatURL(serveHandler(t, c, echoBody))
		file, w, err := os.Pipe()
		require.NoError(t, err)
		defer file.Close()
		io.WriteString(w, "tea")
		w.Close()
		assert.Equal(t, "tea", mustFetchBody(t, client, echoURL, &fiberReader{Reader: file, c: c}))

		forwardingURL := formatURL(serveHandler(t, c, func(w http.ResponseWriter, r *http.Request) {
			body, err := fetchBody(context.Background(), client, echoURL, http.MaxBytesReader(w, r.Body, 9))
			assert.NoError(t, err)
			io.WriteString(w, body)
		}))
		assert.Equal(t, "tea", mustFetchBody(t, client, forwardingURL, io.MultiReader(strings.NewReader("tea"))))
	})
}
