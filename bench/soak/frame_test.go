package main

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCheckFrameDetectsCorruption(t *testing.T) {
	frame := appendFrame(nil, header{conn: 7, seq: 3, size: 40}, rand.New(rand.NewPCG(1, 1)))
	assert.NoError(t, checkFrame(frame, 7, 3))
	assert.Error(t, checkFrame(frame, 8, 3), "misdelivered")
	assert.Error(t, checkFrame(frame, 7, 4), "doubled")
	for i := range frame {
		assert.Error(t, checkFrame(slices.Delete(slices.Clone(frame), i, i+1), 7, 3), "byte %d lost", i)
	}
}

func TestExpectEchoDistinguishesCorruptionFromShortRead(t *testing.T) {
	expect := func(reply string) error {
		_, err := expectEcho(bytes.NewReader([]byte(reply)), []byte("abcd"))
		return err
	}
	assert.NoError(t, expect("abcd"))
	assert.True(t, isCorruption(expect("ax")))
	assert.Error(t, expect("ab"))
	assert.False(t, isCorruption(expect("ab")))
}
