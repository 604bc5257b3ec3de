//go:build linux

package load

import (
	"bytes"
	"fmt"
	"math/rand/v2"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsflate"
)

const deflateOffer = "Sec-WebSocket-Extensions: permessage-deflate; client_max_window_bits\r\n" // as Chromium sends it

// documentsPerClient is the number of different messages that a client with compression sends in rotation.
const documentsPerClient = 4

// jsonText is JSON records, one on each line. Any 4 KiB of it compresses to about a quarter.
var jsonText = func() (p []byte) {
	random := rand.New(rand.NewPCG(3, 4))
	for len(p) < offsetCount*lineSize+MaxSize {
		p = fmt.Appendf(p, `{"id":%d,"user":"user-%d","status":%q,"price":%.2f,"position":{"x":%d,"y":%d},"active":%t}`+"\n",
			random.IntN(1e6), random.IntN(1000), []string{"open", "filled", "cancelled"}[random.IntN(3)],
			1000*random.Float64(), random.IntN(1000), random.IntN(1000), random.IntN(2) == 0)
	}
	return p
}()

// getBody returns the bytes that follow the sender's number in a message.
func (w *WebSocket) getBody(sender, sequence int) []byte {
	if !w.Compressed {
		return getPayload(sender, sequence, w.Size-senderSize)
	}
	return jsonText[(sender*documentsPerClient+sequence%documentsPerClient)%offsetCount*lineSize:][:w.Size-senderSize]
}

// A payloadCache stores the result of compressing or of decompressing each distinct payload. Without it, the
// generator would be far slower than any server.
type payloadCache map[string][]byte

// convertPayload returns the payload of convert(f), which it calls only for a payload that it has not seen.
func (cache payloadCache) convertPayload(f ws.Frame, convert func(ws.Frame) (ws.Frame, error)) ([]byte, error) {
	if result, ok := cache[string(f.Payload)]; ok {
		return result, nil
	}
	converted, err := convert(f)
	if err == nil {
		cache[string(f.Payload)] = bytes.Clone(converted.Payload)
	}
	return converted.Payload, err
}

func newCompressedFrame(payload []byte) ws.Frame {
	f := ws.NewTextFrame(payload)
	f.Header.Rsv = ws.Rsv(true, false, false)
	return f
}

// sendCompressed sends g.payload with permessage-deflate.
func (g *wsClients) sendCompressed(id int) error {
	deflated, err := g.deflated.convertPayload(ws.NewTextFrame(g.payload), wsflate.CompressFrame)
	if err != nil {
		return err
	}
	g.payload = append(g.payload[:0], deflated...) // sendFrame masks it in place
	return g.sendFrame(id, newCompressedFrame(g.payload))
}

func (g *wsClients) handleCompressed(id int, payload []byte) error {
	message, err := g.inflated.convertPayload(newCompressedFrame(payload), wsflate.DecompressFrame)
	if err != nil {
		return err
	}
	return g.handleMessage(id, message)
}
