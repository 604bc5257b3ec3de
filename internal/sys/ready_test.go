package sys

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestPollAndSelectAgreeOnReadiness(t *testing.T) {
	for _, ready := range []func(fd int, ev Events) bool{Ready, isReadyBySelect} {
		r, w, err := Pipe()
		require.NoError(t, err)
		assert.False(t, ready(r, Readable))
		assert.True(t, ready(w, Writable))
		_, err = unix.Write(w, []byte{1})
		require.NoError(t, err)
		assert.True(t, ready(r, Readable))
		unix.Close(r)
		unix.Close(w)
		assert.True(t, ready(r, Readable), "a closed descriptor must count as ready")
	}
}
