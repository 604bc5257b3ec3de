package sys

import (
	"math/bits"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An FDSet is a descriptor bit set of any size. select(2) reads beyond the first unix.FdSet,
// up to the highest descriptor that it is given.
type FDSet []unix.FdSet

const (
	// FDSetSize is FD_SETSIZE.
	FDSetSize  = int(unsafe.Sizeof(unix.FdSet{})) * 8
	fdsPerWord = int(unsafe.Sizeof(unix.FdSet{}.Bits[0])) * 8
)

// Put adds fd to s if member is true, and removes it otherwise. In both cases s grows to cover
// fd.
func (s *FDSet) Put(fd int, member bool) {
	for len(*s)*FDSetSize <= fd {
		*s = append(*s, unix.FdSet{})
	}
	if member {
		(*s)[fd/FDSetSize].Set(fd % FDSetSize)
	} else {
		(*s)[fd/FDSetSize].Clear(fd % FDSetSize)
	}
}

// All yields the members, lowest first.
func (s FDSet) All(yield func(fd int) bool) {
	for i := range s {
		for j, word := range &s[i].Bits {
			for w := uint64(word) & (1<<fdsPerWord - 1); w != 0; w &= w - 1 {
				if !yield(i*FDSetSize + j*fdsPerWord + bits.TrailingZeros64(w)) {
					return
				}
			}
		}
	}
}

// Select calls select(2). reads and writes must both cover every descriptor below limit.
func Select(limit int, reads, writes FDSet, timeout time.Duration) error {
	tv := unix.NsecToTimeval(int64(timeout)) // rounds up
	_, err := unix.Select(limit, &reads[0], &writes[0], nil, &tv)
	return err
}
