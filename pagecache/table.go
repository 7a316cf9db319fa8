package pagecache

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"agentenv/layer"
)

// file is one export. Its fields do not change once it is in the table.
type file struct {
	name   string
	inode  uint64
	size   int64
	source io.ReaderAt
	shared layer.Layer   // nil for a disk
	volume *layer.Volume // nil for a shared file

	busy       sync.WaitGroup // requests that are using source
	complained atomic.Int64   // a broken source fails every request, and is logged once a minute
}

// table is the directory. It keeps nothing for a removed file that the kernel
// still refers to: a request for an unknown inode simply fails.
type table struct {
	mu      sync.RWMutex
	byName  map[string]*file // nil once closed
	byInode map[uint64]*file
	last    uint64 // the latest inode number
}

func newTable() *table {
	return &table{byName: map[string]*file{}, byInode: map[uint64]*file{}, last: fuse.FUSE_ROOT_ID}
}

func (t *table) add(f *file) error {
	if f.name == "" || f.name == "." || f.name == ".." || len(f.name) > unix.NAME_MAX || strings.ContainsAny(f.name, "/\x00") {
		return errors.New("not a valid file name")
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byName == nil {
		return fs.ErrClosed
	}
	if t.byName[f.name] != nil {
		return fs.ErrExist
	}
	t.last++
	f.inode = t.last
	t.byName[f.name], t.byInode[f.inode] = f, f
	return nil
}

func (t *table) remove(name string) (*file, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.byName[name]
	if f == nil {
		return nil, fs.ErrNotExist
	}
	delete(t.byName, name)
	delete(t.byInode, f.inode)
	return f, nil
}

// close removes every file for good, and returns them.
func (t *table) close() []*file {
	t.mu.Lock()
	defer t.mu.Unlock()
	files := slices.Collect(maps.Values(t.byName))
	t.byName, t.byInode = nil, nil
	return files
}

func (t *table) lookup(name string) *file {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.byName[name]
}

// acquire returns nil if the file is gone. Otherwise the caller must call busy.Done.
func (t *table) acquire(inode uint64) *file {
	t.mu.RLock()
	defer t.mu.RUnlock()
	f := t.byInode[inode]
	if f != nil {
		f.busy.Add(1)
	}
	return f
}

// after lists the files whose inode number is above the one given, in that order.
func (t *table) after(inode uint64) []*file {
	t.mu.RLock()
	files := slices.Collect(maps.Values(t.byName))
	t.mu.RUnlock()
	files = slices.DeleteFunc(files, func(f *file) bool { return f.inode <= inode })
	slices.SortFunc(files, func(a, b *file) int { return cmp.Compare(a.inode, b.inode) })
	return files
}
