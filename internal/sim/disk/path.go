package disk

import (
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"
)

// The operations in this file return the errno that Linux does. The working directory is the
// root, there are no links, and permissions are not checked.

const maxNameLength = 255

// A location is the result of resolving a path.
type location struct {
	entry                     // name may be ".", ".." or, for the root, ""
	node             *inode   // nil if the entry does not exist
	ancestors        []*inode // from the root to entry.directory
	hasTrailingSlash bool
}

func (l location) isSpecial() bool { return l.name == "" || l.name == "." || l.name == ".." }

// resolve fails unless the directory that would contain name exists.
func (d *Disk) resolve(name string) (location, error) {
	switch {
	case name == "":
		return location{}, syscall.ENOENT
	case strings.ContainsRune(name, 0):
		return location{}, syscall.EINVAL
	}
	l := location{node: d.root, hasTrailingSlash: strings.HasSuffix(name, "/")}
	for component := range strings.FieldsFuncSeq(name, func(r rune) bool { return r == '/' }) {
		switch {
		case l.node == nil:
			return location{}, syscall.ENOENT
		case !l.node.isDir():
			return location{}, syscall.ENOTDIR
		case len(component) > maxNameLength:
			return location{}, syscall.ENAMETOOLONG
		}
		l.entry = entry{l.node, component}
		switch last := len(l.ancestors) - 1; {
		case component == ".." && last >= 0:
			l.node, l.ancestors = l.ancestors[last], l.ancestors[:last]
		case !l.isSpecial():
			l.node, l.ancestors = l.node.entries[component], append(l.ancestors, l.node)
		}
	}
	return l, nil
}

// lookup returns the existing inode name.
func (d *Disk) lookup(name string) (*inode, error) {
	l, err := d.resolve(name)
	switch {
	case err != nil:
		return nil, err
	case l.node == nil:
		return nil, syscall.ENOENT
	case l.hasTrailingSlash && !l.node.isDir():
		return nil, syscall.ENOTDIR
	}
	return l.node, nil
}

// cleanPath returns the absolute form of name.
func cleanPath(name string) string { return path.Join("/", name) }

func (d *Disk) create(l location, name string, mode fs.FileMode) *inode {
	n := newInode(mode)
	d.changeDirectory(directoryChange{to: l.entry, node: n, description: "the creation of " + cleanPath(name)})
	return n
}

func (d *Disk) open(name string, flag int, perm fs.FileMode) (*inode, error) {
	if flag&os.O_CREATE != 0 {
		switch l, err := d.resolve(name); {
		case err != nil:
			return nil, err
		case l.hasTrailingSlash && !l.isSpecial():
			return nil, syscall.EISDIR
		case l.node == nil:
			return d.create(l, name, perm.Perm()), nil
		case flag&os.O_EXCL != 0:
			return nil, syscall.EEXIST
		}
	}
	n, err := d.lookup(name)
	switch {
	case err != nil:
		return nil, err
	case n.isDir() && flag&(os.O_WRONLY|os.O_RDWR|os.O_CREATE|os.O_TRUNC) != 0:
		return nil, syscall.EISDIR
	case !n.isDir() && flag&syscall.O_DIRECTORY != 0:
		return nil, syscall.ENOTDIR
	case flag&os.O_TRUNC != 0:
		d.changeFile(n, 0, nil)
	}
	return n, nil
}

// mkdirAll returns a PathError that names the component that failed.
func (d *Disk) mkdirAll(name string, perm fs.FileMode) error {
	if n, err := d.lookup(name); err == nil && n.isDir() {
		return nil
	} else if err == nil {
		return wrapError("mkdir", name, syscall.ENOTDIR)
	}
	if end := strings.LastIndexByte(strings.TrimRight(name, "/"), '/'); end > 0 {
		if err := d.mkdirAll(name[:end], perm); err != nil {
			return err
		}
	}
	l, err := d.resolve(name)
	switch {
	case err != nil:
	case l.node == nil:
		d.create(l, name, fs.ModeDir|perm.Perm())
	case !l.node.isDir():
		err = syscall.EEXIST
	}
	return wrapError("mkdir", name, err)
}

func (d *Disk) remove(name string) error {
	n, err := d.lookup(name)
	if err != nil {
		return err
	}
	l, _ := d.resolve(name)
	switch {
	case l.name == "":
		return syscall.EBUSY
	case l.name == ".":
		return syscall.EINVAL
	case l.name == ".." || len(n.entries) > 0:
		return syscall.ENOTEMPTY
	}
	d.changeDirectory(directoryChange{from: l.entry, node: n, description: "the removal of " + cleanPath(name)})
	return nil
}

func (d *Disk) rename(oldName, newName string) error {
	if target, err := d.lookup(newName); err == nil && target.isDir() { // os.Rename never replaces a directory
		if source, err := d.lookup(oldName); err != nil {
			return err
		} else if source != target || oldName == newName {
			return syscall.EEXIST
		}
	}
	if strings.ContainsRune(newName, 0) {
		return syscall.EINVAL // before oldName is resolved
	}
	from, err := d.resolve(oldName)
	if err != nil {
		return err
	}
	to, err := d.resolve(newName)
	switch {
	case err != nil:
		return err
	case from.isSpecial() || to.isSpecial():
		return syscall.EBUSY
	case from.node == nil:
		return syscall.ENOENT
	case !from.node.isDir() && (from.hasTrailingSlash || to.hasTrailingSlash):
		return syscall.ENOTDIR
	case slices.Contains(to.ancestors, from.node):
		return syscall.EINVAL
	case from.node == to.node:
		return nil
	case from.node.isDir() && to.node != nil:
		return syscall.ENOTDIR
	}
	description := "the rename of " + cleanPath(oldName) + " to " + cleanPath(newName)
	d.changeDirectory(directoryChange{from: from.entry, to: to.entry, node: from.node, description: description})
	d.AtRename.reach()
	return nil
}

func wrapError(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}

// A fileInfo is a snapshot of an inode. It implements fs.FileInfo.
type fileInfo struct {
	name    string
	size    int64
	mode    fs.FileMode
	modTime time.Time
}

func (n *inode) stat(name string) fs.FileInfo {
	return fileInfo{path.Base(name), int64(len(n.data)), n.mode, n.modTime}
}

func (info fileInfo) Name() string       { return info.name }
func (info fileInfo) Size() int64        { return info.size }
func (info fileInfo) Mode() fs.FileMode  { return info.mode }
func (info fileInfo) ModTime() time.Time { return info.modTime }
func (info fileInfo) IsDir() bool        { return info.mode.IsDir() }
func (info fileInfo) Sys() any           { return nil }
