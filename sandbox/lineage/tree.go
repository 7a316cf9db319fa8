package lineage

import (
	"cmp"
	"slices"
)

// The states of what is not a sandbox as it is now.
const (
	// Kept is a template or a snapshot that exists.
	Kept = "kept"
	// RolledBack is where a sandbox that still exists was before a rollback.
	RolledBack = "rolledBack"
	// Gone is an ancestor that was deleted or replaced.
	Gone = "gone"
)

// Member is something that exists.
type Member struct {
	Path  Path
	State string
}

// Node is a step in its place.
type Node struct {
	Step
	// Parent is empty for a root.
	Parent string `json:"parent,omitempty"`
	// State is empty for an image.
	State string `json:"state,omitempty"`
}

// Tree has each node straight before its descendants, and siblings oldest first.
type Tree []Node

// Merge returns the tree of members and their ancestors.
func Merge(members []Member) Tree {
	nodes, exists := map[string]Node{}, map[string]bool{}
	for _, m := range members {
		parent := ""
		for _, step := range m.Path {
			// One path may remember what another has skipped.
			if known, ok := nodes[step.Node]; !ok || step.Skipped < known.Skipped {
				nodes[step.Node] = Node{Step: step, Parent: parent}
			}
			parent = step.Node
		}
	}
	for _, m := range members {
		if len(m.Path) > 0 {
			last := m.Path[len(m.Path)-1]
			n := nodes[last.Node]
			n.ID, n.State = last.ID, m.State
			nodes[last.Node], exists[last.ID] = n, true
		}
	}
	return arrange(nodes, exists)
}

// Join returns the tree of all the members of some trees, as of several servers.
func Join(trees ...Tree) Tree {
	nodes, exists := map[string]Node{}, map[string]bool{}
	for _, n := range slices.Concat(trees...) {
		known, ok := nodes[n.Node]
		if !ok || n.Skipped < known.Skipped {
			nodes[n.Node] = Node{Step: n.Step, Parent: n.Parent}
		}
	}
	for _, n := range slices.Concat(trees...) {
		if n.State != "" && n.State != Gone && n.State != RolledBack {
			member := nodes[n.Node]
			member.ID, member.State = n.ID, n.State
			nodes[n.Node], exists[n.ID] = member, true
		}
	}
	return arrange(nodes, exists)
}

// arrange gives the ancestors their states, and puts all in order. exists has the members' ids.
func arrange(nodes map[string]Node, exists map[string]bool) Tree {
	children := map[string][]Node{}
	for _, n := range nodes {
		switch {
		case n.State != "" || n.Kind == Image:
		case exists[n.ID] && n.Kind != Template && n.Kind != Snapshot:
			n.State = RolledBack
		default:
			n.State = Gone
		}
		children[n.Parent] = append(children[n.Parent], n)
	}
	return Tree{}.withDescendants("", children)
}

func (t Tree) withDescendants(parent string, children map[string][]Node) Tree {
	siblings := children[parent]
	delete(children, parent)
	slices.SortFunc(siblings, func(a, b Node) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.Node, b.Node))
	})
	for _, n := range siblings {
		t = append(t, n).withDescendants(n.Node, children)
	}
	return t
}

// Around returns the nodes that match, with their ancestors and their descendants.
func (t Tree) Around(match func(Node) bool) Tree {
	below, above := map[string]bool{}, map[string]bool{}
	for _, n := range t {
		below[n.Node] = below[n.Parent] || match(n)
	}
	for _, n := range slices.Backward(t) {
		if below[n.Node] || above[n.Node] {
			above[n.Parent] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(t), func(n Node) bool { return !below[n.Node] && !above[n.Node] })
}
