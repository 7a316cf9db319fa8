package watch

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	interest = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO |
		unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK

	readSize = 8 << 10
	// maxReads empties a kernel queue of the default length, even if every name is of the longest.
	maxReads = 16384/(readSize/(unix.SizeofInotifyEvent+unix.NAME_MAX+1)) + 1
)

// tree keeps one inotify watch on each directory. Names are relative to root.
type tree struct {
	fd        int
	root      string
	recursive bool
	emit      func(name string, op Op)

	// dirs names the directory of each watch.
	dirs map[int32]string
	// moving holds the rename cookie of each watch that has left its name and not yet taken another.
	moving map[int32]uint32
	// announced holds the names that a scan has reported and the kernel may yet.
	announced map[string]bool
	buf       [readSize]byte
}

func newTree(fd int, root string, recursive bool, emit func(string, Op)) *tree {
	return &tree{
		fd: fd, root: root, recursive: recursive, emit: emit,
		dirs: map[int32]string{}, moving: map[int32]uint32{}, announced: map[string]bool{},
	}
}

// add watches dir and what is below it. With announce, its contents are reported as created.
func (t *tree) add(dir string, announce bool) error {
	path, mask := filepath.Join(t.root, dir), uint32(interest)
	if dir != "." {
		mask |= unix.IN_DONT_FOLLOW
	}
	wd, err := unix.InotifyAddWatch(t.fd, path, mask)
	var entries []fs.DirEntry
	if err == nil {
		t.dirs[int32(wd)] = dir
		if t.recursive {
			entries, err = os.ReadDir(path)
		}
	}
	if dir != "." && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR)) {
		return nil // it has gone again, and its parent's watch will say so
	}
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := filepath.Join(dir, entry.Name())
		if announce && !t.announced[name] {
			t.announced[name] = true
			t.emit(name, Create)
		}
		if entry.IsDir() {
			if err := t.add(name, announce); err != nil {
				return err
			}
		}
	}
	return nil
}

// read handles one batch of events, and reports whether there was one.
func (t *tree) read() (bool, error) {
	n, err := unix.Read(t.fd, t.buf[:])
	if errors.Is(err, unix.EAGAIN) {
		clear(t.announced)
		return false, nil
	}
	if err != nil {
		return false, os.NewSyscallError("read inotify", err)
	}
	for batch := t.buf[:n]; len(batch) > 0; {
		// struct inotify_event: watch, mask, cookie, length of the padded name, name.
		field := func(i int) uint32 { return binary.NativeEndian.Uint32(batch[4*i:]) }
		end := unix.SizeofInotifyEvent + field(3)
		base := unix.ByteSliceToString(batch[unix.SizeofInotifyEvent:end])
		if err := t.handle(int32(field(0)), field(1), field(2), base); err != nil {
			return false, err
		}
		batch = batch[end:]
	}
	return true, nil
}

func (t *tree) handle(wd int32, mask, cookie uint32, base string) error {
	dir, known := t.dirs[wd]
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		return ErrOverflow
	case !known:
		return nil
	case base == "":
		t.handleSelf(wd, mask, dir)
		return nil
	}
	name, op := filepath.Join(dir, base), opOf(mask)
	if op == Write || op == Chmod {
		t.emit(name, op)
		return nil
	}
	if mask&unix.IN_CREATE == 0 || !t.announced[name] {
		t.emit(name, op)
	}
	delete(t.announced, name)
	if !t.recursive || mask&unix.IN_ISDIR == 0 {
		return nil
	}
	switch {
	case mask&unix.IN_CREATE != 0:
		return t.add(name, true)
	case mask&unix.IN_MOVED_FROM != 0:
		t.depart(name, cookie)
	case mask&unix.IN_MOVED_TO != 0:
		t.arrive(name, cookie)
		return t.add(name, false)
	}
	return nil
}

// handleSelf takes an event about a watched directory itself. Below the root,
// the parent's watch has reported it already.
func (t *tree) handleSelf(wd int32, mask uint32, dir string) {
	_, moving := t.moving[wd]
	switch op := opOf(mask); {
	case mask&unix.IN_IGNORED != 0:
		delete(t.dirs, wd)
		delete(t.moving, wd)
	case dir == "." && op != 0:
		t.emit(dir, op)
	case op == Rename && moving: // it comes last of a rename's events, so dir has left the tree
		for wd, name := range t.dirs {
			if within(name, dir) {
				_, _ = unix.InotifyRmWatch(t.fd, uint32(wd)) // fails if the directory has been deleted since
				delete(t.dirs, wd)
				delete(t.moving, wd)
			}
		}
	}
}

func (t *tree) depart(dir string, cookie uint32) {
	for wd, name := range t.dirs {
		if name == dir {
			t.moving[wd] = cookie
		}
	}
}

// arrive renames the watches of a directory that has moved within the tree.
func (t *tree) arrive(dir string, cookie uint32) {
	for moved, c := range t.moving {
		if c != cookie {
			continue
		}
		delete(t.moving, moved)
		old := t.dirs[moved]
		for wd, name := range t.dirs {
			if within(name, old) {
				t.dirs[wd] = dir + name[len(old):]
			}
		}
	}
}

func within(name, dir string) bool { return name == dir || strings.HasPrefix(name, dir+"/") }

func opOf(mask uint32) Op {
	switch {
	case mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0:
		return Create
	case mask&unix.IN_MODIFY != 0:
		return Write
	case mask&(unix.IN_DELETE|unix.IN_DELETE_SELF) != 0:
		return Remove
	case mask&(unix.IN_MOVED_FROM|unix.IN_MOVE_SELF) != 0:
		return Rename
	case mask&unix.IN_ATTRIB != 0:
		return Chmod
	}
	return 0
}
