package snapshot

import (
	"context"
	"maps"
	"slices"

	"agentenv/repo"
)

// Usage is what the repository stores, by kind and by why it is there.
type Usage struct {
	Repository string               `json:"repository"`
	Kinds      map[repo.Kind]Amount `json:"kinds"`
	Named      Amount               `json:"named"` // by a template, a snapshot or an image
	Held       Amount               `json:"held"`  // by nodes alone, for their sandboxes and builds
	Garbage    Amount               `json:"garbage"`
	Nodes      []NodeUsage          `json:"nodes"`
}

// NodeUsage is a node, and its part of Usage.Held. Others may hold the same.
type NodeUsage struct {
	Node
	Self bool   `json:"self"`
	Held Amount `json:"held"`
}

// Usage reads every name and pin. What changes meanwhile may be counted either way.
func (s *Store) Usage(ctx context.Context) (Usage, error) {
	usage := Usage{Repository: s.repo.String(), Kinds: map[repo.Kind]Amount{}}
	found, err := s.survey(ctx)
	if err != nil {
		return usage, err
	}
	held := map[unit][]int64{}
	for _, o := range found.objects {
		amount := usage.Kinds[o.kind]
		amount.add(o.size)
		usage.Kinds[o.kind] = amount
		switch u := o.unit(); {
		case found.named[u]:
			usage.Named.add(o.size)
		case found.pinned[u]:
			usage.Held.add(o.size)
			held[u] = append(held[u], o.size)
		default:
			usage.Garbage.add(o.size)
		}
	}
	announced, err := s.repo.List(ctx, repo.Nodes, "")
	if err != nil {
		return usage, err
	}
	ids := slices.Collect(maps.Keys(found.pinsOf))
	for _, e := range announced {
		ids = append(ids, e.Name)
	}
	slices.Sort(ids)
	for _, id := range slices.Compact(ids) {
		node := storedNode{Node: Node{ID: id}}
		if err := read(ctx, s.repo, repo.Nodes, id, &node); unlessMissing(err) != nil {
			return usage, err
		}
		u := NodeUsage{Node: node.Node, Self: id == s.node}
		for _, pinned := range found.pinsOf[id] {
			for _, size := range held[pinned] {
				u.Held.add(size)
			}
		}
		usage.Nodes = append(usage.Nodes, u)
	}
	return usage, nil
}
