package disk

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
)

// syncInode makes the changes of n durable whose sequence number is at most lastSequence. For a
// file that does not include its directory entry.
func (d *Disk) syncInode(n *inode, lastSequence uint64) {
	if n.isDir() {
		d.commitDirectoryChanges(func(change directoryChange) bool {
			return change.sequence <= lastSequence && (change.from.directory == n || change.to.directory == n)
		})
		return
	}
	syncedCount := 0
	for ; syncedCount < len(n.changes) && n.changes[syncedCount].sequence <= lastSequence; syncedCount++ {
		n.durableData = n.changes[syncedCount].applyTo(n.durableData)
	}
	n.changes = slices.Delete(n.changes, 0, syncedCount)
}

// commitDirectoryChanges makes the pending changes that isSelected chooses durable, along with
// the earlier changes that they depend on.
//
// A change depends on the earlier changes of the same entries: otherwise a new "log" could
// replace one whose rename to "log.1" was lost. One that moves an inode to another directory, or
// moves or removes a directory, depends on every earlier change, so that no inode is orphaned.
func (d *Disk) commitDirectoryChanges(isSelected func(directoryChange) bool) {
	var committed, pending []directoryChange
	requiredEntries, requiresAll := map[entry]bool{}, false
	for _, change := range slices.Backward(d.directoryChanges) {
		if !requiresAll && !requiredEntries[change.from] && !requiredEntries[change.to] && !isSelected(change) {
			pending = append(pending, change)
			continue
		}
		committed = append(committed, change)
		requiredEntries[change.from], requiredEntries[change.to] = true, true
		delete(requiredEntries, entry{})
		if from, to := change.from.directory, change.to.directory; from != nil && (change.node.isDir() || to != nil && to != from) {
			requiresAll = true
		}
	}
	for _, change := range slices.Backward(committed) {
		change.applyTo(func(directory *inode) map[string]*inode { return directory.durableEntries })
	}
	slices.Reverse(pending)
	d.directoryChanges = pending
}

// CutPower keeps a random subset of the pending changes, and discards the cache. No process may
// use its open files afterwards.
func (d *Disk) CutPower() {
	d.commitDirectoryChanges(func(directoryChange) bool { return d.scheduler.OneIn(2) })
	for _, change := range d.directoryChanges {
		d.recordEvent("loses", change.description)
	}
	d.directoryChanges = nil

	damagedFiles := map[*inode]string{}
	for _, n := range d.dirtyFiles {
		cachedData := n.data
		d.writeBackRandomly(n)
		n.isListed = false
		if !bytes.Equal(n.data, cachedData) {
			damagedFiles[n] = fmt.Sprintf("(%d bytes before, %d after)", len(cachedData), len(n.data))
		}
	}
	d.dirtyFiles = nil

	walk(d.root, "", func(path string, n *inode) {
		n.entries = maps.Clone(n.durableEntries)
		if sizes, ok := damagedFiles[n]; ok {
			d.recordEvent("loses", "unsynced data of "+path+" "+sizes)
		}
	})
}

// walk calls visit for n and then for its descendants, in sorted order.
func walk(n *inode, path string, visit func(path string, n *inode)) {
	visit(path, n)
	for _, name := range n.sortedNames() {
		walk(n.entries[name], path+"/"+name, visit)
	}
}

// writeBackRandomly makes a random part of the pending changes of the file n durable, and drops
// the rest from the cache.
//
// The size and each sector independently keep a prefix of the changes. So a sector has a content
// that it once had, and is zero if the file grew but the sector's data was lost.
func (d *Disk) writeBackRandomly(n *inode) {
	if len(n.changes) == 0 {
		return
	}
	sizeChangeCount := d.randomPrefixLength(len(n.changes))
	keepsAllSectors := d.scheduler.OneIn(3)
	sectorChangeCounts := map[int]int{}
	content, size := n.durableData, len(n.durableData)
	for i, change := range n.changes {
		if change.data == nil {
			if i >= sizeChangeCount {
				break // the later writes went to blocks that the durable inode does not have
			}
			content, size = change.applyTo(content), change.offset
			continue
		}
		for offset, end := change.offset, change.offset+len(change.data); offset < end; {
			sector := offset / sectorSize
			nextOffset := min((sector+1)*sectorSize, end)
			if _, ok := sectorChangeCounts[sector]; !ok {
				sectorChangeCounts[sector] = i + d.randomPrefixLength(len(n.changes)-i)
			}
			if keepsAllSectors || i < sectorChangeCounts[sector] {
				content = fileChange{offset: offset, data: change.data[offset-change.offset : nextOffset-change.offset]}.applyTo(content)
			}
			if i < sizeChangeCount || i == sizeChangeCount && nextOffset < end && d.scheduler.OneIn(2*(len(change.data)/sectorSize+1)) {
				size = max(size, nextOffset) // in the second case, the file ends within a write
			}
			offset = nextOffset
		}
	}
	n.durableData = resize(content, size)
	n.data, n.changes = bytes.Clone(n.durableData), nil
}

// randomPrefixLength returns a number in [0, length], and favours both bounds.
func (d *Disk) randomPrefixLength(length int) int {
	switch d.scheduler.Rand.IntN(3) {
	case 0:
		return 0
	case 1:
		return length
	}
	return d.scheduler.Rand.IntN(length + 1)
}

// failSync drops a random part of the pending writes of the file n, and keeps its size. Linux
// also marks the pages of a failed fsync as clean, so that a second fsync succeeds without them.
func (d *Disk) failSync(n *inode) {
	if len(n.changes) > 0 {
		n.syncErrorCount++
		n.syncErr = d.Err
	}
	size := len(n.data)
	d.writeBackRandomly(n)
	n.data, n.durableData = resize(n.data, size), resize(n.durableData, size)
}
