package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"agentenv/repo"
)

// Scope says what to verify.
type Scope struct {
	// Owners are this node's snapshots that have no name, such as paused sandboxes, by what people know them as.
	Owners map[string]string
	// Only, if set, chooses among those and the titles of records. Otherwise all that any node holds is verified too.
	Only []Choice
}

// Choice is something that a user asked to have verified.
type Choice struct {
	Name    string
	Matches func(title string) bool
}

// ErrNoMatch means that a Choice matches nothing.
var ErrNoMatch = errors.New("no template, snapshot, image or paused sandbox has that name")

// Damage is an object that is not as it was written.
type Damage struct {
	Object  string   `json:"object"`
	Problem string   `json:"problem"`
	Harms   []string `json:"harms"`
}

// Verified is the outcome of Verify.
type Verified struct {
	Snapshots int      `json:"snapshots"`
	Read      Amount   `json:"read"`
	Streamed  int      `json:"streamed"` // snapshots with layers in a registry, which were not read
	Damage    []Damage `json:"damage"`
}

// user is one reason for a snapshot to be whole.
type user struct {
	title  string
	record object // if it is a name
}

type verifier struct {
	*Store
	mu     sync.Mutex
	users  map[string][]user // by snapshot id
	parts  map[object]*part
	damage map[object]*Damage
	result Verified
}

type part struct {
	want      repo.Info
	snapshots []string
}

// Verify reads snapshots through in the repository, past the cache, and checks them
// against their manifests. Layers that stream from a registry are not read.
func (s *Store) Verify(ctx context.Context, scope Scope) (Verified, error) {
	v := &verifier{Store: s, users: map[string][]user{}, parts: map[object]*part{}, damage: map[object]*Damage{}}
	if err := v.findUsers(ctx, scope); err != nil {
		return Verified{}, err
	}
	if err := forEach(ctx, slices.Collect(maps.Keys(v.users)), func(id string) error { return v.checkManifest(ctx, id) }); err != nil {
		return Verified{}, err
	}
	readers := make(chan struct{}, 8) // each has a large buffer
	err := forEach(ctx, slices.Collect(maps.Keys(v.parts)), func(o object) error {
		readers <- struct{}{}
		defer func() { <-readers }()
		return v.checkPart(ctx, o)
	})
	v.result.Damage = []Damage{}
	for _, d := range v.damage {
		slices.Sort(d.Harms)
		v.result.Damage = append(v.result.Damage, Damage{d.Object, d.Problem, slices.Compact(d.Harms)})
	}
	slices.SortFunc(v.result.Damage, func(a, b Damage) int { return cmp.Compare(a.Object, b.Object) })
	return v.result, err
}

func (v *verifier) findUsers(ctx context.Context, scope Scope) error {
	matched := make([]bool, len(scope.Only))
	add := func(id string, u user) {
		v.mu.Lock()
		defer v.mu.Unlock()
		wanted := scope.Only == nil
		for i, choice := range scope.Only {
			if choice.Matches(u.title) {
				matched[i], wanted = true, true
			}
		}
		if wanted {
			v.users[id] = append(v.users[id], u)
		}
	}
	for title, id := range scope.Owners {
		add(id, user{title: title})
	}
	err := v.eachRecord(ctx, func(o object, record shelved, err error) error {
		if err != nil && scope.Only == nil {
			v.report(o, err, user{title: o.String()})
		}
		for _, p := range record.Pointers {
			add(p.Snapshot, user{record.Title, o})
		}
		return nil
	})
	if i := slices.Index(matched, false); i >= 0 && err == nil {
		return fmt.Errorf("%w: %.200q", ErrNoMatch, scope.Only[i].Name)
	}
	if err != nil || scope.Only != nil {
		return err
	}
	return readPins(ctx, v.repo, "", func(name string, units []unit) {
		node, _, _ := strings.Cut(name, ".")
		for _, u := range units {
			if id, is := strings.CutPrefix(string(u), string(snapshotUnit(""))); is && v.users[id] == nil {
				add(id, user{title: "what node " + node + " holds"})
			}
		}
	})
}

func (v *verifier) report(o object, problem error, harmed ...user) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if missing(problem) {
		problem = errors.New("it is missing")
	}
	for _, u := range harmed {
		if v.damage[o] == nil {
			v.damage[o] = &Damage{Object: o.String(), Problem: problem.Error()}
		}
		v.damage[o].Harms = append(v.damage[o].Harms, u.title)
	}
}

func (v *verifier) checkManifest(ctx context.Context, id string) error {
	snap := v.Get(id)
	defer snap.Release()
	if snap != nil && !snap.Durability.Durable() {
		return nil
	}
	doc, err := v.readDocument(ctx, id)
	if err != nil {
		harmed := v.users[id]
		if missing(err) && snap == nil {
			harmed = slices.DeleteFunc(slices.Clone(harmed), func(u user) bool { return !v.stillNames(ctx, u.record, id) })
		}
		v.report(object{repo.Manifests, manifestName(id)}, err, harmed...)
		return ctx.Err()
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.result.Snapshots++
	if slices.ContainsFunc(doc.Disk, func(name string) bool { return doc.Layers[name].Foreign() }) {
		v.result.Streamed++
	}
	for _, o := range doc.objects()[1:] {
		if v.parts[o] == nil {
			v.parts[o] = &part{want: doc.State}
			if o.kind == repo.Layers {
				v.parts[o].want = doc.Layers[o.name].Info
			}
		}
		v.parts[o].snapshots = append(v.parts[o].snapshots, id)
	}
	return nil
}

// stillNames reports whether a record has a snapshot that should have arrived by now.
func (v *verifier) stillNames(ctx context.Context, o object, id string) bool {
	var record shelved
	return o != (object{}) && read(ctx, v.repo, o.kind, o.name, &record) == nil && record.names(id) && !record.awaits(id, v.node)
}

func (v *verifier) checkPart(ctx context.Context, o object) error {
	want := v.parts[o].want
	got, err := v.repo.Digest(ctx, o.kind, o.name)
	switch {
	case err != nil:
	case got.Size != want.Size:
		err = fmt.Errorf("it has %d bytes, not %d", got.Size, want.Size)
	case got != want:
		err = errors.New("its checksum is wrong")
	}
	v.mu.Lock()
	v.result.Read.add(got.Size)
	v.mu.Unlock()
	if err == nil {
		return nil
	}
	for _, id := range v.parts[o].snapshots {
		if _, gone := v.repo.Stat(ctx, repo.Manifests, manifestName(id)); !missing(gone) { // or it was deleted meanwhile
			v.report(o, err, v.users[id]...)
		}
	}
	return ctx.Err()
}
