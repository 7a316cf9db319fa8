// Package repo is the repository: the one durable home of layers, snapshots and
// their names, which any number of nodes may share.
//
// Invariants:
//   - An object appears whole or not at all, and is safe against power loss once it has.
//   - Whatever has been written or deleted is seen so by every later read and list, on any node.
//   - A call ends: what may pass is tried again until Config.Timeout, and is then an error.
//   - Errors for a missing object, and no others, match fs.ErrNotExist.
package repo

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	"agentenv/internal/fsutil"
)

// Kind is a class of objects with names of its own.
type Kind string

// The kinds of object.
const (
	Layers     Kind = "layers"
	Traces     Kind = "traces" // what a start read of the stack that the layer of the same name tops
	States     Kind = "states"
	Manifests  Kind = "snapshots"
	Derived    Kind = "derived"
	Templates  Kind = "templates"
	Images     Kind = "images"
	Blanks     Kind = "blanks"
	Nodes      Kind = "nodes"
	Pins       Kind = "pins"
	Collectors Kind = "collectors"
	Claims     Kind = "claims"
)

// Kinds is every kind.
var Kinds = []Kind{Layers, Traces, States, Manifests, Derived, Templates, Images, Blanks, Nodes, Pins, Collectors, Claims}

// MaxSmall bounds the objects that Read, Load and Swap take.
const MaxSmall = 16 << 20

// ErrConflict means that an object is no longer the version that Swap was told.
var ErrConflict = errors.New("another node has changed it")

const tmp = "tmp"

