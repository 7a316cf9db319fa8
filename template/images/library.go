// Package images turns container images into disks, and keeps them by name.
//
// An image is converted for one size of filesystem, and each of its layers
// becomes one layer of the disk, shared with every image that has the same
// layers below it. An overlaybd image is a disk already, of a size of its own,
// and its layers stay in their registry if they can. Any disk can be exported as one.
//
// Invariants:
//   - A conversion belongs to the library, not to the request that began it.
//   - A name is stored only once its disk is durable, and a failed conversion
//     changes no name and leaves no layer.
//   - Of two conversions of one name, the one that began later is kept.
//   - Nodes take turns at one image, and the later ones reuse the first one's layers.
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
	"agentenv/sandbox"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/team"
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

var errStopping = sandbox.ErrClosed

// Config is what a Library works with.
type Config struct {
	Runtime    *machine.Runtime
	Snapshots  *snapshot.Store
	Uploads    *uploads.Store
	Storage    *storage.Client
	Registries image.Registries
	// Streamer reads blobs as the storage process does.
	Streamer *image.Streamer
	// Shape is that of the machines that convert, and of an image's sandboxes unless they choose.
	Shape vmm.Shape
	// EmptyDisk writes a sparse, empty ext4 image.
	EmptyDisk func(ctx context.Context, path string, sizeMB int) error
	// MaxUnfinished bounds a team's conversions that are under way. Zero is no bound.
	MaxUnfinished int
}

// Library is one team's images in the repository, and those that this node is converting for it.
// Teams share no name and no layer. It is safe for concurrent use.
type Library struct {
	*workshop
	team    string
	shelf   *snapshot.Shelf[record]
	uploads uploads.View
	storing sync.Mutex

	// Guarded by mu.
	converting map[key][]*Conversion // oldest first
	failed     map[key]*Conversion
}

// workshop is what all teams' libraries share.
type workshop struct {
	Config
	slots chan struct{} // one for each conversion that may run machines

	ctx     context.Context
	stop    context.CancelCauseFunc
	running sync.WaitGroup

	mu sync.Mutex
}

type key struct {
	name   string
	diskMB int
}

// New returns the operator's library in a store's repository.
func New(cfg Config) *Library {
	w := &workshop{Config: cfg, slots: make(chan struct{}, max(2, runtime.NumCPU()))}
	w.ctx, w.stop = context.WithCancelCause(context.Background())
	return w.For(team.Operator)
}

// For returns a team's library. A team must have only one.
func (w *workshop) For(name string) *Library {
	return &Library{
		workshop: w, team: name, shelf: snapshot.TeamShelf[record](w.Snapshots, repo.Images, name), uploads: w.Uploads.Of(name),
		converting: map[key][]*Conversion{}, failed: map[key]*Conversion{},
	}
}

// anonymous reports whether it must do without the server's own logins, which are the operator's.
func (l *Library) anonymous() bool { return l.team != team.Operator }

// credentials are those to use for a request that gave these.
func (l *Library) credentials(given *image.Credentials) *image.Credentials {
	if given == nil && l.anonymous() {
		return image.Anonymous
	}
	return given
}

// Close ends every team's conversions that are under way.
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
	if c.unclaim != nil {
		c.unclaim()
	}
	if errors.Is(err, image.ErrInvalid) && !errors.Is(err, errNoRoom) && c.request.Upload != "" {
		err = errors.Join(err, l.uploads.Remove(c.request.Upload))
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
	_, err := l.shelf.Update(snapshot.Key(k.name), snap, func(r *record) error {
		r.put(disk{c.Status().Stored, snap.ID})
		return nil
	})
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
	// An image is stored before its conversion ends, so in this order none is missed.
	all := l.unstored()
	records, err := l.records(name)
	if err != nil {
		return nil, err
	}
	for _, d := range slices.Concat(records...) {
		k := key{d.Name, d.DiskMB}
		if shown, ok := all[k]; !ok || shown.State == Failed && d.CreatedAt.After(shown.CreatedAt) {
			all[k] = Status{Stored: d.Stored, State: Ready}
		}
	}
	maps.DeleteFunc(all, func(k key, _ Status) bool { return name != "" && k.name != name })
	return slices.SortedFunc(maps.Values(all), func(a, b Status) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.DiskMB, b.DiskMB))
	}), nil
}

func (l *Library) records(name string) ([]record, error) {
	if name == "" {
		return l.shelf.All(l.ctx)
	}
	r, err := l.shelf.Read(snapshot.Key(name))
	return []record{r}, err
}

// unstored describes the conversions that are under way or have just failed.
func (l *Library) unstored() map[key]Status {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := map[key]Status{}
	for k, c := range l.failed {
		if !c.expired() {
			status := c.Status()
			all[key{k.name, status.DiskMB}] = status
		}
	}
	for k, conversions := range l.converting {
		status := conversions[len(conversions)-1].Status()
		all[key{k.name, status.DiskMB}] = status // which an overlaybd image has set
	}
	return all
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
	if err != nil {
		return err
	}
	if len(list) == 0 {
		return fmt.Errorf("%w: %q is not stored", image.ErrNotFound, name)
	}
	l.mu.Lock()
	for k, conversions := range l.converting {
		if k.name == list[0].Name {
			for _, c := range conversions {
				c.cancel(fmt.Errorf("%w: it was deleted", image.ErrNotFound))
			}
			delete(l.converting, k)
		}
	}
	maps.DeleteFunc(l.failed, func(k key, _ *Conversion) bool { return k.name == list[0].Name })
	l.mu.Unlock()
	_, err = l.shelf.Update(snapshot.Key(list[0].Name), nil, func(r *record) error {
		*r = nil
		return nil
	})
	return err
}
