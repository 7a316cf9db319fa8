package pagecache

import (
	"errors"
	"io"
	"log/slog"
	"math"
	"os"
	"runtime/debug"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// forever is a timeout in seconds, for names and attributes.
const forever = math.MaxInt32

// handler answers the kernel. It ignores interrupts: a guest's I/O must not fail
// because its thread got a signal. It answers ENOSYS only for what no file
// supports, as the kernel then stops asking on the whole mount.
type handler struct {
	fuse.RawFileSystem
	fs    *FS
	owner fuse.Owner
}

func newHandler(fs *FS) *handler {
	owner := fuse.Owner{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())}
	return &handler{RawFileSystem: fuse.NewDefaultRawFileSystem(), fs: fs, owner: owner}
}

// with runs op on a file that cannot be removed meanwhile, or fails if it is gone.
func (h *handler) with(inode uint64, op func(*file) fuse.Status) fuse.Status {
	f := h.fs.files.acquire(inode)
	if f == nil {
		return fuse.EIO
	}
	defer f.busy.Done()
	return op(f)
}

func (h *handler) attr(f *file) fuse.Attr {
	return fuse.Attr{
		Ino:     f.inode,
		Size:    uint64(f.size),
		Blocks:  uint64(f.size+511) / 512,
		Blksize: pageSize,
		Mode:    unix.S_IFREG | 0o666,
		Nlink:   1,
		Owner:   h.owner,
	}
}

func (h *handler) Lookup(_ <-chan struct{}, _ *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	f := h.fs.files.lookup(name)
	if f == nil {
		return fuse.ENOENT // which the kernel does not cache
	}
	*out = fuse.EntryOut{NodeId: f.inode, EntryValid: forever, AttrValid: forever, Attr: h.attr(f)}
	return fuse.OK
}

func (h *handler) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.AttrValid = forever
	if in.NodeId == fuse.FUSE_ROOT_ID {
		out.Attr = fuse.Attr{Ino: fuse.FUSE_ROOT_ID, Mode: unix.S_IFDIR | 0o700, Nlink: 2, Owner: h.owner}
		return fuse.OK
	}
	return h.with(in.NodeId, func(f *file) fuse.Status {
		out.Attr = h.attr(f)
		return fuse.OK
	})
}

// SetAttr changes nothing. It lets times pass, and a size that is already the file's.
func (h *handler) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID || in.Valid&(fuse.FATTR_MODE|fuse.FATTR_UID|fuse.FATTR_GID) != 0 {
		return fuse.EPERM
	}
	return h.with(in.NodeId, func(f *file) fuse.Status {
		if size, ok := in.GetSize(); ok && size != uint64(f.size) {
			return fuse.EPERM
		}
		*out = fuse.AttrOut{AttrValid: forever, Attr: h.attr(f)}
		return fuse.OK
	})
}

func (h *handler) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return h.with(in.NodeId, func(f *file) fuse.Status {
		// Direct I/O would keep writers of a shared file away from its pages, but the
		// kernel empties the cache whenever a file opened that way is mapped.
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH
		if f.volume != nil {
			out.OpenFlags = fuse.FOPEN_DIRECT_IO | fuse.FOPEN_PARALLEL_DIRECT_WRITES
		}
		return fuse.OK
	})
}

func (h *handler) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	status := h.with(in.NodeId, func(f *file) fuse.Status {
		if in.Offset >= uint64(f.size) {
			buf = nil
			return fuse.OK
		}
		off := int64(in.Offset)
		buf = buf[:min(int64(in.Size), f.size-off)]
		// The kernel would take a short answer for the end of the file, and make up zeros.
		n, err := f.source.ReadAt(buf, off)
		if n == len(buf) && (err == nil || errors.Is(err, io.EOF)) {
			return fuse.OK
		}
		f.log("read", err)
		return fuse.EIO
	})
	if !status.Ok() {
		return nil, status
	}
	return fuse.ReadResultData(buf), fuse.OK
}

func (h *handler) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	status := h.with(in.NodeId, func(f *file) fuse.Status {
		if f.volume == nil {
			h.undoWrite(f, int64(in.Offset), int64(len(data)))
			return fuse.EPERM
		}
		if !f.contains(in.Offset, uint64(len(data))) {
			return fuse.Status(unix.ENOSPC) // as a block device says
		}
		_, err := f.volume.WriteAt(data, int64(in.Offset))
		return f.writeStatus(err)
	})
	if !status.Ok() {
		return 0, status
	}
	return uint32(len(data)), fuse.OK
}

// undoWrite drops the pages into which the kernel copied a write before asking,
// since other processes have them mapped. One of them may be locked until the
// write is answered, so it cannot wait.
func (h *handler) undoWrite(f *file, off, n int64) {
	h.fs.running.Go(func() {
		if err := h.fs.dropPages(f.inode, off, n); err != nil {
			f.log("undo a refused write", err)
		}
	})
}

func (h *handler) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return h.with(in.NodeId, func(f *file) fuse.Status {
		if f.volume == nil {
			// On success the kernel drops whole pages from the cache, but zeroes part of one in place.
			if in.Mode != unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE || (in.Offset|in.Length)%pageSize != 0 {
				return fuse.EPERM
			}
			return fuse.OK
		}
		if in.Mode&unix.FALLOC_FL_KEEP_SIZE == 0 && !f.contains(in.Offset, in.Length) {
			return fuse.Status(unix.ENOSPC)
		}
		if in.Mode&(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_ZERO_RANGE) == 0 {
			return fuse.ENOTSUP // space cannot be promised
		}
		off := min(in.Offset, uint64(f.size))
		return f.writeStatus(f.volume.Zero(int64(off), int64(min(in.Length, uint64(f.size)-off))))
	})
}

func (h *handler) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	return h.with(in.NodeId, (*file).syncStatus)
}

func (h *handler) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return h.with(in.NodeId, (*file).syncStatus)
}

func (h *handler) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status { return fuse.OK }

// ReadDir uses inode numbers as offsets, which stay valid as files come and go.
func (h *handler) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	for _, f := range h.fs.files.after(in.Offset) {
		if !out.AddDirEntry(fuse.DirEntry{Name: f.name, Ino: f.inode, Mode: unix.S_IFREG, Off: f.inode}) {
			break
		}
	}
	return fuse.OK
}

func (h *handler) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	*out = fuse.StatfsOut{Bsize: pageSize, Frsize: pageSize, NameLen: unix.NAME_MAX}
	return fuse.OK
}

func (f *file) contains(off, n uint64) bool {
	return off <= uint64(f.size) && n <= uint64(f.size)-off
}

func (f *file) syncStatus() fuse.Status {
	if f.volume == nil {
		return fuse.OK
	}
	return f.writeStatus(f.volume.Err())
}

func (f *file) writeStatus(err error) fuse.Status {
	if err == nil {
		return fuse.OK
	}
	f.log("write", err)
	if errors.Is(err, unix.ENOSPC) {
		return fuse.Status(unix.ENOSPC)
	}
	return fuse.EIO
}

func (f *file) log(op string, err error) {
	if last, now := f.complained.Load(), time.Now().Unix(); now-last >= 60 && f.complained.CompareAndSwap(last, now) {
		slog.Error("exported file failed", "file", f.name, "op", op, "err", err)
	}
}

func logPanic(cause any) fuse.Status {
	slog.Error("FUSE request panicked", "cause", cause, "stack", string(debug.Stack()))
	return fuse.EIO
}
