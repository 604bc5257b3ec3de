//go:build !linux && !netbsd && !openbsd

package probe

import "golang.org/x/sys/unix"

func statfs(path string) (fileSystemStats, error) {
	var s unix.Statfs_t
	err := unix.Statfs(path, &s)
	return fileSystemStats{float64(s.Bsize), float64(s.Blocks), float64(s.Bfree), float64(s.Bavail), float64(s.Files), float64(s.Ffree)}, err
}
