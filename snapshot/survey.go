package snapshot

import (
	"context"
	"strings"
	"sync"

	"agentenv/repo"
)

// sweptKinds are the kinds that names and pins keep, in the order of their deletion.
var sweptKinds = []repo.Kind{repo.Manifests, repo.States, repo.Derived, repo.Traces, repo.Layers}

type sized struct {
	object
	size int64
}

// survey is the whole repository, and why each part is there.
type survey struct {
	objects       []sized
	named, pinned map[unit]bool
	pinsOf        map[string][]unit // by node
}

func mark(set map[unit]bool, units []unit) {
	for _, u := range units {
		set[u] = true
	}
}

// survey reads in the order that collect.go calls for.
func (s *Store) survey(ctx context.Context) (*survey, error) {
	found := &survey{named: map[unit]bool{}, pinned: map[unit]bool{}, pinsOf: map[string][]unit{}}
	for _, kind := range sweptKinds {
		entries, err := s.repo.List(ctx, kind, "")
		if err != nil {
			return nil, err
		}
		for _, e := range entries {
			found.objects = append(found.objects, sized{object{kind, e.Name}, e.Size})
		}
	}
	var mu sync.Mutex
	err := s.eachRecord(ctx, func(_ object, record shelved, err error) error {
		for i := 0; err == nil && i < len(record.Pointers); i++ {
			var units []unit
			units, err = s.unitsOf(ctx, record.Pointers[i])
			mu.Lock()
			mark(found.named, units)
			mu.Unlock()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return found, readPins(ctx, s.repo, "", func(name string, units []unit) {
		node, _, _ := strings.Cut(name, ".")
		found.pinsOf[node] = append(found.pinsOf[node], units...)
		mark(found.pinned, units)
	})
}

// eachRecord visits every node's records of every shelf, several at once.
func (s *Store) eachRecord(ctx context.Context, visit func(object, shelved, error) error) error {
	for _, kind := range shelfKinds {
		entries, err := s.repo.List(ctx, kind, "")
		if err == nil {
			err = forEach(ctx, entries, func(e repo.Entry) error {
				if !strings.HasSuffix(e.Name, ".json") {
					return nil
				}
				var record shelved
				err := read(ctx, s.repo, kind, e.Name, &record)
				if missing(err) {
					return nil
				}
				return visit(object{kind, e.Name}, record, err)
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// unitsOf lists what a pointer keeps. Its fallback counts until its snapshot is durable.
func (s *Store) unitsOf(ctx context.Context, p Pointer) ([]unit, error) {
	doc, err := s.readDocument(ctx, p.Snapshot)
	if missing(err) && p.Fallback != "" {
		doc, err = s.readDocument(ctx, p.Fallback)
	}
	units := append(doc.units(), snapshotUnit(p.Snapshot))
	for _, facts := range doc.Layers {
		if key := facts.Origin.Key; key != "" {
			units = append(units, object{repo.Derived, key}.unit())
		}
	}
	return units, unlessMissing(err)
}
