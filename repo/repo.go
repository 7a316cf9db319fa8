// Package repo is the repository: the one durable home of layers, snapshots and
// their names, which any number of nodes may share.
//
// Invariants:
//   - An object appears whole or not at all, and is safe against power loss once it has.
//   - Whatever has been written or deleted is seen so by every later read and list, on any node.
//   - A call ends: what may pass is tried again until Config.Timeout, and is then an error.
//   - Errors for a missing object, and no others, match fs.ErrNotExist.
//
// There are two backends: posix_fs, a directory, and oss, an S3-compatible store.
// Lock order in posix_fs: an object's lock, then its kind's.
package repo

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"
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
	Teams      Kind = "teams"
	Moves      Kind = "moves"
)

// Kinds is every kind.
var Kinds = []Kind{Layers, Traces, States, Manifests, Derived, Templates, Images, Blanks, Nodes, Pins, Collectors, Claims, Teams, Moves}

// MaxSmall bounds the objects that Read, Load and Swap take.
const MaxSmall = 16 << 20

// tmp has an object for each unfinished write.
const tmp Kind = "tmp"

// staleAfter is a variable so that tests need not wait.
var staleAfter = 24 * time.Hour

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

// Repo is an open repository. It is safe for concurrent use.
type Repo struct {
	backend backend
	where   string
	owner   string // begins the names of this node's unfinished writes
	local   bool
}

// backend is where objects are kept. It is given valid names, and says errMissing of a missing object.
type backend interface {
	put(ctx context.Context, k key, fill func(io.Writer) error) (Info, error)
	readAt(ctx context.Context, k key, p []byte, off int64) error
	load(ctx context.Context, k key) ([]byte, Version, error)
	swap(ctx context.Context, k key, old Version, data []byte) error
	stat(ctx context.Context, k key) (Entry, error)
	remove(ctx context.Context, k key) error
	list(ctx context.Context, kind Kind, prefix string) ([]Entry, error)
	// discard removes the unfinished write that an object among tmp stands for.
	discard(ctx context.Context, name string) error
}

type key struct {
	kind Kind
	name string
}

func (k key) String() string { return string(k.kind) + "/" + k.name }

// Open opens a repository, making it if need be. It does not make a bucket.
func Open(ctx context.Context, cfg Config) (_ *Repo, err error) {
	if err := cfg.Check(); err != nil {
		return nil, err
	}
	cfg.Timeout = cmp.Or(cfg.Timeout, DefaultTimeout)
	r := &Repo{where: cfg.String(), owner: cfg.ownerPrefix()}
	if cfg.OSS != nil {
		r.backend, err = openOSS(ctx, cfg)
	} else {
		r.backend, r.local, err = openPosix(ctx, cfg)
	}
	if err == nil {
		err = r.CheckFormat(ctx)
	}
	if err != nil {
		return nil, failure("open the repository", r, err)
	}
	return r, nil
}

// String says where the repository is.
func (r *Repo) String() string { return r.where }

// Local reports whether the repository is on one of this host's own disks.
func (r *Repo) Local() bool { return r.local }

// call runs op if the name is valid, and words its error.
func call(ctx context.Context, verb string, kind Kind, name string, op func(key) error) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%q is not a valid name among %s", name, kind)
	}
	k, err := key{kind, name}, ctx.Err()
	if err == nil {
		err = op(k)
	}
	return failure(verb, k, err)
}

// Put stores what fill writes, in place of any object of that name. It calls fill once.
func (r *Repo) Put(ctx context.Context, kind Kind, name string, fill func(io.Writer) error) (info Info, err error) {
	err = call(ctx, "store", kind, name, func(k key) error {
		info, err = r.backend.put(ctx, k, fill)
		return err
	})
	if err != nil {
		return Info{}, err
	}
	return info, nil
}

// ReadAt fills p from an object, with one request if all goes well. If the object
// ends too soon the error matches io.ErrUnexpectedEOF.
func (r *Repo) ReadAt(ctx context.Context, kind Kind, name string, p []byte, off int64) error {
	return call(ctx, "read", kind, name, func(k key) error {
		switch {
		case off < 0 || off > 1<<60:
			return fmt.Errorf("%d is not an offset", off)
		case len(p) == 0:
			return nil
		}
		return r.backend.readAt(ctx, k, p, off)
	})
}

// Read returns the whole of a small object.
func (r *Repo) Read(ctx context.Context, kind Kind, name string) ([]byte, error) {
	data, _, err := r.Load(ctx, kind, name)
	return data, err
}

// Load is Read for an object that is to be swapped.
func (r *Repo) Load(ctx context.Context, kind Kind, name string) (data []byte, version Version, err error) {
	err = call(ctx, "read", kind, name, func(k key) error {
		data, version, err = r.backend.load(ctx, k)
		return err
	})
	return data, version, err
}

// Swap stores data, or deletes the object if data is nil, provided that it is still the version old.
// If a reply is lost and another node then replaces what was stored, that too is ErrConflict.
func (r *Repo) Swap(ctx context.Context, kind Kind, name string, old Version, data []byte) error {
	return call(ctx, "change", kind, name, func(k key) error {
		if len(data) > MaxSmall {
			return ErrLarge
		}
		return r.backend.swap(ctx, k, old, data)
	})
}

// Stat describes an object without reading it.
func (r *Repo) Stat(ctx context.Context, kind Kind, name string) (entry Entry, err error) {
	err = call(ctx, "find", kind, name, func(k key) error {
		entry, err = r.backend.stat(ctx, k)
		return err
	})
	return entry, err
}

// Delete removes an object. A missing one is no error. A power cut may bring back one
// of Layers, Traces, States or Derived, which keep nothing else alive.
func (r *Repo) Delete(ctx context.Context, kind Kind, name string) error {
	return call(ctx, "delete", kind, name, func(k key) error { return r.backend.remove(ctx, k) })
}

// List describes the objects of a kind whose names begin with prefix, in order. It
// has each that exists throughout the call, even if it is replaced meanwhile. What
// other programs have left under names that we would not give is left out.
func (r *Repo) List(ctx context.Context, kind Kind, prefix string) ([]Entry, error) {
	if prefix != "" && !validName.MatchString(prefix) {
		return nil, nil
	}
	entries, err := r.backend.list(ctx, kind, prefix)
	if err != nil {
		return nil, failure("list", kind, err)
	}
	slices.SortFunc(entries, func(a, b Entry) int { return strings.Compare(a.Name, b.Name) })
	return entries, nil
}

// DiscardPartial removes what this owner's interrupted writes left. None may be under way.
func (r *Repo) DiscardPartial(ctx context.Context) error {
	return r.discard(ctx, r.owner, func(Entry) bool { return true })
}

// DiscardStale removes the unfinished writes, of any owner, that are a day old.
func (r *Repo) DiscardStale(ctx context.Context) error {
	return r.discard(ctx, "", func(e Entry) bool { return time.Since(e.Modified) > staleAfter })
}

func (r *Repo) discard(ctx context.Context, prefix string, wanted func(Entry) bool) error {
	entries, err := r.List(ctx, tmp, prefix)
	for _, e := range entries {
		if err == nil && wanted(e) {
			err = failure("discard", key{tmp, e.Name}, r.backend.discard(ctx, e.Name))
		}
	}
	return err
}
