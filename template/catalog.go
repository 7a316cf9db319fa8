// Package template gives snapshots names.
//
// A template is an id, an optional name, and a snapshot for each of its tags.
// It is one object in the repository, written before a change is acknowledged.
// A tag whose snapshot did not survive a power cut stays, to say so.
//
// Lock order: Catalog.change, then Catalog.mu. Only change is held across I/O.
package template

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"agentenv/internal/format"
	"agentenv/repo"
	"agentenv/snapshot"
)

// recordVersion is the newest template format that this build reads, and the one it writes.
const recordVersion = 1

// ErrNotFound means that no template has that name, id or tag.
var ErrNotFound = errors.New("template not found")

// record is a template as it is stored. A change makes a new one.
type record struct {
	Version int `json:"version"`
	About
	Tags map[string]Build `json:"tags"`
	// Earlier are builds that have lost their tags, oldest first. Clients that pin
	// a build by its id can still use them.
	Earlier []Build `json:"earlier,omitempty"`
}

// About is what all of a template's tags have in common.
type About struct {
	ID      string    `json:"id"`
	Name    string    `json:"name,omitempty"`
	Public  bool      `json:"public,omitempty"`
	Created time.Time `json:"created"`
	Builds  int       `json:"builds"` // ever made of it
}

// Build is what one tag stands for.
type Build struct {
	BuildID string `json:"buildID"`
	snapshot.Pointer
	CreatedAt time.Time `json:"createdAt"`
	// Sandbox is what it is a snapshot of. Recipe identifies what a built-in one was made from.
	Sandbox string `json:"sandbox,omitempty"`
	Recipe  string `json:"recipe,omitempty"`
	// Startup is what was started in it, and is started again in a template that is built on it.
	Startup Startup `json:"startup,omitzero"`
	// StepLayers, if it was built, is how many of its disk's layers its base and its steps
	// made. The top one is new at each build, and has nothing of the user's but what Startup wrote.
	StepLayers int `json:"stepLayers,omitempty"`
	// Unadapted says that those layers lack what E2B programs count on, which the next one adds.
	Unadapted bool `json:"unadapted,omitempty"`

	held *snapshot.Snapshot // if Snapshot was lost, its fallback or nil
}

// Startup is a command that a template has running, and one that says when it is ready.
type Startup struct {
	Start string `json:"start,omitempty"`
	Ready string `json:"ready,omitempty"`
}

// Entry is one tag of one template.
type Entry struct {
	About
	Tag string
	Build
}

// Manifest describes the entry's snapshot, and is empty if that was lost.
func (e Entry) Manifest() snapshot.Manifest {
	if e.held == nil || e.held.ID != e.Snapshot {
		return snapshot.Manifest{}
	}
	return e.held.Manifest
}

// Ref is how users refer to the entry.
func (e Entry) Ref() string {
	if e.Name == "" {
		return e.ID + ":" + e.Tag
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
	// promised has the ids of the names that are being built.
	promised map[string]*promise
	uses     map[string]Uses
}

// Open loads the templates and holds their snapshots.
func Open(r *repo.Repo, snapshots *snapshot.Store) (*Catalog, error) {
	c := &Catalog{
		repo: r, snapshots: snapshots, byID: map[string]*record{}, byName: map[string]*record{},
		promised: map[string]*promise{}, uses: map[string]Uses{},
	}
	names, err := snapshot.Names(r, repo.Templates)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		t := new(record)
		data, err := r.Read(context.Background(), repo.Templates, name)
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
		for i := range t.Earlier {
			t.Earlier[i].held, _ = snapshots.Reclaim(t.Earlier[i].Pointer)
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
		delete(c.uses, t.ID)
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

// Resolve holds the snapshot that ref stands for.
func (c *Catalog) Resolve(ref Ref) (Entry, *snapshot.Snapshot, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.findLocked(ref.Name)
	if t == nil {
		// What is left after a loss has no name, and is offered by its own id.
		if snap, err := c.snapshots.Get(ref.Name); err == nil {
			return Entry{About: About{ID: ref.Name}, Tag: DefaultTag, Build: Build{Pointer: snapshot.Pointer{Snapshot: snap.ID}, held: snap}}, snap, nil
		}
		return Entry{}, nil, fmt.Errorf("%w: %q", ErrNotFound, ref.Name)
	}
	build, ok := t.build(ref.tag())
	if !ok {
		return Entry{}, nil, fmt.Errorf("%w: tag %q does not exist for template %q", ErrNotFound, ref.tag(), ref.Name)
	}
	snap, err := c.snapshots.Get(build.Snapshot)
	if err != nil && build.held != nil {
		err = fmt.Errorf("%w. An earlier one is kept as the template %q", err, build.held.ID)
	}
	return Entry{t.About, ref.tag(), build}, snap, err
}

// build finds a tag, or else the id of a build.
func (t *record) build(tag string) (Build, bool) {
	if build, ok := t.Tags[tag]; ok {
		return build, true
	}
	for _, build := range t.builds() {
		if build.BuildID == tag {
			return build, true
		}
	}
	return Build{}, false
}

// builds has one for each hold that the record has.
func (t *record) builds() []Build {
	return slices.AppendSeq(slices.Clone(t.Earlier), maps.Values(t.Tags))
}

// entries are newest first.
func (t *record) entries() (entries []Entry) {
	for tag, build := range t.Tags {
		entries = append(entries, Entry{t.About, tag, build})
	}
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Or(b.CreatedAt.Compare(a.CreatedAt), cmp.Compare(a.Tag, b.Tag)) })
	return entries
}

// Tags returns the tags of the template with this name or id, newest first.
func (c *Catalog) Tags(name string) ([]Entry, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := c.findLocked(name)
	if t == nil {
		return nil, fmt.Errorf("%w: %q", ErrNotFound, name)
	}
	return t.entries(), nil
}

// List returns the tags of every template, in no order but that of Tags.
func (c *Catalog) List() (templates [][]Entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.byID {
		templates = append(templates, t.entries())
	}
	return templates
}

// Uses counts the sandboxes created from a template since the server started.
type Uses struct {
	Count int
	Last  time.Time
}

// Used counts one more.
func (c *Catalog) Used(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byID[id] != nil {
		c.uses[id] = Uses{c.uses[id].Count + 1, time.Now().UTC()}
	}
}

// Uses returns the count.
func (c *Catalog) Uses(id string) Uses {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.uses[id]
}
