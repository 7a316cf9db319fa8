package snapshot

import (
	"bytes"
	"errors"
	"os"
	"testing"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/repo"
)

var newer = format.Mark(formatVersion + 1)

// supersede makes an object a later release's, and returns a check that it is still so.
func (n *node) supersede(kind repo.Kind, name string) (untouched func()) {
	_, err := n.repo.Put(n.t.Context(), kind, name, fsutil.Bytes(newer))
	must(n.t, err)
	return func() {
		n.t.Helper()
		if data, err := n.repo.Read(n.t.Context(), kind, name); !bytes.Equal(data, newer) {
			n.t.Errorf("%s/%s now holds %q, %v", kind, name, data, err)
		}
	}
}

func TestNewerObjectsAreRefusedAndKept(t *testing.T) {
	collect := func(n *node) error { _, err := n.Collect(n.t.Context(), false); return err }
	resolve := func(n *node) error { _, err := n.peer().resolve("a"); return err }
	reopen := func(n *node) error { _, err := Open(n.cfg); return err }
	rename := func(n *node) error {
		_, err := n.shelf.Update("a", nil, func(t *tag) error { *t = tag{}; return nil })
		return err
	}
	claim := func(n *node) error { _, err := n.Claim(n.t.Context(), "work"); return err }
	for _, c := range []struct {
		kind repo.Kind
		name string // ID is the snapshot's, and NODE the node's
		uses []func(*node) error
	}{
		{"meta", "format", []func(*node) error{collect}},
		{repo.Manifests, "${ID}.json", []func(*node) error{resolve, collect}},
		{repo.Templates, "a.json", []func(*node) error{resolve, rename, collect}},
		{repo.Images, "a.json", []func(*node) error{collect}},
		{repo.Blanks, "a.json", []func(*node) error{collect}},
		{repo.Pins, "${NODE}.a", []func(*node) error{reopen, collect}},
		{repo.Nodes, "${NODE}", []func(*node) error{reopen, func(n *node) error { return n.announce(n.t.Context(), true) }}},
		{repo.Collectors, "other.a.1", []func(*node) error{resolve}},
		{repo.Claims, "work", []func(*node) error{claim}},
	} {
		t.Run(string(c.kind), func(t *testing.T) {
			n := newNode(t)
			snap := n.addDurable(nil)
			n.name("a", snap)
			untouched := n.supersede(c.kind, os.Expand(c.name, func(key string) string { return map[string]string{"ID": snap.ID, "NODE": n.node}[key] }))
			for i, use := range c.uses {
				if err := use(n); !errors.Is(err, format.ErrNewer) {
					t.Errorf("use %d: got %v", i, err)
				}
			}
			untouched()
			must(t, n.whole(snap))
		})
	}
}

func TestNewerStagedManifestsAndNotesAreRefused(t *testing.T) {
	n := newNode(t)
	path := n.stagedPath("a")
	must(t, os.WriteFile(path, newer, 0o600))
	_, opening := Open(n.cfg)
	_, inheriting := n.Inherit(newer, nil)
	if data, _ := os.ReadFile(path); !errors.Is(opening, format.ErrNewer) || !errors.Is(inheriting, format.ErrNewer) || !bytes.Equal(data, newer) {
		t.Fatalf("got %v and %v, and the file holds %q", opening, inheriting, data)
	}
}

func TestANewerDerivationIsPassedOver(t *testing.T) {
	derive := func(n *node, name string) {
		kept, err := n.wantRuns(1, "step").Keep()
		must(t, errors.Join(err, kept.Durability.Wait(t.Context())))
		n.name(name, kept)
	}
	n := newNode(t)
	derive(n, "a")
	untouched := n.supersede(repo.Derived, n.list(repo.Derived)[0])
	derive(n.peer(), "b")
	untouched()
}
