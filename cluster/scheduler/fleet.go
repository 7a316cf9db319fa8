package scheduler

import (
	"encoding/json"
	"math/rand/v2"
	"slices"
	"time"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/vmm"
)

const (
	// A node counts as having a source for sentFor after it was last sent there, unless its reports say more.
	sentFor = time.Minute
	// Of each node, no more sources than these are kept.
	maxSent, maxReported = 256, 4096
	maxVerdicts          = 64
)

// fleet is what one scheduler knows of the nodes, arranged so that it can be sampled. It does no I/O and reads
// no clock. It is not safe for concurrent use.
type fleet struct {
	// copies is the number of schedulers, each of which is taken to place as much as this one.
	copies int

	random  *rand.Rand
	nodes   map[string]*node
	classes []*class
	// unheard are the nodes that the directory vouches for and their reports do not.
	unheard pool
	holders map[cluster.Source][]*node
	needs   map[cluster.Source]remembered
	sample  []*node // scratch
}

// newFleet returns an empty one, whose choices follow from the seed.
func newFleet(seed uint64) *fleet {
	return &fleet{
		copies: 1, random: rand.New(rand.NewPCG(seed, 0)),
		nodes: map[string]*node{}, holders: map[cluster.Source][]*node{}, needs: map[cluster.Source]remembered{},
	}
}

type node struct {
	directory.Node
	report    cluster.Report // without its Holdings
	answering bool
	// placed are the sandboxes that its report does not count, and asked those of them that the next will.
	placed, asked int

	class *class // nil until it has reported
	holds map[cluster.Source]holding
	sent  []cluster.Source // those that it holds only for having been sent them, oldest first

	pool  *pool
	index int // in pool
}

type holding struct {
	nearness reason
	sentAt   time.Time
}

// room is how many more starts fit its memory.
func (n *node) room() int {
	return max(0, int(n.report.FreeBytes/max(n.report.StartBytes, 1<<20))-n.placed)
}

// class is the nodes that have the same abilities.
type class struct {
	key       string
	abilities vmm.Abilities
	members   int
	// Those in reserve are short of memory, or out of touch with etcd.
	roomy, reserve pool
	verdicts       map[vmm.Needs]bool
}

func (c *class) meets(needs vmm.Needs) bool {
	if needs.VMM == "" {
		return true
	}
	met, known := c.verdicts[needs]
	if !known {
		if len(c.verdicts) >= maxVerdicts {
			clear(c.verdicts)
		}
		met = c.abilities.Check(needs) == nil
		c.verdicts[needs] = met
	}
	return met
}

// pool is a set of nodes, in no order. A node is in at most one.
type pool []*node

func (n *node) moveTo(to *pool) {
	if n.pool == to {
		return
	}
	if from := n.pool; from != nil {
		end := len(*from) - 1
		last := (*from)[end]
		(*from)[n.index], last.index = last, n.index
		*from = slices.Delete(*from, end, end+1)
	}
	if n.pool = to; to != nil {
		n.index, *to = len(*to), append(*to, n)
	}
}

// file puts a node in the pool where it now belongs.
func (f *fleet) file(n *node) {
	switch heard := n.answering && n.class != nil && !n.report.Draining; {
	case n.Draining || n.Dead || !heard && !n.Alive():
		n.moveTo(nil)
	case !heard:
		n.moveTo(&f.unheard)
	case n.room() > 0 && n.Alive():
		n.moveTo(&n.class.roomy)
	default:
		n.moveTo(&n.class.reserve)
	}
}

// set adds a node, or takes what the directory now says of it. The other methods are for one that has been added.
func (f *fleet) set(member directory.Node) {
	n := f.nodes[member.ID]
	if n == nil {
		n = &node{holds: map[cluster.Source]holding{}}
		f.nodes[member.ID] = n
	}
	n.Node = member
	n.answering = n.answering && !n.Dead
	f.file(n)
}

