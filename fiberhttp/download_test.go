package fiberhttp_test

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/fiberhttp"
	"github.com/bartender/bartender/fibernet"
	"github.com/bartender/bartender/internal/looptest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestSlowDownloadsWaitAndSmallWritesDoNot(t *testing.T) {
	const clientCount, bufferLimit = 10, 6 << 20
	body := bytes.Repeat([]byte("0123456789abcdef"), 96<<10)
	for _, writeSize := range []int{1 << 10, 32 << 10, len(body)} {
		t.Run(strconv.Itoa(writeSize), func(t *testing.T) {
			looptest.RunInSimulation(t, func(t *testing.T, c *bartender.Context) {
				l, err := fibernet.Listen(c, "tcp", "127.0.0.1:0")
				require.NoError(t, err)
				l.SetBufferLimit(bufferLimit)
				smallResponseSize := 0
				c.Go(func() {
					_ = fiberhttp.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
						if r.URL.Path == "/small" {
							turn := c.Stats().Turns
							for ; smallResponseSize < 256<<10; smallResponseSize += 1 << 10 {
								_, _ = w.Write(body[:1<<10])
							}
							assert.Equal(t, turn, c.Stats().Turns, "small writes waited")
							return
						}
						for p := body; len(p) > 0; p = p[writeSize:] {
							_, err := w.Write(p[:writeSize])
							assert.NoError(t, err)
						}
					}))
				})
				startDownload := func(path string) io.Reader {
					conn, err := fibernet.Dial(c, "tcp", l.Addr().String())
					require.NoError(t, err)
					require.NoError(t, conn.SetOption(unix.SOL_SOCKET, unix.SO_RCVBUF, 16<<10))
					require.NoError(t, conn.Queue([]byte("GET "+path+" HTTP/1.1\r\nHost: test\r\n\r\n")))
					response, err := http.ReadResponse(bufio.NewReader(conn), nil)
					require.NoError(t, err)
					return response.Body
				}
				var downloads []io.Reader
				for range clientCount {
					downloads = append(downloads, startDownload("/"))
				}
				if writeSize > 1<<10 { // large writes wait long before small ones have to
					small, err := io.ReadAll(startDownload("/small"))
					require.NoError(t, err)
					assert.Len(t, small, smallResponseSize)
				}
				chunk := make([]byte, 128<<10)
				for range len(body) / len(chunk) {
					require.NoError(t, c.Sleep(5*time.Second))
					for _, download := range downloads {
						_, err := io.ReadFull(download, chunk)
						require.NoError(t, err)
						require.True(t, bytes.Equal(body[:len(chunk)], chunk))
					}
				}
			})
		})
	}
}
