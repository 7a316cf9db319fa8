package pagecache

import (
	"fmt"
	"syscall"
)

// DropAll frees the cached pages of a shared file, mapped or not. Private copies
// stay, and dropped pages come back on demand.
func (fs *FS) DropAll(name string) error {
	f := fs.files.lookup(name)
	if f == nil || f.shared == nil {
		return fmt.Errorf("drop the pages of shared file %q: %w", name, syscall.ENOENT)
	}
	return fs.dropPages(f.inode, 0, 0)
}

// DropZeros frees the cached pages of a shared file for which its layer stores
// no data. A guest's first write to free memory leaves such a page behind, next
// to the private copy. Private copies stay, and dropped pages come back on demand.
func (fs *FS) DropZeros(name string) error {
	f := fs.files.lookup(name)
	if f == nil || f.shared == nil {
		return fmt.Errorf("drop zeros of shared file %q: %w", name, syscall.ENOENT)
	}
	var from int64
	dropUpTo := func(end int64) error {
		off := (from + pageSize - 1) &^ (pageSize - 1)
		if n := end&^(pageSize-1) - off; n > 0 {
			return fs.dropPages(f.inode, off, n)
		}
		return nil
	}
	for _, e := range f.shared.Extents() {
		if e.Zero {
			continue
		}
		if err := dropUpTo(e.Offset); err != nil {
			return err
		}
		from = e.Offset + e.Length
	}
	return dropUpTo(f.size)
}
