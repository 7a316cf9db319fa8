// Package repo is the repository: the durable home of layers, snapshots and
// templates. This is the posix_fs backend, a directory for each kind of object.
//
// An object appears whole or not at all, and is safe against power loss once
// Put returns. Errors for a missing object match fs.ErrNotExist.
package repo

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"

	"agentenv/internal/fsutil"
)

// Kind is a class of objects with names of its own.
type Kind string

// The kinds of object.
const (
	Layers    Kind = "layers"
	States    Kind = "states"
	Manifests Kind = "snapshots"
	Templates Kind = "templates"
	Images    Kind = "images"
	Blanks    Kind = "blanks"
)

const tmp = "tmp"

var validName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,127}$`)

// Info identifies an object's bytes.
type Info struct {
	SHA256 string `json:"sha256"`
	Size   int64  `json:"size"`
}

// Repo is an open repository. It is safe for concurrent use.
type Repo struct{ root string }

// Open opens the repository at root, making it if need be.
func Open(root string) (*Repo, error) {
	for _, dir := range []Kind{Layers, States, Manifests, Templates, Images, Blanks, tmp} {
		if err := os.MkdirAll(filepath.Join(root, string(dir)), 0o700); err != nil {
			return nil, err
		}
	}
	return &Repo{root}, errors.Join(fsutil.SyncDir(root), fsutil.SyncDir(filepath.Dir(root)))
}

func (r *Repo) path(kind Kind, name string) (string, error) {
	if !validName.MatchString(name) {
		return "", fmt.Errorf("%q is not a valid name among %s", name, kind)
	}
	return filepath.Join(r.root, string(kind), name), nil
}

// Put stores what fill writes, in place of any object of that name.
func (r *Repo) Put(kind Kind, name string, fill func(io.Writer) error) (info Info, err error) {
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

// Object is an open object.
type Object struct {
	io.ReaderAt
	io.Closer
	Size int64
}

// Get opens an object for reading by range.
func (r *Repo) Get(kind Kind, name string) (Object, error) {
	path, err := r.path(kind, name)
	if err != nil {
		return Object{}, err
	}
	f, err := os.Open(path)
	if err != nil {
		return Object{}, err
	}
	st, err := f.Stat()
	if err != nil {
		return Object{}, errors.Join(err, f.Close())
	}
	return Object{f, f, st.Size()}, nil
}

// Read returns the whole of a small object.
func (r *Repo) Read(kind Kind, name string) ([]byte, error) {
	path, err := r.path(kind, name)
	if err != nil {
		return nil, err
	}
	return os.ReadFile(path)
}

// Stat reads an object through to find its Info.
func (r *Repo) Stat(kind Kind, name string) (Info, error) {
	o, err := r.Get(kind, name)
	if err != nil {
		return Info{}, err
	}
	defer o.Close()
	return Measure(func(w io.Writer) error {
		_, err := io.Copy(w, io.NewSectionReader(o, 0, o.Size))
		return err
	})
}

// Delete removes an object for good. A missing one is no error.
func (r *Repo) Delete(kind Kind, name string) error {
	path, err := r.path(kind, name)
	if err != nil {
		return err
	}
	if err := fsutil.Remove(path); err != nil {
		return err
	}
	return fsutil.SyncDir(filepath.Dir(path))
}

// List names the objects of a kind, in order. Files that other programs have
// dropped in the directory under names we would not give are left out.
func (r *Repo) List(kind Kind) ([]string, error) {
	entries, err := os.ReadDir(filepath.Join(r.root, string(kind)))
	var names []string
	for _, e := range entries {
		if validName.MatchString(e.Name()) {
			names = append(names, e.Name())
		}
	}
	return names, err
}

// DiscardPartial removes what interrupted Puts left. None may be under way.
func (r *Repo) DiscardPartial() error {
	dir := filepath.Join(r.root, tmp)
	return errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o700))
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
