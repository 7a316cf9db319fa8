// Package template gives snapshots names.
//
// A template is an id, an optional name, and a snapshot for each of its tags.
// It is one object in the repository, written before a change is acknowledged
// and read at each use. A tag whose snapshot did not survive a power cut stays, to say so.
//
// Built-in templates are each node's own, since they depend on its guest and its
// VMM. A team's template of the same name hides one from that team. All other names
// and ids are one team's own, and mean nothing to another.
package template

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/repo"
	"agentenv/sandbox/lineage"
	"agentenv/snapshot"
	"agentenv/team"
)

// ErrNotFound means that no template has that name, id or tag.
var ErrNotFound = errors.New("template not found")

// Entry is one tag of one template.
type Entry struct {
	About
	Tag string
	Build
	// Manifest describes its snapshot, and is empty if that cannot be found.
	Manifest snapshot.Manifest
	// Durable says that its snapshot was safe against power loss when it was looked up.
	Durable bool
}

// Ref is how users refer to the entry.
func (e Entry) Ref() string {
	if e.Name == "" {
		return e.ID + ":" + e.Tag
	}
	return Namespace + "/" + e.Name + ":" + e.Tag
}

// Lineage is where its state came from.
func (e Entry) Lineage() lineage.Path {
	kind := lineage.Template
	if e.Sandbox != "" {
		kind = lineage.Snapshot
	}
	return e.Ancestors.Then(lineage.Step{Node: cmp.Or(e.BuildID, e.Snapshot), Kind: kind, ID: e.Ref(), CreatedAt: e.CreatedAt})
}

func entryOf(about About, tag string, build Build, snap *snapshot.Snapshot) Entry {
	return Entry{about, tag, build, snap.Manifest, snap.Durability.Durable()}
}

// Catalog is one team's templates, and the built-in ones. It is safe for concurrent use.
type Catalog struct {
	Owner
	snapshots   *snapshot.Store
	shared, own *snapshot.Shelf[record]
	counting    sync.Mutex // held from a count for the quota until the change that it allows is stored

	mu   sync.Mutex
	uses map[string]Uses
}

// Owner is whose a catalog is. The zero value is the operator.
type Owner struct {
	Team string
	// Teams has its quota.
	Teams *team.Registry
	// HasPause reports whether a snapshot is the pause of one of its sandboxes.
	HasPause func(snapshotID string) bool
}

// New returns the operator's catalog in a store's repository.
func New(snapshots *snapshot.Store) *Catalog {
	return newCatalog(snapshots, snapshot.OwnShelf[record](snapshots, repo.Templates), Owner{})
}

// For returns a team's catalog. A team must have only one.
func (c *Catalog) For(owner Owner) *Catalog { return newCatalog(c.snapshots, c.own, owner) }

func newCatalog(snapshots *snapshot.Store, builtIn *snapshot.Shelf[record], owner Owner) *Catalog {
	return &Catalog{
		Owner: owner, snapshots: snapshots, uses: map[string]Uses{},
		shared: snapshot.TeamShelf[record](snapshots, repo.Templates, owner.Team), own: builtIn,
	}
}

// place is where a record may be.
type place struct {
	*snapshot.Shelf[record]
	id string
}

// places lists where to look for a name or an id, in order.
func (c *Catalog) places(name string) (places []place) {
	ids := []string{IDOf(name)}
	if validID.MatchString(name) {
		ids = []string{name, ids[0]}
	}
	for _, id := range ids {
		if id != baseID {
			places = append(places, place{c.shared, id})
		}
		places = append(places, place{c.own, id})
	}
	return places
}

func (c *Catalog) find(name string) (place, record, error) {
	for _, p := range c.places(name) {
		if t, err := p.Read(p.id); err != nil || len(t.Tags) > 0 {
			return p, t, err
		}
	}
	return place{}, record{}, fmt.Errorf("%w: %q", ErrNotFound, name)
}

