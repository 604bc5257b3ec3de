package fakebsd

import (
	"testing"

	"github.com/bartender/bartender/internal/sys"
)

// SkipOnGVisor skips t under gVisor. reason names the Linux feature that gVisor lacks.
func SkipOnGVisor(t testing.TB, reason string) {
	if sys.OnGVisor {
		t.Skip("unsupported on gVisor: ", reason)
	}
}
