package layer

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// ErrQuota is the failure of a write that would take a volume's head over its
// quota. It wraps ENOSPC.
var ErrQuota = fmt.Errorf("writable layer is over its quota: %w", unix.ENOSPC)

// maxHeadSpans bounds the memory that a guest can tie up by scattering its
// writes, and keeps a cut's index within maxRecords.
const maxHeadSpans = maxRecords / 4

// head is the writable layer: an LSMT file that has its data but not yet its
// frames or index. A sector gets a place at the end of the file when it is first
// written and keeps it, even while zeroed, so no place ever changes owner.
//
// Its Volume does the locking.
type head struct {
	path  string
	quota int64
	file  *os.File // nil until needed
	end   int64    // of the places given out
	index spanTree
	stale bool // a failed seal has left bytes beyond end
}

func newHead(path string, quota int64) *head {
	return &head{path: path, quota: quota, end: lsmtFrameSize, index: newSpanTree()}
}

func (h *head) create() (err error) {
	if h.file == nil {
		h.file, err = os.OpenFile(h.path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	}
	return err
}

// allocate finds a place for s.
func (h *head) allocate(s span) (pos int64, err error) {
	pos = h.end
	if s.off%pageSize == 0 && s.len() >= pageSize {
		pos = roundUp(pos, pageSize) // or each later rewrite would touch two of the host's pages
	}
	if h.quota > 0 && pos+s.len()-lsmtFrameSize > h.quota {
		return 0, ErrQuota
	}
	if err := h.create(); err != nil {
		return 0, err
	}
	h.end = pos + s.len()
	return pos, nil
}

// seal completes the file and moves it to path. If it fails, the head is as it was.
func (h *head) seal(path string, size int64) (Layer, error) {
	spans := make([]span, 0, h.index.Len())
	h.index.Ascend(func(s span) bool {
		if s.zero {
			s.pos = noPos
		}
		spans = appendSpan(spans, s)
		return true
	})
	if err := h.create(); err != nil {
		return nil, err
	}
	if h.stale {
		if err := h.file.Truncate(h.end); err != nil {
			return nil, err
		}
	}
	h.stale = true
	if _, err := h.file.WriteAt(lsmtHeader(size), 0); err != nil {
		return nil, err
	}
	if err := writeIndex(io.NewOffsetWriter(h.file, h.end), h.end, size, spans); err != nil {
		return nil, err
	}
	if err := renameNew(h.path, path); err != nil {
		return nil, &os.LinkError{Op: "rename", Old: h.path, New: path, Err: err}
	}
	return newIndexed(h.file, size, spans), nil
}

// renameNew refuses to replace a file. That might be another layer, and ext4
// would start writing the data back on the spot.
func renameNew(from, to string) error {
	err := unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, unix.RENAME_NOREPLACE)
	if !errors.Is(err, unix.EINVAL) {
		return err
	}
	// The filesystem does not know the flag.
	if _, err := os.Lstat(to); err == nil {
		return unix.EEXIST
	}
	return unix.Rename(from, to)
}

func (h *head) remove() error {
	if h.file == nil {
		return nil
	}
	err := os.Remove(h.path)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return errors.Join(err, h.file.Close())
}
