package scheduler

import (
	"slices"
	"time"

	"agentenv/cluster"
	"agentenv/vmm"
)

// reason is what a placement's first node had of the source, or else why it is not as was wished.
type reason int

// The reasons.
const (
	cold reason = iota
	// sent means that the node has lately been given the source, and has yet to report it.
	sent
	inCache
	warm
	// full means that no node which would do has room.
	full
	// nowhere means that no node will do, and unsure that none will of those that have been heard from.
	nowhere
	unsure
	reasons
)

func (r reason) String() string {
	return [reasons]string{"cold", "sent", "cached", "warm", "full", "nowhere", "unsure"}[r]
}

// distance is added to a node's load. So it says how much busier than another a node may be, and still be chosen for what it has.
var distance = [...]float64{cold: 0.3, sent: 0.04, inCache: 0.03, warm: 0}

const (
	// A placement compares this many of the nodes that have the source, and this many of them all.
	holderSample, fleetSample = 8, 3
	// startCPUs is what a start is taken to use until the next report.
	startCPUs = 0.1
	// A count is dealt out in about this many parts, each of which makes its node dearer for the next.
	countParts = 64

	// A name can be built again, so what its snapshot needed is soon forgotten.
	needsFor = 30 * time.Second
	maxNeeds = 4096
)

// load is 0 for an empty node. Every scheduler sees the same reports, so each counts its own placements once for each
// copy: otherwise they would all fill the same gap.
func (n *node) load(copies int) float64 {
	r, placed, cpus := &n.report, float64(n.placed*copies), float64(max(n.report.CPUs, 1))
	memory := 1 - (float64(r.FreeBytes)-placed*float64(r.StartBytes))/float64(max(r.MemoryBytes, 1))
	busy := 1 - (r.IdleCPUs-placed*startCPUs)/cpus
	// Idle guests use next to nothing, but may wake. This spreads them while nodes are nearly empty, and then fades.
	guests := float64(r.Running) + placed
	return steep(memory) + steep(busy)/2 + guests/(guests+cpus)/2
}

// steep makes the last of a resource dearer than the first.
func steep(used float64) float64 {
	used = max(used, 0)
	return used + used*used*used*used
}

// place chooses nodes, and counts the sandboxes against them until they next report.
func (f *fleet) place(request cluster.PlaceRequest, now time.Time) (cluster.Placement, reason) {
	for _, id := range request.Not {
		if n := f.nodes[id]; n != nil {
			f.unsend(n, request.Source)
		}
	}
	if request.Needs.VMM != "" {
		f.remember(request.Source, request.Needs, now)
	} else if known, ok := f.needs[request.Source]; ok {
		if with := request; now.Before(known.until) {
			with.Needs = known.Needs
			if placement, why := f.share(with, now); len(placement.Shares) > 0 {
				return placement, why
			}
		}
		delete(f.needs, request.Source)
	}
	return f.share(request, now)
}

type remembered struct {
	vmm.Needs
	until time.Time
}

func (f *fleet) remember(source cluster.Source, needs vmm.Needs, now time.Time) {
	if source == 0 {
		return
	}
	for other := range f.needs {
		if len(f.needs) < maxNeeds {
			break
		}
		delete(f.needs, other)
	}
	f.needs[source] = remembered{needs, now.Add(needsFor)}
}

func (f *fleet) share(request cluster.PlaceRequest, now time.Time) (cluster.Placement, reason) {
	shares, why := []cluster.Share{}, nowhere
	part := max(1, request.Count/countParts)
	for left := max(request.Count, 1); left > 0; {
		count := min(left, part)
		n := f.choose(&request, count)
		if n == nil {
			break
		}
		if n.room() == 0 {
			why = full
		} else if count = min(count, n.room()); len(shares) == 0 {
			why = n.holds[request.Source].nearness
		}
		left -= count
		n.placed += count
		f.file(n)
		if request.Source != 0 {
			f.noteSent(n, request.Source, now)
		}
		if i := slices.IndexFunc(shares, func(s cluster.Share) bool { return s.Node == n.ID }); i >= 0 {
			shares[i].Count += count
		} else {
			shares = append(shares, cluster.Share{Node: n.ID, Count: count})
		}
	}
	if len(shares) == 0 && slices.ContainsFunc(f.unheard, func(n *node) bool { return n.suits(&request) }) {
		why = unsure
	}
	return cluster.Placement{Shares: shares, Unsure: why == unsure}, why
}

func (n *node) suits(request *cluster.PlaceRequest) bool {
	return (n.class == nil || n.class.meets(request.Needs)) && !slices.Contains(request.Not, n.ID)
}

// choose gives the node, of a sample, that has room for the most of the sandboxes, and among equals the cheapest.
func (f *fleet) choose(request *cluster.PlaceRequest, count int) (best *node) {
	f.sample = f.sample[:0]
	f.sampleHolders(request)
	f.sampleFleet(request, func(c *class) pool { return c.roomy })
	if len(f.sample) == 0 {
		f.sampleFleet(request, func(c *class) pool { return c.reserve })
	}
	var most int
	var least float64
	for _, n := range f.sample {
		fit, cost := min(n.room(), count), n.load(f.copies)+distance[n.holds[request.Source].nearness]
		if best == nil || fit > most || fit == most && cost < least {
			best, most, least = n, fit, cost
		}
	}
	return best
}

func (f *fleet) sampleHolders(request *cluster.PlaceRequest) {
	holders := f.holders[request.Source]
	for i := range f.draw(len(holders), holderSample) {
		if n := holders[i]; n.pool == &n.class.roomy && n.suits(request) {
			f.sample = append(f.sample, n)
		}
	}
}

// sampleFleet draws from one pool of each class that meets the needs. It finds a node if there is one.
func (f *fleet) sampleFleet(request *cluster.PlaceRequest, of func(*class) pool) {
	pools, total := make([]pool, 0, 8), 0
	for _, c := range f.classes {
		if c.meets(request.Needs) {
			pools, total = append(pools, of(c)), total+len(of(c))
		}
	}
	found := 0
	for i := range f.draw(total, fleetSample+len(request.Not)) {
		rest := pools
		for ; i >= len(rest[0]); rest = rest[1:] {
			i -= len(rest[0])
		}
		if n := rest[0][i]; n.suits(request) {
			f.sample = append(f.sample, n)
			if found++; found == fleetSample {
				return
			}
		}
	}
}

// draw yields up to count different numbers below n, evenly spaced from a random start by a random step.
func (f *fleet) draw(n, count int) func(yield func(int) bool) {
	return func(yield func(int) bool) {
		if n == 0 {
			return
		}
		count = min(count, n)
		first, step := f.random.IntN(n), 1+f.random.IntN(n/count)
		for i := 0; i < count && yield((first+i*step)%n); i++ {
		}
	}
}
