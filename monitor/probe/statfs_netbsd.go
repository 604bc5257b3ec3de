package probe

import "golang.org/x/sys/unix"

func statfs(path string) (fileSystemStats, error) {
	var s unix.Statvfs_t
	err := unix.Statvfs(path, &s)
	return fileSystemStats{float64(s.Frsize), float64(s.Blocks), float64(s.Bfree), float64(s.Bavail), float64(s.Files), float64(s.Ffree)}, err
}
