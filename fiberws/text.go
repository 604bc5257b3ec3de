package fiberws

import (
	"encoding/binary"
	"errors"
	"unicode/utf8"
)

var errInvalidText = errors.New("text is not valid UTF-8")

// isValidUTF8 is utf8.Valid with a fast path for short ASCII, whose last bytes utf8.Valid
// checks one at a time. A broadcast validates its message once for each client.
func isValidUTF8(p []byte) bool {
	const wordSize, highBits = 8, 0x8080808080808080
	if len(p) < wordSize || len(p) > maxFastPathLength {
		return utf8.Valid(p)
	}
	bits := binary.LittleEndian.Uint64(p[len(p)-wordSize:])
	for rest := p; len(rest) > wordSize; rest = rest[wordSize:] {
		bits |= binary.LittleEndian.Uint64(rest)
	}
	return bits&highBits == 0 || utf8.Valid(p)
}

// maxFastPathLength is the length above which utf8.Valid is faster.
const maxFastPathLength = 256

// validateUTF8Prefix checks text that may end inside a rune. It returns the length of the
// complete runes, and whether p can be the prefix of valid UTF-8.
func validateUTF8Prefix(p []byte) (validLength int, ok bool) {
	validLength = len(p)
	for i := len(p) - 1; i >= 0 && i > len(p)-utf8.UTFMax; i-- {
		if utf8.RuneStart(p[i]) && !utf8.FullRune(p[i:]) {
			validLength = i
		}
	}
	return validLength, utf8.Valid(p[:validLength])
}
