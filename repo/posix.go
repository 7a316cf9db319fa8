package repo

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/fsutil"
)

// idFile tells a repository from whatever else may come to be at its path. Its bytes are also the locks.
const idFile = "id"

// posix keeps each object in a file, in a directory for its kind.
type posix struct {
	dir, owner string
	id         []byte
	timeout    time.Duration
	stuck      atomic.Int32 // calls that were given up and have not returned
}

const zfsMagic = 0x2fc12fc1

var localFilesystems = []int64{
	unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.BCACHEFS_SUPER_MAGIC,
	zfsMagic, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC,
}

func openPosix(ctx context.Context, cfg Config) (_ *posix, local bool, err error) {
	p := &posix{dir: cfg.Dir, owner: cfg.ownerPrefix(), timeout: cfg.Timeout}
	local, err = watched(ctx, p, func(w *watch) (bool, error) {
		for _, kind := range append([]Kind{tmp, meta}, Kinds...) {
			if err := os.MkdirAll(filepath.Join(p.dir, string(kind)), 0o700); err != nil {
				return false, err
			}
		}
		var st unix.Statfs_t
		err := errors.Join(p.identify(w), fsutil.SyncDir(p.dir), fsutil.SyncDir(filepath.Dir(p.dir)), unix.Statfs(p.dir, &st))
		return slices.Contains(localFilesystems, st.Type), err
	})
	return p, local, err
}

// identify reads the repository's id, giving it one if it is new. That also shows that locks work here.
func (p *posix) identify(w *watch) error {
	f, err := os.OpenFile(filepath.Join(p.dir, idFile), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	unlock, err := lock(w, f, idFile, unix.F_WRLCK)
	if err != nil {
		return err
	}
	defer unlock()
	if p.id, err = readID(f); err != nil || len(p.id) > 0 {
		return err
	}
	p.id = []byte(unique() + "\n")
	_, err = f.Write(p.id)
	return errors.Join(err, f.Sync())
}

func readID(f *os.File) ([]byte, error) { return io.ReadAll(io.LimitReader(f, 64)) }

// visit is one call's hold on a kind's directory. What is not in that directory is
// truly missing, whatever is unmounted meanwhile. Opening a directory also makes
// an NFS client check what it has cached of it.
type visit struct {
	*watch
	root, dir *os.Root
	id        *os.File
}

// in runs op on a kind's directory, under a watch. Only mode os.O_RDWR lets op change it.
func in[T any](ctx context.Context, p *posix, kind Kind, mode int, op func(visit) (T, error)) (T, error) {
	return watched(ctx, p, func(w *watch) (none T, err error) {
		gone := func(err error) error {
			return fmt.Errorf("the repository at %s is not there, or not mounted: %w", p.dir, err)
		}
		v := visit{watch: w}
		if v.root, err = os.OpenRoot(p.dir); err != nil {
			return none, gone(err)
		}
		defer v.root.Close()
		if v.id, err = v.root.OpenFile(idFile, mode, 0); errors.Is(err, fs.ErrNotExist) {
			return none, gone(err)
		} else if err != nil {
			return none, err
		}
		defer v.id.Close()
		if id, err := readID(v.id); err != nil {
			return none, err
		} else if !bytes.Equal(id, p.id) {
			return none, gone(errors.New("another is in its place"))
		}
		if v.dir, err = v.root.OpenRoot(string(kind)); err != nil {
			return none, err
		}
		defer v.dir.Close()
		return op(v)
	})
}

// missing is for the error of looking up a name in a visit's directory.
func missing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return errMissing
	}
	return err
}

func (v visit) read(name string) ([]byte, error) {
	f, err := v.dir.Open(name)
	if err != nil {
		return nil, missing(err)
	}
	defer f.Close()
	st, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if st.Size() > MaxSmall {
		return nil, errLarge
	}
	data := make([]byte, st.Size())
	_, err = io.ReadFull(f, data)
	return data, err
}

func versionOf(data []byte) Version { return Version(fmt.Sprintf("%x", sha256.Sum256(data))) }

func (p *posix) load(ctx context.Context, k key) ([]byte, Version, error) {
	data, err := in(ctx, p, k.kind, os.O_RDONLY, func(v visit) ([]byte, error) { return v.read(k.name) })
	if err != nil {
		return nil, "", err
	}
	return data, versionOf(data), nil
}

func (v visit) stat(name string) (Entry, error) {
	st, err := v.dir.Stat(name)
	if err != nil {
		return Entry{}, missing(err)
	}
	if st.IsDir() {
		return Entry{}, errMissing
	}
	return Entry{name, st.Size(), st.ModTime()}, nil
}

func (p *posix) stat(ctx context.Context, k key) (Entry, error) {
	return in(ctx, p, k.kind, os.O_RDONLY, func(v visit) (Entry, error) { return v.stat(k.name) })
}

func (p *posix) list(ctx context.Context, kind Kind, prefix string) ([]Entry, error) {
	return in(ctx, p, kind, os.O_RDONLY, func(v visit) (entries []Entry, err error) {
		names, err := v.names(kind, prefix)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			entry, err := v.stat(name)
			if err == nil {
				entries = append(entries, entry)
			} else if !errors.Is(err, errMissing) {
				return nil, err
			}
			if err := v.progress(); err != nil {
				return nil, err
			}
		}
		return entries, nil
	})
}

// names keeps replacements out while it reads: some filesystems move a replaced
// name within its directory, to where a reader has already been.
func (v visit) names(kind Kind, prefix string) (names []string, err error) {
	unlock, err := lock(v.watch, v.id, string(kind), unix.F_RDLCK)
	if err != nil {
		return nil, err
	}
	defer unlock()
	dir, err := v.dir.Open(".")
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	for {
		batch, err := dir.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			slices.Sort(names)
			return slices.Compact(names), nil // one that was deleted and made again may come twice
		}
		if err := errors.Join(err, v.progress()); err != nil {
			return nil, err
		}
		for _, name := range batch {
			if strings.HasPrefix(name, prefix) && validName.MatchString(name) {
				names = append(names, name)
			}
		}
	}
}
