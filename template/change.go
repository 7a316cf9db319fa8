package template

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"agentenv/internal/fsutil"
	"agentenv/internal/ident"
	"agentenv/repo"
	"agentenv/snapshot"
)

// A build that has lost its tags is kept for a day after it was made, and then
// while it is among the template's latest such builds.
const (
	earlierRetention = 24 * time.Hour
	earlierKept      = 4
)

// promise is the id that a name has or will have, for as long as builds count on it.
type promise struct {
	id     string
	builds int
}

// Promise returns the id that a template of this name has, or will have if it is
// made before release is called. The name itself stays unknown until then.
func (c *Catalog) Promise(name string) (id string, release func()) {
	c.change.Lock()
	defer c.change.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.promised[name]
	if p == nil {
		p = &promise{id: ident.New()}
		if t := c.findLocked(name); t != nil {
			p.id = t.ID
		}
		c.promised[name] = p
	}
	p.builds++
	return p.id, sync.OnceFunc(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if p.builds--; p.builds == 0 {
			delete(c.promised, name)
		}
	})
}

// update stores what change makes of a copy of the template with this name or
// id, which is a new one if there is none, and moves the holds to match.
func (c *Catalog) update(name string, change func(*record) error) (*record, error) {
	c.change.Lock()
	defer c.change.Unlock()
	t, before := c.copyOf(name)
	tags := len(t.Tags)
	if err := change(t); err != nil {
		return nil, err
	}
	t.retire(before, len(t.Tags) >= tags)
	if err := c.store(t); err != nil {
		return nil, err
	}
	for _, build := range t.builds() {
		if build.held != nil {
			build.held.Hold()
		}
	}
	c.index(t)
	for _, build := range before {
		build.held.Release()
	}
	return t, nil
}

// retire sets Earlier, given the builds that the record had before a change.
// Only a build that was replaced is kept: a deleted one, or a sandbox's snapshot, goes at once.
func (t *record) retire(before []Build, replaced bool) {
	if len(t.Tags) == 0 {
		t.Earlier = nil
		return
	}
	for _, build := range before {
		if _, kept := t.build(build.BuildID); !kept && replaced && build.Sandbox == "" && build.Recipe == "" {
			t.Earlier = append(t.Earlier, build)
		}
	}
	for len(t.Earlier) > earlierKept && time.Since(t.Earlier[0].CreatedAt) > earlierRetention {
		t.Earlier = t.Earlier[1:]
	}
}

func (c *Catalog) copyOf(name string) (t *record, builds []Build) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if found := c.findLocked(name); found != nil {
		return &record{recordVersion, found.About, maps.Clone(found.Tags), slices.Clone(found.Earlier)}, found.builds()
	}
	t = &record{Version: recordVersion, About: About{ID: ident.New(), Name: name}, Tags: map[string]Build{}}
	if p := c.promised[name]; p != nil {
		t.ID = p.id
	}
	return t, nil
}

func (c *Catalog) store(t *record) error {
	name := t.ID + ".json"
	if len(t.Tags) == 0 {
		return c.repo.Delete(context.Background(), repo.Templates, name)
	}
	data, err := json.Marshal(t)
	if err == nil {
		_, err = c.repo.Put(context.Background(), repo.Templates, name, fsutil.Bytes(data))
	}
	return err
}

// editable refuses a user's change to a template that is missing or built in.
func (t *record) editable() error {
	switch {
	case len(t.Tags) == 0:
		return fmt.Errorf("%w: %q", ErrNotFound, t.Name)
	case t.Name == Base:
		return fmt.Errorf("%w %q: the built-in template cannot be deleted or changed", ErrBadName, Base)
	}
	return nil
}

// Put makes ref, and any further tags, stand for snap in place of what they stood
// for. With no name it makes a template that has only an id. snap must be durable
// if there are further tags.
func (c *Catalog) Put(ref Ref, snap *snapshot.Snapshot, build Build, further ...string) (Entry, error) {
	build.BuildID, build.CreatedAt, build.held = cmp.Or(build.BuildID, uuid.NewString()), snap.CreatedAt, snap
	t, err := c.update(ref.Name, func(t *record) error {
		if t.Name == Base && build.Recipe == "" {
			return fmt.Errorf("%w %q: it is the built-in template's", ErrBadName, ref.Name)
		}
		if old, taken := t.Tags[ref.tag()]; taken && old.Recipe == "" && build.Recipe != "" {
			return fmt.Errorf("%w %q: a user's template has taken it", ErrBadName, ref.Name)
		}
		if t.Builds++; t.Builds == 1 {
			t.Created = build.CreatedAt
		}
		build.Pointer = snap.Succeed(t.Tags[ref.tag()].held)
		for _, tag := range append(slices.Clip(further), ref.tag()) {
			t.Tags[tag] = build
		}
		return nil
	})
	if err != nil {
		return Entry{}, err
	}
	return Entry{t.About, ref.tag(), build}, nil
}

// Tag makes tags stand for the build that target stands for, once that is durable.
func (c *Catalog) Tag(ctx context.Context, target Ref, tags []string) (Build, error) {
	entry, snap, err := c.Resolve(target)
	if err != nil {
		return Build{}, err
	}
	defer snap.Release()
	if err := snap.Durability.Wait(ctx); err != nil {
		return Build{}, err
	}
	entry.Fallback = ""
	_, err = c.update(entry.ID, func(t *record) error {
		err := t.editable()
		for _, tag := range tags {
			t.Tags[tag] = entry.Build
		}
		return err
	})
	return entry.Build, err
}

// Untag removes those of tags that a template has. It goes with its last tag.
func (c *Catalog) Untag(name string, tags []string) error {
	_, err := c.update(name, func(t *record) error {
		err := t.editable()
		for _, tag := range tags {
			delete(t.Tags, tag)
		}
		return err
	})
	return err
}

// Delete removes one tag, or the whole template if ref has none. Sandboxes that
// were started from it are not affected.
func (c *Catalog) Delete(ref Ref) error {
	_, err := c.update(ref.Name, func(t *record) error {
		if err := t.editable(); err != nil {
			return err
		}
		if _, has := t.Tags[ref.Tag]; !has && ref.Tag != "" {
			return fmt.Errorf("%w: %q has no tag %q", ErrNotFound, ref.Name, ref.Tag)
		}
		maps.DeleteFunc(t.Tags, func(tag string, _ Build) bool { return ref.Tag == "" || ref.Tag == tag })
		return nil
	})
	return err
}

// SetPublic records whether a template is published.
func (c *Catalog) SetPublic(name string, public bool) (About, error) {
	t, err := c.update(name, func(t *record) error {
		t.Public = public
		return t.editable()
	})
	if err != nil {
		return About{}, err
	}
	return t.About, nil
}
