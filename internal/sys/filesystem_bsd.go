//go:build !linux

package sys

import "os"

// A cacheReader reads nothing, because only Linux has a read that fails instead of waiting for
// the disk.
type cacheReader struct{}

func newCacheReader(*os.File, int) *cacheReader { return nil }

// ReadCached implements File.
func (*cacheReader) ReadCached([]byte, int64) int { return 0 }