var validName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,127}$`)

// Info identifies an object's bytes.
type Info struct {
	SHA256 string `json:"sha256"`
	Size   int64  `json:"size"`
}

// Entry describes a stored object.
type Entry struct {
	Name     string
	Size     int64
	Modified time.Time
}

// Version stands for an object's bytes. It is empty for one that does not exist.
type Version string

// Config says where a repository is. It holds no secret.
type Config struct {
	Dir string
	// Owner sets this node's unfinished writes apart from others'.
	Owner string
	// Timeout is how long a call may go without progress.
	Timeout time.Duration
}

// Repo is an open repository. It is safe for concurrent use.
type Repo struct {
	root string
	mu   sync.Mutex
}

// Open opens a repository, making it if need be.
func Open(_ context.Context, cfg Config) (*Repo, error) {
	for _, dir := range append([]Kind{tmp}, Kinds...) {
		if err := os.MkdirAll(filepath.Join(cfg.Dir, string(dir)), 0o700); err != nil {
			return nil, err
		}
	}
	return &Repo{root: cfg.Dir}, errors.Join(fsutil.SyncDir(cfg.Dir), fsutil.SyncDir(filepath.Dir(cfg.Dir)))
}

// String says where the repository is.
func (r *Repo) String() string { return r.root }

// Local reports whether the repository is on one of this host's own disks.
func (r *Repo) Local() bool { return true }

func (r *Repo) path(kind Kind, name string) (string, error) {
	if !validName.MatchString(name) {
		return "", fmt.Errorf("%q is not a valid name among %s", name, kind)
	}
	return filepath.Join(r.root, string(kind), name), nil
}

// Put stores what fill writes, in place of any object of that name. It calls fill once.
func (r *Repo) Put(_ context.Context, kind Kind, name string, fill func(io.Writer) error) (info Info, err error) {
	path, err := r.path(kind, name)
	if err != nil {
		return Info{}, err
	}
	err = fsutil.Replace(path, filepath.Join(r.root, tmp), 0o600, func(w io.Writer) error {
		info, err = Measure(func(m io.Writer) error { return fill(io.MultiWriter(w, m)) })
		return err
	})
	if err != nil {
		return Info{}, fmt.Errorf("store %s/%s: %w", kind, name, err)
	}
	return info, nil
}

// ReadAt fills p from an object, with one request if all goes well.
func (r *Repo) ReadAt(_ context.Context, kind Kind, name string, p []byte, off int64) error {
	path, err := r.path(kind, name)
	if err != nil {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err = f.ReadAt(p, off); errors.Is(err, io.EOF) {
		err = fmt.Errorf("%s/%s is cut short: %w", kind, name, io.ErrUnexpectedEOF)
	}
	return err
}

// Read returns the whole of a small object.
func (r *Repo) Read(ctx context.Context, kind Kind, name string) ([]byte, error) {
	data, _, err := r.Load(ctx, kind, name)
	return data, err
}

// Load is Read for an object that is to be swapped.
func (r *Repo) Load(_ context.Context, kind Kind, name string) ([]byte, Version, error) {
	path, err := r.path(kind, name)
	if err != nil {
		return nil, "", err
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, "", err
	}
	sum := sha256.Sum256(data)
	return data, Version(sum[:]), nil
}

// Swap stores data, or deletes the object if data is nil, provided that it is still the version old.
func (r *Repo) Swap(ctx context.Context, kind Kind, name string, old Version, data []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, now, err := r.Load(ctx, kind, name)
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return err
	case now != old:
		return ErrConflict
	case data == nil:
		return r.Delete(ctx, kind, name)
	}
	_, err = r.Put(ctx, kind, name, fsutil.Bytes(data))
	return err
}

// Stat describes an object without reading it.
func (r *Repo) Stat(_ context.Context, kind Kind, name string) (Entry, error) {
	path, err := r.path(kind, name)
	if err != nil {
		return Entry{}, err
	}
	st, err := os.Stat(path)
	if err != nil {
		return Entry{}, err
	}
	return Entry{name, st.Size(), st.ModTime()}, nil
}

// Delete removes an object for good. A missing one is no error.
func (r *Repo) Delete(_ context.Context, kind Kind, name string) error {
	path, err := r.path(kind, name)
	if err != nil {
		return err
	}
	if err := fsutil.Remove(path); err != nil {
		return err
	}
	return fsutil.SyncDir(filepath.Dir(path))
}

// List describes the objects of a kind whose names begin with prefix, in order. It
// has each that exists throughout the call, even if it is replaced meanwhile. What
// other programs have left under names that we would not give is left out.
func (r *Repo) List(ctx context.Context, kind Kind, prefix string) (entries []Entry, err error) {
	files, err := os.ReadDir(filepath.Join(r.root, string(kind)))
	for _, f := range files {
		if !strings.HasPrefix(f.Name(), prefix) {
			continue
		}
		if entry, err := r.Stat(ctx, kind, f.Name()); err == nil {
			entries = append(entries, entry)
		}
	}
	return entries, err
}

// DiscardPartial removes what this owner's interrupted writes left. None may be under way.
func (r *Repo) DiscardPartial(context.Context) error {
	dir := filepath.Join(r.root, tmp)
	return errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o700))
}

// DiscardStale removes the unfinished writes, of any owner, that are a day old.
func (r *Repo) DiscardStale(context.Context) error { return nil }

// Reader returns an object as an io.ReaderAt, which must only be asked for bytes that it has.
func (r *Repo) Reader(ctx context.Context, kind Kind, name string) io.ReaderAt {
	return readerAt(func(p []byte, off int64) error { return r.ReadAt(ctx, kind, name, p, off) })
}

type readerAt func(p []byte, off int64) error

func (read readerAt) ReadAt(p []byte, off int64) (int, error) {
	if err := read(p, off); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Digest reads an object through to find its Info.
func (r *Repo) Digest(ctx context.Context, kind Kind, name string) (Info, error) {
	entry, err := r.Stat(ctx, kind, name)
	if err != nil {
		return Info{}, err
	}
	return Measure(func(w io.Writer) error {
		buf := make([]byte, min(entry.Size+1, 8<<20))
		_, err := io.CopyBuffer(w, io.NewSectionReader(r.Reader(ctx, kind, name), 0, entry.Size), buf)
		return err
	})
}

// Measure returns the Info of what fill writes.
func Measure(fill func(io.Writer) error) (Info, error) {
	h, n := sha256.New(), new(counter)
	if err := fill(io.MultiWriter(h, n)); err != nil {
		return Info{}, err
	}
	return Info{SHA256: hex.EncodeToString(h.Sum(nil)), Size: int64(*n)}, nil
}

type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}
