package cache

import (
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// A mapping goes unused for shyEpochs after one in which the process waited for
	// tolerableFaults pages. It meets a few even with memory to spare.
	shyEpochs       = 6
	tolerableFaults = 64

	// endMark is the last byte of the file. A file that is cut shows zeros up to the end of a page, and loses this.
	endMark = 0xa5
)

// mapping reads a file without system calls, which cost more than a page's copy does. A fault
// holds up one of the scheduler's processors, so it is only for pages that were in memory
// in the last minute, and is not used while the host is short of memory.
type mapping struct {
	bytes  []byte // nil if the file cannot be mapped
	shy    atomic.Int32
	faults atomic.Int64 // the process's major ones, when the epoch began
}

func newMapping(fd uintptr, size int64) *mapping {
	m := new(mapping)
	m.faults.Store(majorFaults())
	if bytes, err := unix.Mmap(int(fd), 0, int(size), unix.PROT_READ, unix.MAP_SHARED); err == nil {
		m.bytes = bytes
		_ = unix.Madvise(bytes, unix.MADV_RANDOM) // or a fault reads more than it needs
		runtime.AddCleanup(m, func(bytes []byte) { _ = unix.Munmap(bytes) }, bytes)
	}
	return m
}

func majorFaults() int64 {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // fails only on a bad pointer
	return usage.Majflt
}

// read fills p, unless the file has been cut or its disk fails.
func (m *mapping) read(p []byte, off int64) bool {
	return m.usable() && m.copyOut(p, off)
}

func (m *mapping) usable() bool { return m.bytes != nil && m.shy.Load() == 0 }

func (m *mapping) copyOut(p []byte, off int64) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { _ = recover() }() // ok is still false
	copy(p, m.bytes[off:off+int64(len(p))])
	ok = m.bytes[len(m.bytes)-1] == endMark
	runtime.KeepAlive(m)
	return ok
}

// nextEpoch may let go of the pages, so that they can be dropped and are not counted as the process's.
func (m *mapping) nextEpoch(letGo bool) {
	if now := majorFaults(); now-m.faults.Swap(now) > tolerableFaults {
		m.shy.Store(shyEpochs)
		letGo = true
	} else if m.shy.Load() > 0 {
		m.shy.Add(-1)
	}
	if letGo {
		_ = unix.Madvise(m.bytes, unix.MADV_DONTNEED) // or the kernel takes them when it must
	}
	runtime.KeepAlive(m)
}

// detach lets go of the file. The addresses stay ours, and fault, for as long as a reader may have them.
func (m *mapping) detach() error {
	if m.bytes == nil {
		return nil
	}
	const flags = unix.MAP_FIXED | unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE
	_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&m.bytes[0]), uintptr(len(m.bytes)), unix.PROT_NONE, flags)
	runtime.KeepAlive(m)
	return err
}
