package lineage

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"
)

func step(node int, kind Kind, id string) Step {
	return Step{Node: strconv.Itoa(node), Kind: kind, ID: id, CreatedAt: time.Unix(int64(node), 0)}
}

func wantTree(t *testing.T, tree Tree, want ...string) {
	t.Helper()
	var got []string
	for _, n := range tree {
		got = append(got, fmt.Sprintf("%s>%s %s %s", n.Parent, n.Node, n.ID, n.State))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got %q, want %q", got, want)
	}
}

func TestStatesAndSelection(t *testing.T) {
	base := Path{step(1, Template, "base")}
	a := base.Then(step(2, Created, "a"))
	replaced, named := a.Then(step(3, Snapshot, "s")), a.Then(step(4, Snapshot, "s"))
	dead := Path{step(0, Image, "debian")}.Then(step(5, Created, "dead"))
	tree := Merge([]Member{
		{dead.Then(step(7, Fork, "orphan")), "paused"},
		{named, Kept},
		{replaced.Then(step(6, Rollback, "a")), "running"},
		{base, Kept},
		{nil, "lost"},
	})
	wantTree(t, tree, ">0 debian ", "0>5 dead gone", "5>7 orphan paused",
		">1 base kept", "1>2 a rolledBack", "2>3 s gone", "3>6 a running", "2>4 s kept")
	wantTree(t, tree.Around(func(n Node) bool { return n.Node == "3" }), ">1 base kept", "1>2 a rolledBack", "2>3 s gone", "3>6 a running")
	wantTree(t, tree.Around(func(Node) bool { return false }))
}

// However deep a family is and whichever of it have died, each node is under a true ancestor, at its true depth.
func TestDeepFamilies(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		paths, parents := []Path{{step(0, Template, "base")}}, map[string]string{}
		var members []Member
		for i := 1; i < 600; i++ {
			from := paths[max(0, i-1-random.IntN(4))]
			path := from.Then(step(i, Fork, strconv.Itoa(i)))
			paths, parents[strconv.Itoa(i)] = append(paths, path), from[len(from)-1].Node
			if len(path) > maxSteps {
				t.Fatalf("seed %d: a path has %d steps", seed, len(path))
			}
			if random.IntN(60) == 0 || i == 599 {
				members = append(members, Member{path, "running"})
			}
		}
		seen, running := map[string]bool{"": true}, 0
		for _, n := range Merge(members) {
			want := parents[n.Node]
			for range n.Skipped {
				want = parents[want]
			}
			if n.Parent != want || !seen[n.Parent] || seen[n.Node] {
				t.Fatalf("seed %d: %+v should come once, after its parent %q", seed, n, want)
			}
			if seen[n.Node] = true; n.State == "running" {
				running++
			}
		}
		if running != len(members) {
			t.Fatalf("seed %d: the tree has %d of %d members", seed, running, len(members))
		}
	}
}
