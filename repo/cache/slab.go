package cache

import (
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"agentenv/internal/fsutil"
	"agentenv/layer"
)

// slab is the cache's two files, and the table of what is in them.
type slab struct {
	*table
	data, index *os.File
	mapped      *mapping // of data
	fd          uintptr  // of data
	size        int64    // likewise
	noWait      bool     // its filesystem can refuse a read that would wait
}

func openSlab(cfg Config) (_ *slab, err error) {
	// The rest is for the directory, and for the filesystem's own lists of the files' blocks.
	slots := (cfg.Limit - cfg.Limit/512 - 8*pageSize) / (chunkSize + entrySize)
	s := &slab{size: slots*chunkSize + 1}
	if err := os.MkdirAll(cfg.Dir, 0o700); err != nil {
		return nil, err
	}
	if s.data, err = fsutil.Lock(filepath.Join(cfg.Dir, "chunks")); err != nil {
		return nil, err
	}
	if s.index, err = os.OpenFile(filepath.Join(cfg.Dir, "index"), os.O_CREATE|os.O_RDWR, 0o600); err != nil {
		return nil, errors.Join(err, s.data.Close())
	}
	// With its whole size from the start, the file shows if it is ever cut.
	err = s.data.Truncate(s.size)
	if err == nil {
		_, err = s.data.WriteAt([]byte{endMark}, s.size-1)
	}
	if err == nil && stat(s.index).Size > slots*entrySize {
		err = s.index.Truncate(slots * entrySize)
	}
	if err != nil {
		return nil, errors.Join(err, s.index.Close(), s.data.Close())
	}
	s.table, s.fd = newTable(slots), s.data.Fd()
	s.mapped = newMapping(s.fd, s.size)
	s.load(s.index)
	_, err = unix.Preadv2(int(s.fd), [][]byte{{0}}, s.size, unix.RWF_NOWAIT)
	s.noWait = err == nil
	return s, nil
}

// control runs a system call on f, unless it has been closed.
func control(f *os.File, call func(fd int) error) {
	if conn, err := f.SyscallConn(); err == nil {
		_ = conn.Control(func(fd uintptr) { _ = call(int(fd)) }) // each caller can do without
	}
}

// stat is zero if it fails.
func stat(f *os.File) (st unix.Stat_t) {
	control(f, func(fd int) error { return unix.Fstat(fd, &st) })
	return st
}

func (s *slab) intact() bool {
	data := stat(s.data)
	return data.Nlink > 0 && data.Size == s.size && stat(s.index).Nlink > 0
}

func (s *slab) used() int64 { return (stat(s.data).Blocks + stat(s.index).Blocks) * 512 }

// abandon frees the space of a slab that is no longer intact. A reader may still have
// the descriptor's number, so that stands for /dev/null until the collector closes it.
func (s *slab) abandon() {
	for _, f := range []*os.File{s.index, s.data} {
		if stat(f).Nlink > 0 {
			_ = os.Remove(f.Name()) // or the next slab fails to lock it, and says so
		}
	}
	_, _ = s.index.Close(), s.mapped.detach() // nothing in either is wanted
	if null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0); err == nil {
		defer null.Close()
		control(s.data, func(fd int) error { return unix.Dup3(int(null.Fd()), fd, unix.O_CLOEXEC) })
	}
}

func (s *slab) close() error { return errors.Join(s.mapped.detach(), s.index.Close(), s.data.Close()) }

// Unchanged is a layer.Lender's. A token is a ref.
func (s *slab) Unchanged(token uint64) bool {
	_, ok := s.stateOf(ref(token))
	return ok && s.mapped.copyOut(nil, 0)
}

// read fills p, and with layer.ReachMemory only if the page cache has the bytes.
func (s *slab) read(p []byte, off int64, reach layer.Reach) bool {
	if s.noWait && fsutil.Peek(s.fd, p, off) {
		runtime.KeepAlive(s.data)
		return true
	}
	if reach == layer.ReachMemory {
		return false
	}
	_, err := s.data.ReadAt(p, off)
	return err == nil
}

// put stores as many as it can of the chunks that lie one after another in data.
func (s *slab) put(keys []key, data []byte, why purpose) error {
	if why == forPeer {
		s.makeRoomToLend(len(keys))
	}
	slots := s.claim(len(keys))
	entries := make([]entry, len(slots))
	var records []byte
	for i := range entries {
		chunk := data[i*chunkSize : min((i+1)*chunkSize, len(data))]
		entries[i] = entry{keys[i], uint32(len(chunk)), checksum(chunk)}
		records = appendEntry(records, entries[i])
	}
	for from, to := range runs(slots) {
		first := int64(slots[from])
		_, err := s.data.WriteAt(data[from*chunkSize:min(to*chunkSize, len(data))], first*chunkSize)
		if err == nil {
			_, err = s.index.WriteAt(records[from*entrySize:to*entrySize], first*entrySize)
		}
		if err != nil {
			s.giveBack(slots)
			return fmt.Errorf("keep a chunk: %w", err)
		}
	}
	s.publish(slots, entries, why)
	return nil
}

// evict frees the slots of a name, and gives their space back to the filesystem.
func (s *slab) evict(name uint64) {
	slots := s.claimName(name)
	slices.Sort(slots)
	for from, to := range runs(slots) {
		first, n := int64(slots[from]), int64(to-from)
		_, _ = s.index.WriteAt(make([]byte, n*entrySize), first*entrySize) // a stale entry is only a miss
		control(s.data, func(fd int) error {
			return unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, first*chunkSize, n*chunkSize)
		})
	}
	s.giveBack(slots)
}

// release drops from the page cache the chunks that their readers keep, once they are left alone.
func (s *slab) release(ended, begun uint32) { s.advise(s.cooled(ended, begun), unix.FADV_DONTNEED) }

func (s *slab) advise(slots []uint32, advice int) {
	slices.Sort(slots)
	for from, to := range runs(slots) {
		control(s.data, func(fd int) error {
			return unix.Fadvise(fd, int64(slots[from])*chunkSize, int64(to-from)*chunkSize, advice)
		})
	}
}

// runs yields the bounds of each stretch of consecutive slots.
func runs(slots []uint32) iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		for from, to := 0, 0; from < len(slots); from = to {
			for to++; to < len(slots) && slots[to] == slots[to-1]+1; {
				to++
			}
			if !yield(from, to) {
				return
			}
		}
	}
}
