package disk

import (
	"bytes"
	"os"
	"path"
	"slices"
	"syscall"
)

// The methods in this file are a test's access to a Disk. They take no simulated time.

// ReadFile returns a copy of the cached content of the file name.
func (d *Disk) ReadFile(name string) ([]byte, error) {
	n, err := d.lookup(name)
	switch {
	case err != nil:
		return nil, wrapError("open", name, err)
	case n.isDir():
		return nil, wrapError("read", name, syscall.EISDIR)
	}
	return bytes.Clone(n.data), nil
}

// WriteFile durably sets the content of the file name. It creates the file and its ancestors if
// they do not exist.
func (d *Disk) WriteFile(name string, data []byte) error {
	if err := d.mkdirAll(path.Dir(name), 0o777); err != nil {
		return err
	}
	n, err := d.open(name, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return wrapError("open", name, err)
	}
	n.data, n.durableData, n.changes = bytes.Clone(data), bytes.Clone(data), nil
	l, _ := d.resolve(name)
	d.commitDirectoryChanges(func(change directoryChange) bool {
		return change.node == n || slices.Contains(l.ancestors, change.node)
	})
	return nil
}

// Remove durably removes the file or empty directory name.
func (d *Disk) Remove(name string) error {
	if err := d.remove(name); err != nil {
		return wrapError("remove", name, err)
	}
	d.commitDirectoryChanges(func(change directoryChange) bool { return change.sequence == d.changeCount })
	return nil
}

// ListFiles returns the absolute paths of the regular files, with each directory in sorted order.
func (d *Disk) ListFiles() (paths []string) {
	walk(d.root, "", func(path string, n *inode) {
		if !n.isDir() {
			paths = append(paths, path)
		}
	})
	return paths
}
