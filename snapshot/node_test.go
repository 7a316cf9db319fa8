package snapshot

import (
	"errors"
	"strings"
	"testing"
	"time"

	"agentenv/repo"
)

func TestARepositoryThatANodeHasLeftIsNotTakenForItsOwn(t *testing.T) {
	n := newNode(t)
	left := n.cfg.Repo
	moved, err := repo.Open(t.Context(), repo.Config{Dir: t.TempDir(), Owner: n.node})
	must(t, err)
	n.cfg.Repo = moved
	n.restart()
	n.layers.set(func() { n.layers.down = true })
	staged := n.add(nil)
	_ = n.Close() // it reports the capture

	wrong := n.cfg
	wrong.Repo = left
	if store, err := Open(wrong); err == nil || store.Known() || !strings.Contains(err.Error(), staged.ID) {
		t.Fatalf("got %v", err)
	}
	if n.open(); !n.Known() {
		t.Fatal("its own repository does not know it")
	}
}

func TestAForgottenNodeMakesNothingDurable(t *testing.T) {
	n := newNode(t)
	must(t, n.repo.Delete(t.Context(), repo.Nodes, n.node))
	n.announced.Store(new(time.Now().Add(-silentAfter)))
	snap := n.add(nil)
	if err := n.Close(); !errors.Is(err, errForgotten) || snap.Durability.Durable() || len(n.list(repo.Nodes)) > 0 {
		t.Fatalf("got %v", err)
	}
}
