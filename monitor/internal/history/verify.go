package history

import (
	"encoding/binary"
	"fmt"
	"os"

	bolt "go.etcd.io/bbolt"
)

// The layout of a bbolt page. Integers are in the machine's byte order.
const (
	pageHeaderSize     = 16 // id (8 bytes), flags (2), element count (2), overflow page count (4)
	elementSize        = 16 // branch: offset (4), key size (4), child (8); leaf: flags (4), offset (4), key size (4), value size (4)
	metaFreelistOffset = 48 // of the freelist's page id, in a meta page

	branchFlag, leafFlag, freelistFlag = 0x01, 0x02, 0x10
)

// pageVerifier checks that a file's pages form a tree, and that their sizes are within the file.
// bbolt trusts both, so a cycle or a huge size exhausts the stack or the memory, which recover
// cannot handle. Tx.Check has the same flaw, and it maps the whole file into resident memory.
type pageVerifier struct {
	file     *os.File
	pageSize uint64
	visited  []bool // by page id
}

// verifyPages returns ErrCorrupt if a page that tx can reach is invalid.
func verifyPages(tx *bolt.Tx) error {
	file, err := os.Open(tx.DB().Path())
	if err != nil {
		return err
	}
	defer file.Close()
	pageSize := uint64(tx.DB().Info().PageSize)
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.Size() < tx.Size() {
		return fmt.Errorf("%w: truncated to %d of %d bytes", ErrCorrupt, info.Size(), tx.Size())
	}
	v := pageVerifier{file, pageSize, make([]bool, uint64(tx.Size())/pageSize)}
	var freelistID [8]byte
	if _, err := file.ReadAt(freelistID[:], int64(uint64(tx.ID()%2)*pageSize+metaFreelistOffset)); err != nil {
		return err
	}
	if err := v.verifyTrees(binary.NativeEndian.Uint64(freelistID[:]), uint64(tx.Cursor().Bucket().Root())); err != nil {
		return err
	}
	return tx.ForEach(func(_ []byte, bucket *bolt.Bucket) error {
		if bucket.Root() == 0 { // It is inline, in the root bucket's page.
			return nil
		}
		return v.verifyTrees(uint64(bucket.Root()))
	})
}

// verifyTrees verifies the pages in stack, and their descendants.
func (v *pageVerifier) verifyTrees(stack ...uint64) error {
	order, page := binary.NativeEndian, make([]byte, v.pageSize)
	for len(stack) > 0 {
		id := stack[len(stack)-1]
		stack = stack[:len(stack)-1]
		if id >= uint64(len(v.visited)) || v.visited[id] {
			return fmt.Errorf("%w: page %d is outside the file, or is referenced twice", ErrCorrupt, id)
		}
		v.visited[id] = true
		if _, err := v.file.ReadAt(page, int64(id*v.pageSize)); err != nil {
			return fmt.Errorf("%w: %w", ErrCorrupt, err)
		}
		flags, elementCount, pageCount := order.Uint16(page[8:]), uint64(order.Uint16(page[10:])), 1+uint64(order.Uint32(page[12:]))
		valid := order.Uint64(page) == id && id+pageCount <= uint64(len(v.visited))
		if flags != freelistFlag {
			// With keys of at most 200 bytes, bbolt splits a page before its elements outgrow it.
			valid = valid && (flags == branchFlag || flags == leafFlag) && pageHeaderSize+elementCount*elementSize <= v.pageSize
		}
		for i := uint64(0); valid && flags != freelistFlag && i < elementCount; i++ {
			end := pageHeaderSize + i*elementSize
			fields := page[end:][4:elementSize]
			if flags == branchFlag {
				fields = page[end:][:8]
				stack = append(stack, order.Uint64(page[end+8:]))
			}
			for ; len(fields) > 0; fields = fields[4:] {
				end += uint64(order.Uint32(fields))
			}
			valid = end <= pageCount*v.pageSize
		}
		if !valid {
			return fmt.Errorf("%w: page %d is invalid", ErrCorrupt, id)
		}
	}
	return nil
}
