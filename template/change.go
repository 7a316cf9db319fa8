package template

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/google/uuid"

	"agentenv/internal/ident"
	"agentenv/repo"
	"agentenv/snapshot"
	"agentenv/team"
)

// A build that has lost its tags is kept for a day after it was made, and then
// while it is among the template's latest such builds.
const (
	earlierRetention = 24 * time.Hour
	earlierKept      = 4
)

// ErrFull means that a template's record can take no more.
var ErrFull = errors.New("the template has too many tags and builds; delete some, or use another name")

// update stores what change makes of a record. adding is the snapshot that it may newly name.
func (c *Catalog) update(p place, adding *snapshot.Snapshot, change func(*record) error) (record, error) {
	quota, total := c.Teams.Quota(c.Team), 0
	if _, limited := quota[team.Templates]; limited && adding != nil {
		c.counting.Lock()
		defer c.counting.Unlock()
		var err error
		if total, err = c.Count(context.Background()); err != nil {
			return record{}, err
		}
	}
	t, err := p.Update(p.id, adding, func(t *record) error {
		before, tags, count := t.builds(), len(t.Tags), t.count()
		if err := change(t); err != nil {
			return err
		}
		if more := t.count() - count; more > 0 {
			if err := quota.Allow(team.Templates, total, more); err != nil {
				return err
			}
		}
		t.retire(before, len(t.Tags) >= tags)
		return nil
	})
	if errors.Is(err, repo.ErrLarge) {
		return t, fmt.Errorf("%w: %w", ErrFull, err)
	}
	if err == nil && len(t.Tags) == 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.uses, p.id)
	}
	return t, err
}

// edit is update for a user's change to the template with this name or id, which must exist.
func (c *Catalog) edit(name string, adding *snapshot.Snapshot, change func(*record) error) (record, error) {
	p, t, err := c.find(name)
	if err != nil {
		return t, err
	}
	if p.id == baseID || p.Shelf == c.own && c.Team != team.Operator {
		return t, fmt.Errorf("%w %q: the built-in template cannot be deleted or changed", ErrBadName, t.Name)
	}
	return c.update(p, adding, func(t *record) error {
		if len(t.Tags) == 0 {
			return fmt.Errorf("%w: %q", ErrNotFound, name)
		}
		return change(t)
	})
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

// Put makes ref, and any further tags, stand for snap in place of what they stood
// for. With no name it makes a template that has only an id. snap must be durable
// if there are further tags.
func (c *Catalog) Put(ref Ref, snap *snapshot.Snapshot, build Build, further ...string) (Entry, error) {
	build.BuildID, build.CreatedAt = cmp.Or(build.BuildID, uuid.NewString()), snap.CreatedAt
	about, err := c.aboutNew(ref.Name)
	if err != nil {
		return Entry{}, err
	}
	p := place{c.shared, about.ID}
	if build.Recipe != "" {
		p.Shelf = c.own
	} else if about.ID == baseID {
		return Entry{}, fmt.Errorf("%w %q: it is the built-in template's", ErrBadName, ref.Name)
	}
	t, err := c.update(p, snap, func(t *record) (err error) {
		if len(t.Tags) == 0 {
			*t = record{About: About{ID: about.ID, Name: about.Name, Created: build.CreatedAt}, Tags: map[string]Build{}}
		}
		t.Builds++
		build.Pointer, err = snap.Supersede(t.Tags[ref.tag()].Pointer)
		for _, tag := range append(slices.Clip(further), ref.tag()) {
			t.Tags[tag] = build
		}
		return err
	})
	if err != nil {
		return Entry{}, err
	}
	return entryOf(t.About, ref.tag(), build, snap), nil
}

// aboutNew gives the id and the name that Put is to use for a name, an id or neither.
func (c *Catalog) aboutNew(name string) (About, error) {
	if name == "" {
		return About{ID: ident.New()}, nil
	}
	if validID.MatchString(name) {
		if about, err := c.Find(name); !errors.Is(err, ErrNotFound) {
			return about, err
		}
	}
	return About{ID: IDOf(name), Name: name}, nil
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
	_, err = c.edit(entry.ID, snap, func(t *record) error {
		for _, tag := range tags {
			t.Tags[tag] = entry.Build
		}
		return nil
	})
	return entry.Build, err
}

// Untag removes those of tags that a template has. It goes with its last tag.
func (c *Catalog) Untag(name string, tags []string) error {
	_, err := c.edit(name, nil, func(t *record) error {
		for _, tag := range tags {
			delete(t.Tags, tag)
		}
		return nil
	})
	return err
}

// Delete removes one tag, or the whole template if ref has none. Sandboxes that
// were started from it are not affected.
func (c *Catalog) Delete(ref Ref) error {
	_, err := c.edit(ref.Name, nil, func(t *record) error {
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
	t, err := c.edit(name, nil, func(t *record) error {
		t.Public = public
		return nil
	})
	return t.About, err
}
