package probe

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/net/html/charset"

	"github.com/bartender/bartender/monitor/internal/netconfig"
)

// These limit how much of a response body is read, both before and after decompression. The second
// applies only if the assertions fail on the first initialBodyBytes.
const initialBodyBytes, maxBodyBytes = 1 << 20, 16 << 20

var errBodyTooLarge = fmt.Errorf("only the first %d MiB were examined", maxBodyBytes>>20)

// largeBodySemaphore limits how many bodies above initialBodyBytes are decompressed and examined at once.
var largeBodySemaphore = make(chan struct{}, 2)

func (h HTTP) checkBody(resp *http.Response) error {
	// Read the body even if there are no assertions on it, because an incomplete response is a failure.
	retain := h.hasBodyAssertions() || resp.Header.Get("Content-Encoding") != ""
	raw, _, err := readBuffered(io.LimitReader(resp.Body, initialBodyBytes), retain)
	if err != nil {
		return fmt.Errorf("reading the body: %w", netconfig.DescribeEOF(err))
	}
	truncated, err := h.checkRawBody(resp, raw, initialBodyBytes)
	if err == nil || !truncated {
		return err
	}
	raw, _, err = readBuffered(io.LimitReader(io.MultiReader(bytes.NewReader(raw), resp.Body), maxBodyBytes), true)
	if err != nil {
		return fmt.Errorf("reading the body: %w", netconfig.DescribeEOF(err))
	}
	largeBodySemaphore <- struct{}{}
	defer func() { <-largeBodySemaphore }()
	truncated, err = h.checkRawBody(resp, raw, maxBodyBytes)
	if err != nil && truncated {
		return fmt.Errorf("%w; %w", err, errBodyTooLarge)
	}
	return err
}

// checkRawBody decompresses raw and applies the assertions. truncated reports whether the body
// reached limit bytes, before or after decompression.
func (h HTTP) checkRawBody(resp *http.Response, raw []byte, limit int) (truncated bool, err error) {
	body, truncated := raw, len(raw) == limit
	// Decompress only after reading, so that no decoder is allocated for a stalled response.
	if encoding := resp.Header.Get("Content-Encoding"); encoding != "" && len(raw) > 0 && resp.StatusCode != http.StatusPartialContent {
		body, err = decompressBody(raw, strings.ToLower(encoding), limit)
		if err != nil && !(truncated && errors.Is(err, io.ErrUnexpectedEOF)) {
			return false, fmt.Errorf("reading the body: %w", err)
		}
		truncated = truncated || len(body) == limit
	}
	err = h.checkBodyText(body)
	if err == nil {
		return truncated, nil
	}
	// Many pages are UTF-8 whatever they declare, so the declared charset is tried second.
	encoding, _, _ := charset.DetermineEncoding(body, resp.Header.Get("Content-Type"))
	text, decodeErr := encoding.NewDecoder().Bytes(body)
	if decodeErr == nil && h.checkBodyText(text) == nil {
		return truncated, nil
	}
	return truncated, err
}

func (h HTTP) checkBodyText(text []byte) error {
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	switch {
	case !bytes.Contains(text, []byte(h.Contains)):
		return fmt.Errorf("the body does not contain %q", h.Contains)
	case h.Matches != nil && !h.Matches.Match(text):
		return fmt.Errorf("the body does not match %q", h.Matches)
	}
	return checkJSON(h.JSON, text)
}

func decompressBody(data []byte, contentEncoding string, limit int) ([]byte, error) {
	var r io.Reader
	var err error
	switch contentEncoding {
	case "gzip", "x-gzip":
		r, err = gzip.NewReader(bytes.NewReader(data))
	case "deflate":
		r, err = zlib.NewReader(bytes.NewReader(data))
		if err != nil { // Some servers omit the zlib wrapper, and browsers accept that.
			r, err = flate.NewReader(bytes.NewReader(data)), nil
		}
	case "br":
		r = brotli.NewReader(bytes.NewReader(data))
	case "zstd":
		// HTTP allows a window of 8 MiB. A decoder without concurrency needs no Close.
		r, err = zstd.NewReader(bytes.NewReader(data), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(8<<20))
	default: // Browsers ignore an unknown Content-Encoding, such as "UTF-8".
		return data, nil
	}
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(r, int64(limit)))
}
