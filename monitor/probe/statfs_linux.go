package probe

import "golang.org/x/sys/unix"

// statfs uses Frsize as the block size. Bsize is only the preferred I/O size, which on FUSE and
// virtiofs can be hundreds of times larger.
func statfs(path string) (fileSystemStats, error) {
	var s unix.Statfs_t
	err := unix.Statfs(path, &s)
	return convertStatfs(&s), err
}

func convertStatfs(s *unix.Statfs_t) fileSystemStats {
	return fileSystemStats{float64(s.Frsize), float64(s.Blocks), float64(s.Bfree), float64(s.Bavail), float64(s.Files), float64(s.Ffree)}
}
