package probe

import "golang.org/x/sys/unix"

func statfs(path string) (fileSystemStats, error) {
	var s unix.Statfs_t
	err := unix.Statfs(path, &s)
	return fileSystemStats{float64(s.F_bsize), float64(s.F_blocks), float64(s.F_bfree), float64(s.F_bavail), float64(s.F_files), float64(s.F_ffree)}, err
}
