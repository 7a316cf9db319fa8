package pagecache

import (
	"fmt"
	"syscall"
)

// Fill puts whole pages of a shared file in the page cache, which saves a request
// for each. data must be the file's own bytes at off. It does nothing unless some
// process has looked the name up, and reports whether one has.
func (fs *FS) Fill(name string, off int64, data []byte) (known bool, err error) {
	f := fs.files.lookup(name)
	if f == nil || f.shared == nil || off < 0 || (off|int64(len(data)))%pageSize != 0 || !f.contains(uint64(off), uint64(len(data))) {
		return false, fmt.Errorf("fill %d bytes at %d of shared file %q: %w", len(data), off, name, syscall.EINVAL)
	}
	if f = fs.files.acquire(f.inode); f == nil {
		return false, nil
	}
	defer f.busy.Done()
	status := fs.server.InodeNotifyStoreCache(f.inode, off, data)
	return status.Ok(), notified(status)
}