// remove forgets a node.
func (f *fleet) remove(id string) {
	n := f.nodes[id]
	n.moveTo(nil)
	f.leaveClass(n)
	for source := range n.holds {
		f.drop(n, source)
	}
	delete(f.nodes, id)
}

// asking says that a node is about to be asked for a report, which will count all that has been placed so far.
func (f *fleet) asking(id string) {
	n := f.nodes[id]
	n.asked = n.placed
}

// missed says that it gave none.
func (f *fleet) missed(id string) {
	n := f.nodes[id]
	n.answering = false
	f.file(n)
}

// reported takes its report.
func (f *fleet) reported(id string, report cluster.Report, now time.Time) {
	n := f.nodes[id]
	if h := report.Holdings; h != nil {
		f.setClass(n, h.Abilities)
		f.setHoldings(n, h)
	}
	report.Holdings, report.Used = nil, nil
	n.report, n.answering = report, true
	n.placed, n.asked = n.placed-n.asked, 0
	n.sent = slices.DeleteFunc(n.sent, func(source cluster.Source) bool {
		if h := n.holds[source]; h.nearness == sent && now.Sub(h.sentAt) > sentFor {
			f.drop(n, source)
		}
		return n.holds[source].nearness != sent
	})
	f.file(n)
}

func (f *fleet) setClass(n *node, abilities vmm.Abilities) {
	key, _ := json.Marshal(abilities) // strings always encode
	if n.class != nil && n.class.key == string(key) {
		return
	}
	n.moveTo(nil)
	f.leaveClass(n)
	i := slices.IndexFunc(f.classes, func(c *class) bool { return c.key == string(key) })
	if i < 0 {
		i, f.classes = len(f.classes), append(f.classes, &class{key: string(key), abilities: abilities, verdicts: map[vmm.Needs]bool{}})
	}
	n.class = f.classes[i]
	n.class.members++
}

func (f *fleet) leaveClass(n *node) {
	if n.class != nil {
		n.class.members--
		f.classes = slices.DeleteFunc(f.classes, func(c *class) bool { return c.members == 0 })
	}
}

func (f *fleet) setHoldings(n *node, h *cluster.Holdings) {
	reported := make(map[cluster.Source]reason, min(len(h.Cached), maxReported))
	for _, source := range h.Cached[:min(len(h.Cached), maxReported)] {
		reported[source] = inCache
	}
	for _, source := range h.Warm[:min(len(h.Warm), maxReported)] {
		reported[source] = warm
	}
	for source, held := range n.holds {
		if held.nearness != sent && reported[source] == cold {
			f.drop(n, source)
		}
	}
	for source, nearness := range reported {
		f.hold(n, source, holding{nearness: nearness})
	}
}

// noteSent has the rest of a burst follow its first sandbox, before any report can show the source.
func (f *fleet) noteSent(n *node, source cluster.Source, now time.Time) {
	switch n.holds[source].nearness {
	case cold:
		if len(n.sent) == maxSent {
			f.unsend(n, n.sent[0])
		}
		n.sent = append(n.sent, source)
		fallthrough
	case sent:
		f.hold(n, source, holding{sent, now})
	}
}

func (f *fleet) unsend(n *node, source cluster.Source) {
	if n.holds[source].nearness == sent {
		f.drop(n, source)
		n.sent = slices.DeleteFunc(n.sent, func(s cluster.Source) bool { return s == source })
	}
}

func (f *fleet) hold(n *node, source cluster.Source, h holding) {
	if n.holds[source].nearness == cold {
		f.holders[source] = append(f.holders[source], n)
	}
	n.holds[source] = h
}

func (f *fleet) drop(n *node, source cluster.Source) {
	delete(n.holds, source)
	if f.holders[source] = slices.DeleteFunc(f.holders[source], func(other *node) bool { return other == n }); len(f.holders[source]) == 0 {
		delete(f.holders, source)
	}
}
