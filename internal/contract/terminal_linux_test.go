package contract

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/fakebsd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// openPseudoTerminal returns the master and slave descriptors of a pseudo-terminal, in blocking mode.
func openPseudoTerminal(t *testing.T) (master, tty int) {
	master, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skip("no pseudo-terminals: ", err)
	}
	closeOnCleanup(t, master)
	require.NoError(t, unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	require.NoError(t, err)
	tty, err = unix.Open(fmt.Sprint("/dev/pts/", number), unix.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	closeOnCleanup(t, tty)
	return master, tty
}

// setRawMode disables ICANON and ECHO on tty, and sets VMIN (bytes) and VTIME (tenths of a second).
func setRawMode(t *testing.T, tty int, vmin, vtime uint8) {
	mode, err := unix.IoctlGetTermios(tty, unix.TCGETS)
	require.NoError(t, err)
	mode.Lflag &^= unix.ICANON | unix.ECHO
	mode.Cc[unix.VMIN], mode.Cc[unix.VTIME] = vmin, vtime
	require.NoError(t, unix.IoctlSetTermios(tty, unix.TCSETS, mode))
}

func TestTerminalReadReturnsLinesThenEOF(t *testing.T) {
	runInFiber(t, func(t *testing.T, c *Context) {
		master, tty := openPseudoTerminal(t)
		c.After(time.Millisecond, func() { writeString(t, master, "typed\n") })
		line, err := readString(c, tty)
		require.NoError(t, err)
		assert.Equal(t, "typed\n", line)

		fakebsd.SkipOnGVisor(t, "its terminals do not support VEOF")
		writeString(t, master, "\x04")
		assert.Equal(t, io.EOF, extractError(readString(c, tty)))
	})
}

// To avoid blocking, Write reopens a slave, and sets O_NONBLOCK on a master during each call.
func TestWriteToFullTerminalDoesNotBlockLoop(t *testing.T) {
	fakebsd.SkipOnGVisor(t, "its terminals have an unbounded output buffer")
	runInFiber(t, func(t *testing.T, c *Context) {
		for _, width := range []int{10, 25, 72, 1 << 20} {
			master, tty := openPseudoTerminal(t)
			setRawMode(t, tty, 1, 0)
			line := []byte(strings.Repeat("x", width) + "\n")
			for _, fd := range []int{tty, master} {
				var err error
				for err == nil {
					err = c.Timeout(time.Second, func() error { return extractError(c.Write(fd, line)) })
				}
				assert.ErrorIs(t, err, bartender.ErrTimeout)
				assert.False(t, isNonblocking(t, fd))
			}
		}
	}, withVirtualTime)
}

func TestARawTerminalNeitherBlocksNorEndsEarly(t *testing.T) {
	const maxVTime = 255 // 25.5 s
	for _, mode := range []struct{ vmin, vtime uint8 }{{16, maxVTime}, {0, maxVTime}, {0, 0}, {1, 0}} {
		for _, nonblocking := range []bool{false, true} {
			t.Run(fmt.Sprintf("%+v, non-blocking %v", mode, nonblocking), func(t *testing.T) {
				if mode.vmin != 1 {
					fakebsd.SkipOnGVisor(t, "its terminals ignore VMIN and VTIME")
				}
				runInFiber(t, func(t *testing.T, c *Context) {
					master, tty := openPseudoTerminal(t)
					setRawMode(t, tty, mode.vmin, mode.vtime)
					require.NoError(t, unix.SetNonblock(tty, nonblocking))
					var actual string
					readerFiber := startFiber(c, func() error {
						return c.Timeout(20*time.Second, func() (err error) {
							actual, err = readString(c, tty)
							return cmp.Or(err, c.Sleep(time.Microsecond)) // Sleep fails if the read blocked past the timeout
						})
					})
					assertLoopIdle(t, c)
					writeString(t, master, "ab")
					require.NoError(t, readerFiber.waitForResult())
					assert.Equal(t, "ab", actual)

					fakebsd.SkipOnGVisor(t, "its terminals do not hang up")
					readerFiber = startFiber(c, func() error { return extractError(readString(c, tty)) })
					require.NoError(t, c.CloseFD(master))
					assert.Equal(t, io.EOF, readerFiber.waitForResult())
				})
			})
		}
	}
}
