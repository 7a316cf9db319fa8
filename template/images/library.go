// Package images turns container images into disks, and keeps them by name.
//
// An image is converted for one size of filesystem, and each of its layers
// becomes one layer of the disk, shared with every image that has the same
// layers below it.
//
// Invariants:
//   - A conversion belongs to the library, not to the request that began it.
//   - A name is stored only once its disk is durable, and a failed conversion
//     changes no name and leaves no layer.
//   - Of two conversions of one name, the one that began later is kept.
//
// Lock order: Library.storing, then Library.mu, then Conversion.mu.
package images

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"sync"
	"time"

	"agentenv/image"
	"agentenv/repo"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/template/uploads"
	"agentenv/vmm"
)

// The sizes that an image's filesystem may have, in MiB.
const (
	DefaultDiskMB = 16 << 10
	MinDiskMB     = 64
	MaxDiskMB     = 256 << 10
)

// A failure is listed for failureRetention, so that whoever polls finds it.
const failureRetention = 10 * time.Minute

var errStopping = errors.New("the server is shutting down")

// Config is what a Library works with.
type Config struct {
	Runtime    *machine.Runtime
	Snapshots  *snapshot.Store
	Uploads    *uploads.Store
	Registries image.Registries
	// Shape is that of the machines that convert, and of an image's sandboxes unless they choose.
	Shape vmm.Shape
	// EmptyDisk writes a sparse, empty ext4 image.
	EmptyDisk func(ctx context.Context, path string, sizeMB int) error
}

// Library is every image on this node. It is safe for concurrent use.
type Library struct {
	Config
	shelf *snapshot.Shelf[Stored]
	slots chan struct{} // one for each conversion that may run machines

	ctx     context.Context
	stop    context.CancelCauseFunc
	running sync.WaitGroup
	storing sync.Mutex

	mu         sync.Mutex
	converting map[key][]*Conversion // oldest first
	failed     map[key]*Conversion
}

type key struct {
	name   string
	diskMB int
}

func (k key) String() string { return fmt.Sprintf("%s %d", k.name, k.diskMB) }

// Stored describes a converted image.
type Stored struct {
	Name      string    `json:"name"`
	DiskMB    int       `json:"diskMB"`
	Digest    string    `json:"digest"`    // of its config
	Converter int       `json:"converter"` // its version
	CreatedAt time.Time `json:"createdAt"`
	Layers    []Layer   `json:"layers"`
	// OwnLayers is how many of its disk's layers lie below the one that adapts it.
	OwnLayers int `json:"ownLayers"`
	// User and Workdir are the image's own, and may be empty.
	User    string `json:"user,omitempty"`
	Workdir string `json:"workdir,omitempty"`
	// Uploaded says that it came from an archive, so that no registry knows better.
	Uploaded bool `json:"uploaded,omitempty"`
}

// Layer is one layer of an image, and how much of it has been read.
type Layer struct {
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
	Done   int64  `json:"done"`
	Reused bool   `json:"reused"`
}

// Open holds the stored images.
func Open(cfg Config) (*Library, error) {
	shelf, err := snapshot.OpenShelf[Stored](cfg.Snapshots, repo.Images)
	if err != nil {
		return nil, err
	}
	l := &Library{
		Config: cfg, shelf: shelf, slots: make(chan struct{}, max(2, runtime.NumCPU())),
		converting: map[key][]*Conversion{}, failed: map[key]*Conversion{},
	}
	l.ctx, l.stop = context.WithCancelCause(context.Background())
	return l, nil
}

// Close ends the conversions that are under way.
func (l *Library) Close() {
	l.mu.Lock()
	l.stop(errStopping)
	l.mu.Unlock()
	l.running.Wait()
}

// run converts, hands the disk to those who wait, and stores it.
func (l *Library) run(k key, c *Conversion) {
	defer c.Release()
	snap, err := l.convert(c)
	c.deliver(snap, err)
	if err == nil {
		err = l.store(k, c, snap)
	}
	if errors.Is(err, image.ErrInvalid) && !errors.Is(err, errNoRoom) && c.request.Upload != "" {
		err = errors.Join(err, l.Uploads.Remove(c.request.Upload))
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	wanted := c.ctx.Err() == nil
	c.end(err)
	if l.converting[k] = slices.DeleteFunc(l.converting[k], func(other *Conversion) bool { return other == c }); len(l.converting[k]) == 0 {
		delete(l.converting, k)
	}
	maps.DeleteFunc(l.failed, func(_ key, old *Conversion) bool { return old.expired() })
	if err != nil && wanted {
		slog.Warn("an image could not be converted", "image", k.name, "error", err)
		l.failed[k] = c
	}
}

func (l *Library) store(k key, c *Conversion, snap *snapshot.Snapshot) error {
	if err := snap.Durability.Wait(c.ctx); err != nil {
		return err
	}
	l.storing.Lock()
	defer l.storing.Unlock()
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	// A name has one meaning, whatever the size.
	mine := c.Status().Stored
	var stale []string
	for other, stored := range l.shelf.Labels() {
		switch {
		case stored.Name != k.name || stored.DiskMB != k.diskMB && stored.Digest == mine.Digest:
		case stored.CreatedAt.After(mine.CreatedAt):
			return nil
		case stored.DiskMB != k.diskMB:
			stale = append(stale, other)
		}
	}
	err := l.shelf.Put(k.String(), snap, mine)
	for i := 0; err == nil && i < len(stale); i++ {
		err = l.shelf.Remove(stale[i])
	}
	return err
}

// List describes the images with this name, or all if it is empty. One that is
// being converted, or has just failed to be, is shown so in place of what is stored.
func (l *Library) List(name string) (list []Status, err error) {
	if name != "" {
		if name, err = image.Canonical(name); err != nil {
			return nil, err
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	all := map[key]Status{}
	for _, stored := range l.shelf.Labels() {
		all[key{stored.Name, stored.DiskMB}] = Status{Stored: stored, State: Ready}
	}
	for k, c := range l.failed {
		if status := c.Status(); !c.expired() && !all[k].CreatedAt.After(status.CreatedAt) {
			all[k] = status
		}
	}
	for k, conversions := range l.converting {
		all[k] = conversions[len(conversions)-1].Status()
	}
	maps.DeleteFunc(all, func(k key, _ Status) bool { return name != "" && k.name != name })
	return slices.SortedFunc(maps.Values(all), func(a, b Status) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.DiskMB, b.DiskMB))
	}), nil
}

// Delete removes an image at every size, and ends its conversions. Sandboxes and
// templates that were made from it are not affected.
func (l *Library) Delete(name string) error {
	if _, err := image.Canonical(name); err != nil {
		return err
	}
	l.storing.Lock()
	defer l.storing.Unlock()
	list, err := l.List(name)
	if err == nil && len(list) == 0 {
		return fmt.Errorf("%w: %q is not stored", image.ErrNotFound, name)
	}
	for _, status := range list {
		k := key{status.Name, status.DiskMB}
		l.mu.Lock()
		for _, c := range l.converting[k] {
			c.cancel(errors.New("the image was deleted"))
		}
		delete(l.converting, k)
		delete(l.failed, k)
		l.mu.Unlock()
		err = errors.Join(err, l.shelf.Remove(k.String()))
	}
	return err
}
