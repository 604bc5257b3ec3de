package faults

import (
	"syscall"
	"testing"

	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFaultTruncatesOrFailsSendBuffers(t *testing.T) {
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	require.NoError(t, err)
	defer syscall.Close(pair[0])
	defer syscall.Close(pair[1])
	c := config.Config{Kernel: new(sys.System)}
	Option(&c)
	parts, buf := [][]byte{[]byte("ab"), []byte("cde")}, make([]byte, 9)
	for allowedBytes := 1; allowedBytes <= 5; allowedBytes++ {
		removeFault := Inject(c.Kernel, func(Op, int, int) (int, syscall.Errno) { return allowedBytes, 0 })
		_, err := c.Kernel.SendBuffers(pair[0], parts)
		require.NoError(t, err)
		removeFault()
		n, err := c.Kernel.Recv(pair[1], buf)
		require.NoError(t, err)
		assert.Equal(t, "abcde"[:allowedBytes], string(buf[:n]))
	}
	Inject(c.Kernel, func(Op, int, int) (int, syscall.Errno) { return 0, syscall.ENOBUFS })
	_, err = c.Kernel.SendBuffers(pair[0], parts)
	assert.Equal(t, syscall.ENOBUFS, err)
}