// Resolve holds the snapshot that ref stands for.
func (c *Catalog) Resolve(ref Ref) (Entry, *snapshot.Snapshot, error) {
	exists := false
	for _, p := range c.places(ref.Name) {
		var build Build
		t, snap, err := p.Hold(p.id, func(t record) string {
			build, _ = t.build(ref.tag())
			return build.Snapshot
		})
		if errors.Is(err, snapshot.ErrLost) && build.Fallback != "" {
			err = fmt.Errorf("%w. An earlier one is kept as the template %q", err, t.ID+":"+build.Fallback)
		}
		if err != nil {
			return Entry{About: t.About, Tag: ref.tag(), Build: build}, nil, err
		}
		if snap != nil {
			return entryOf(t.About, ref.tag(), build, snap), snap, nil
		}
		exists = exists || len(t.Tags) > 0
	}
	if exists {
		return Entry{}, nil, fmt.Errorf("%w: tag %q does not exist for template %q", ErrNotFound, ref.tag(), ref.Name)
	}
	// What a lost sandbox leaves has no name, and is offered by its own id.
	snap := c.snapshots.Get(ref.Name)
	if snap != nil && (c.Team == team.Operator || c.HasPause(snap.ID)) {
		return entryOf(About{ID: ref.Name}, DefaultTag, Build{Pointer: snapshot.Pointer{Snapshot: snap.ID}}, snap), snap, nil
	}
	snap.Release()
	return Entry{}, nil, fmt.Errorf("%w: %q", ErrNotFound, ref.Name)
}

// Find describes the template with this name or id.
func (c *Catalog) Find(name string) (About, error) {
	_, t, err := c.find(name)
	return t.About, err
}

// Tags returns the tags of the template with this name or id, newest first.
func (c *Catalog) Tags(ctx context.Context, name string) ([]Entry, error) {
	_, t, err := c.find(name)
	if err != nil {
		return nil, err
	}
	all, err := c.entries(ctx, t)
	return all[0], err
}

// List returns the tags of every template, in no order but that of Tags. It reads them all.
func (c *Catalog) List(ctx context.Context) ([][]Entry, error) {
	shared, sharedErr := c.shared.All(ctx)
	own, err := c.own.All(ctx)
	if err := cmp.Or(sharedErr, err); err != nil {
		return nil, err
	}
	own = slices.DeleteFunc(own, func(t record) bool {
		return slices.ContainsFunc(shared, func(hider record) bool { return hider.ID == t.ID })
	})
	return c.entries(ctx, append(shared, own...)...)
}

func (c *Catalog) entries(ctx context.Context, records ...record) ([][]Entry, error) {
	var peeks errgroup.Group
	peeks.SetLimit(32)
	all := make([][]Entry, len(records))
	for i, t := range records {
		for tag, build := range t.Tags {
			all[i] = append(all[i], Entry{About: t.About, Tag: tag, Build: build})
		}
		slices.SortFunc(all[i], func(a, b Entry) int { return cmp.Or(b.CreatedAt.Compare(a.CreatedAt), cmp.Compare(a.Tag, b.Tag)) })
		for j := range all[i] {
			peeks.Go(func() (err error) {
				e := &all[i][j]
				e.Manifest, e.Durable, err = c.snapshots.Peek(ctx, e.Snapshot)
				return err
			})
		}
	}
	return all, peeks.Wait()
}

// maxUses bounds the templates whose uses are counted.
const maxUses = 100_000

// Uses counts the sandboxes that this node has created from a template since it started.
type Uses struct {
	Count int
	Last  time.Time
}

// Used counts one more.
func (c *Catalog) Used(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if uses, known := c.uses[id]; known || validID.MatchString(id) && len(c.uses) < maxUses {
		c.uses[id] = Uses{uses.Count + 1, time.Now().UTC()}
	}
}

// Uses returns the count.
func (c *Catalog) Uses(id string) Uses {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.uses[id]
}
