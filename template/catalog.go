// Package template gives snapshots names, and builds the base template.
//
// A template is an id, an optional name, and a snapshot for each of its tags.
// It is one object in the repository, written before a change is acknowledged.
// A tag whose snapshot did not survive a power cut stays, to say so.
//
// Lock order: Catalog.change, then Catalog.mu. Only change is held across I/O.
package template

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/google/uuid"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/internal/ident"
	"agentenv/repo"
	"agentenv/snapshot"
)

// recordVersion is the newest template format that this build reads, and the one it writes.
const recordVersion = 1

// ErrNotFound means that no template has that name, id or tag.
var ErrNotFound = errors.New("template not found")

// record is a template as it is stored. A change makes a new one.
type record struct {
	Version int              `json:"version"`
	ID      string           `json:"id"`
	Name    string           `json:"name,omitempty"`
	Tags    map[string]Build `json:"tags"`
}

// Build is what one tag stands for.
type Build struct {
	BuildID string `json:"buildID"`
	snapshot.Pointer
	CreatedAt time.Time `json:"createdAt"`
	// Sandbox is what it is a snapshot of. Recipe identifies what it was built from instead.
	Sandbox string `json:"sandbox,omitempty"`
	Recipe  string `json:"recipe,omitempty"`

	held *snapshot.Snapshot // if Snapshot was lost, its fallback or nil
}

// Entry is one tag of one template.
type Entry struct {
	TemplateID, Name, Tag string
	Build
}

// Ref is how users refer to the entry.
func (e Entry) Ref() string {
	if e.Name == "" {
		return e.TemplateID + ":" + e.Tag
	}
	return Namespace + "/" + e.Name + ":" + e.Tag
}

// Durable reports whether the entry's snapshot is safe against power loss.
func (e Entry) Durable() bool {
	return e.held != nil && e.held.ID == e.Snapshot && e.held.Durability.Durable()
}

// Catalog is every template. It is safe for concurrent use.
type Catalog struct {
	repo      *repo.Repo
	snapshots *snapshot.Store

	change sync.Mutex

	mu     sync.Mutex
	byID   map[string]*record
	byName map[string]*record
}

// Open loads the templates and holds their snapshots.
func Open(r *repo.Repo, snapshots *snapshot.Store) (*Catalog, error) {
	c := &Catalog{repo: r, snapshots: snapshots, byID: map[string]*record{}, byName: map[string]*record{}}
	names, err := r.List(repo.Templates)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		t := new(record)
		data, err := r.Read(repo.Templates, name)
		if err == nil {
			err = format.Decode(data, recordVersion, t)
		}
		if err != nil {
			return nil, fmt.Errorf("cannot read %s/%s in the repository: %w", repo.Templates, name, err)
		}
		for tag, build := range t.Tags {
			build.held, _ = snapshots.Reclaim(build.Pointer) // Resolve reports a loss
			t.Tags[tag] = build
		}
		c.index(t)
	}
	return c, nil
}

// index makes t what its id and name stand for, or nothing if it has no tags.
func (c *Catalog) index(t *record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(t.Tags) == 0 {
		delete(c.byID, t.ID)
		delete(c.byName, t.Name)
		return
	}
	c.byID[t.ID] = t
	if t.Name != "" {
		c.byName[t.Name] = t
	}
}

func (c *Catalog) findLocked(name string) *record {
	if t := c.byID[name]; t != nil {
		return t
	}
	return c.byName[name]
}

// edit returns a copy of the template with this name or id, if there is one.
func (c *Catalog) edit(name string) (record, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.findLocked(name)
	if found == nil {
		return record{}, false
	}
	t := *found
	t.Tags = maps.Clone(t.Tags)
	return t, true
}

func (c *Catalog) store(t *record) error {
	data, err := json.Marshal(t)
	if err != nil {
		return err
	}
	if name := t.ID + ".json"; len(t.Tags) == 0 {
		err = c.repo.Delete(repo.Templates, name)
	} else {
		_, err = c.repo.Put(repo.Templates, name, fsutil.Bytes(data))
	}
	if err == nil {
		c.index(t)
	}
	return err
}

// Resolve holds the snapshot that ref stands for.
func (c *Catalog) Resolve(ref Ref) (Entry, *snapshot.Snapshot, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.findLocked(ref.Name)
	if t == nil {
		// What is left after a loss has no name, and is offered by its own id.
		if snap, err := c.snapshots.Get(ref.Name); err == nil {
			return Entry{TemplateID: ref.Name, Tag: DefaultTag, Build: Build{Pointer: snapshot.Pointer{Snapshot: snap.ID}, held: snap}}, snap, nil
		}
		return Entry{}, nil, fmt.Errorf("%w: %q", ErrNotFound, ref.Name)
	}
	build, ok := t.Tags[ref.tag()]
	if !ok {
		return Entry{}, nil, fmt.Errorf("%w: %q has no tag %q", ErrNotFound, ref.Name, ref.tag())
	}
	snap, err := c.snapshots.Get(build.Snapshot)
	if err != nil && build.held != nil {
		err = fmt.Errorf("%w. An earlier one is kept as the template %q", err, build.held.ID)
	}
	return Entry{t.ID, t.Name, ref.tag(), build}, snap, err
}

// Put makes ref stand for snap, in place of what it stood for. With no name it
// makes a template that has only an id. Only build's Sandbox and Recipe are used.
func (c *Catalog) Put(ref Ref, snap *snapshot.Snapshot, build Build) (Entry, error) {
	c.change.Lock()
	defer c.change.Unlock()
	t, found := c.edit(ref.Name)
	if !found {
		t = record{Version: recordVersion, ID: ident.New(), Name: ref.Name, Tags: map[string]Build{}}
	}
	if t.Name == Base && build.Sandbox != "" {
		return Entry{}, fmt.Errorf("%w %q: it is the built-in template's", ErrBadName, ref.Name)
	}
	replaced := t.Tags[ref.tag()]
	build.BuildID, build.CreatedAt = uuid.NewString(), snap.CreatedAt
	build.Pointer, build.held = snap.Succeed(replaced.held), snap.Hold()
	t.Tags[ref.tag()] = build
	if err := c.store(&t); err != nil {
		snap.Release()
		return Entry{}, err
	}
	replaced.held.Release()
	return Entry{t.ID, t.Name, ref.tag(), build}, nil
}

// Delete removes one tag, or the whole template if ref has none. Sandboxes that
// were started from it are not affected.
func (c *Catalog) Delete(ref Ref) error {
	c.change.Lock()
	defer c.change.Unlock()
	t, _ := c.edit(ref.Name)
	if t.Name == Base {
		return fmt.Errorf("%w %q: the built-in template cannot be deleted", ErrBadName, ref.Name)
	}
	var removed []Build
	for tag, build := range t.Tags {
		if ref.Tag == "" || ref.Tag == tag {
			removed = append(removed, build)
			delete(t.Tags, tag)
		}
	}
	if len(removed) == 0 {
		return fmt.Errorf("%w: %q", ErrNotFound, ref.Name)
	}
	if err := c.store(&t); err != nil {
		return err
	}
	for _, build := range removed {
		build.held.Release()
	}
	return nil
}

// List returns every tag of every template, in no order.
func (c *Catalog) List() []Entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	var entries []Entry
	for _, t := range c.byID {
		for tag, build := range t.Tags {
			entries = append(entries, Entry{t.ID, t.Name, tag, build})
		}
	}
	return entries
}
