package sys

import (
	"net"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Linux rejects UDP_SEGMENT on a socket with SO_NO_CHECK.
func TestSendBatchFallsBackWhenKernelRejectsGSO(t *testing.T) {
	peer, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer peer.Close()
	k := new(System)
	fd, err := k.Socket(unix.AF_INET, unix.SOCK_DGRAM)
	require.NoError(t, err)
	defer k.Close(fd)
	require.NoError(t, k.SetOption(fd, unix.SOL_SOCKET, unix.SO_NO_CHECK, 1))
	to := peer.LocalAddr().(*net.UDPAddr).AddrPort()
	sent, err := k.SendBatch(fd, unix.AF_INET, []Datagram{{[]byte("ab"), to}, {[]byte("cd"), to}})
	require.NoError(t, err)
	require.Equal(t, 2, sent)
	for _, expected := range []string{"ab", "cd"} {
		buf := make([]byte, 9)
		n, err := peer.Read(buf)
		require.NoError(t, err)
		assert.Equal(t, expected, string(buf[:n]))
	}
}

// NoEscape hides these arguments from the callers' escape analysis, so this test checks the
// compiler's analysis of the callees.
func TestNoEscapeArgumentsDoNotEscape(t *testing.T) {
	output, err := exec.Command("go", "build", "-gcflags=-m", ".").CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "parts does not escape")
	assert.NotRegexp(t, `(?m)(socket|file|blocking|gvisor)(_\w+)?\.go.*leaking param( content)?: (p|parts)$`, string(output))
}
