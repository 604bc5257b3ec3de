package fiberfs

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/bartender/bartender"
	"github.com/bartender/bartender/internal/config"
	"github.com/bartender/bartender/internal/sys"
)

var errNotRegular = errors.New("not a regular file")

// ReadFile is os.ReadFile. Can wait.
func ReadFile(c *bartender.Context, name string) ([]byte, error) {
	return offloadOnPath(c, "open", name, func() ([]byte, error) {
		file, err := config.Of(c).FileSystem.OpenFile(name, os.O_RDONLY, 0)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		var content bytes.Buffer
		if info, err := file.Stat(); err == nil {
			content.Grow(max(int(info.Size())+bytes.MinRead, 0))
		}
		_, err = content.ReadFrom(file)
		return content.Bytes(), err
	})
}

// ReplaceFile creates or replaces the file name atomically: after a crash it has its previous
// content or data. If the result is nil, data is durable. The file gets the mode perm (before
// the umask). If name is a symbolic link to an existing file, that file is replaced. It fails if
// name is a directory, a device or another file that is not regular.
//
// A crash can leave a temporary file in the same directory, whose name matches ".*.tmp".
// Can wait.
func ReplaceFile(c *bartender.Context, name string, data []byte, perm fs.FileMode) error {
	return callOnPath(c, "open", name, func(fileSystem sys.FileSystem) error {
		target, info, err := fileSystem.RealPath(name)
		switch {
		case name == "":
			return &fs.PathError{Op: "open", Err: syscall.ENOENT}
		case err != nil:
			target = name
		case !info.Mode().IsRegular():
			return &fs.PathError{Op: "open", Path: name, Err: errNotRegular}
		}
		directory, base := filepath.Split(target)
		file, temporaryName, err := createTemporaryFile(fileSystem, directory, base, perm)
		if err != nil {
			return err
		}
		_, err = file.Write(data)
		if err == nil {
			err = file.Sync()
		}
		err = cmp.Or(err, file.Close())
		if err == nil {
			err = fileSystem.Rename(temporaryName, target)
		}
		if err != nil {
			_ = fileSystem.Remove(temporaryName)
			return err
		}
		return ignoreUnsyncable(syncDirectory(fileSystem, cmp.Or(directory, ".")))
	})
}

// createTemporaryFile numbers its names, because a random name would differ between two runs of
// a simulation. directory is empty or ends in a slash.
func createTemporaryFile(fileSystem sys.FileSystem, directory, base string, perm fs.FileMode) (sys.File, string, error) {
	const maxBaseLength = 200 // leaves room for the suffix within NAME_MAX, which is 255
	base = strings.ToValidUTF8(base[:min(len(base), maxBaseLength)], "")
	for index := 0; ; index++ {
		name := fmt.Sprintf("%s.%s.%d.tmp", directory, base, index)
		file, err := fileSystem.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
		if !errors.Is(err, fs.ErrExist) {
			return file, name, err
		}
	}
}

// Rename is os.Rename. It is durable after SyncDir of the directories of both names. Can wait.
func Rename(c *bartender.Context, oldName, newName string) error {
	_, err, startErr := offload(c, func() (struct{}, error) { return struct{}{}, config.Of(c).FileSystem.Rename(oldName, newName) })
	if startErr != nil {
		return &os.LinkError{Op: "rename", Old: oldName, New: newName, Err: startErr}
	}
	return err
}

// Remove is os.Remove. It is durable after SyncDir of the directory of name. Can wait.
func Remove(c *bartender.Context, name string) error {
	return callOnPath(c, "remove", name, func(fileSystem sys.FileSystem) error { return fileSystem.Remove(name) })
}

// MkdirAll is os.MkdirAll, and also makes the directories durable. It syncs every ancestor of
// name even if name existed, since its creator may have been killed before that. Can wait.
func MkdirAll(c *bartender.Context, name string, perm fs.FileMode) error {
	return callOnPath(c, "mkdir", name, func(fileSystem sys.FileSystem) error {
		if err := fileSystem.MkdirAll(name, perm); err != nil {
			return err
		}
		for path := resolvePath(fileSystem, name); path != filepath.Dir(path); path = filepath.Dir(path) {
			if err := ignoreUnsyncable(syncDirectory(fileSystem, filepath.Dir(path))); err != nil {
				return err
			}
		}
		return nil
	})
}

// ReadDir is os.ReadDir, except that it also calls the Info method of each entry, which would
// otherwise block the loop. Can wait.
func ReadDir(c *bartender.Context, name string) ([]fs.DirEntry, error) {
	return offloadOnPath(c, "open", name, func() ([]fs.DirEntry, error) {
		entries, err := config.Of(c).FileSystem.ReadDir(name)
		for i, entry := range entries {
			info, infoErr := entry.Info()
			entries[i] = loadedDirEntry{entry, info, infoErr}
		}
		return entries, err
	})
}

type loadedDirEntry struct {
	fs.DirEntry
	info    fs.FileInfo
	infoErr error
}

func (e loadedDirEntry) Info() (fs.FileInfo, error) { return e.info, e.infoErr }

func (e loadedDirEntry) String() string { return fs.FormatDirEntry(e) }

// Stat is os.Stat. Can wait.
func Stat(c *bartender.Context, name string) (fs.FileInfo, error) {
	return offloadOnPath(c, "stat", name, func() (fs.FileInfo, error) { return config.Of(c).FileSystem.Stat(name) })
}

// SyncDir makes the entries of the directory name durable: the files that were created, renamed
// or removed in it, but not their content. Can wait.
func SyncDir(c *bartender.Context, name string) error {
	return callOnPath(c, "sync", name, func(fileSystem sys.FileSystem) error { return syncDirectory(fileSystem, name) })
}

func openDirectory(fileSystem sys.FileSystem, name string) (sys.File, error) {
	return fileSystem.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
}

func syncDirectory(fileSystem sys.FileSystem, name string) error {
	directory, err := openDirectory(fileSystem, name)
	if err != nil {
		return err
	}
	defer directory.Close()
	return directory.Sync()
}

// ignoreUnsyncable filters the error of opening or syncing a directory that the caller did not
// name. It returns nil if the process may not read the directory, or its file system cannot sync
// it.
func ignoreUnsyncable(err error) error {
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// resolvePath returns the real path of name, or name if that cannot be resolved.
func resolvePath(fileSystem sys.FileSystem, name string) string {
	if path, _, err := fileSystem.RealPath(name); err == nil {
		return path
	}
	return name
}
