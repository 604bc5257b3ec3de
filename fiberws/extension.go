package fiberws

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/gobwas/httphead"
	"github.com/gobwas/ws/wsflate"
)

// The negotiation of permessage-deflate (RFC 7692, section 7.1). Both directions always use no
// context takeover, so a connection stores no LZ77 window between messages.

// deflateExtension is the prefix of the client's offer and of the server's response.
const deflateExtension = "permessage-deflate; server_no_context_takeover; client_no_context_takeover"

// deflateOffer also lets the server limit the client's window.
const deflateOffer = deflateExtension + "; client_max_window_bits"

// windowBits is the base-2 logarithm of the largest LZ77 window that a Conn may compress with.
// Zero means that permessage-deflate was not negotiated.
type windowBits = wsflate.WindowBits

const minWindowBits, maxWindowBits windowBits = 8, 15

// parseExtensions returns the elements of Sec-WebSocket-Extensions in h, or nil if the header
// is absent or malformed.
func parseExtensions(h http.Header) []httphead.Option {
	extensions, ok := httphead.ParseOptions([]byte(strings.Join(h[extensionsHeader], ",")), nil)
	if !ok {
		return nil
	}
	return extensions
}

// acceptDeflateOffer accepts the first valid permessage-deflate offer in requestHeader. It
// returns the server's window and the value of the response header, or zero values if there
// is no such offer.
func acceptDeflateOffer(requestHeader http.Header) (bits windowBits, response string) {
	for _, extension := range parseExtensions(requestHeader) {
		var offer wsflate.Parameters
		switch {
		case string(extension.Name) != wsflate.ExtensionName || offer.Parse(extension) != nil:
			continue
		case offer.ServerMaxWindowBits.Defined():
			return offer.ServerMaxWindowBits, fmt.Sprintf("%s; server_max_window_bits=%d", deflateExtension, offer.ServerMaxWindowBits)
		}
		return maxWindowBits, deflateExtension
	}
	return 0, ""
}

// checkExtensionResponse validates the extensions in the server's responseHeader, and returns
// the client's window. offered reports whether the request had deflateOffer.
func checkExtensionResponse(responseHeader http.Header, offered bool) (windowBits, error) {
	value, extensions := strings.Join(responseHeader[extensionsHeader], ", "), parseExtensions(responseHeader)
	switch {
	case value == "":
		return 0, nil
	case !offered:
		return 0, errors.New("the server chose an extension, and none was offered")
	case len(extensions) != 1 || string(extensions[0].Name) != wsflate.ExtensionName:
		return 0, fmt.Errorf("the server chose the extensions %q, and only permessage-deflate was offered", value)
	}
	var response wsflate.Parameters
	err := response.Parse(extensions[0])
	bits := cmp.Or(response.ClientMaxWindowBits, maxWindowBits)
	switch {
	case err != nil:
		return 0, fmt.Errorf("the server's permessage-deflate response is invalid: %w", err)
	case bits < minWindowBits:
		return 0, errors.New("the server's client_max_window_bits has no value")
	case !response.ServerNoContextTakeover:
		return 0, errors.New("the server accepted permessage-deflate without the requested server_no_context_takeover")
	}
	return bits, nil
}
