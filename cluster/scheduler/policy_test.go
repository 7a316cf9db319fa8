package scheduler

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
	"agentenv/vmm"
)

const gib = 1 << 30

var (
	epoch = time.Unix(1e9, 0)

	older = vmm.Abilities{Releases: map[string][]string{"firecracker": {"1.15.0"}}, CPU: "avx2"}
	newer = vmm.Abilities{Releases: map[string][]string{"firecracker": {"1.15.0", "1.16.1"}}, CPU: "avx2 avx512f"}
	// Only newer meets these.
	newRelease = vmm.Needs{VMM: "firecracker", Version: "1.16.1", CPU: "avx2"}
	newCPU     = vmm.Needs{VMM: "firecracker", Version: "1.15.0", CPU: "avx2 avx512f"}
)

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

// idle is the report of a node that has room for 100 starts.
func idle() cluster.Report {
	return cluster.Report{MemoryBytes: 100 * gib, FreeBytes: 100 * gib, StartBytes: gib, CPUs: 64, IdleCPUs: 64, Holdings: &cluster.Holdings{Abilities: older}}
}

func listed(id string) directory.Node { return directory.Node{Peer: link.Peer{ID: id}} }

func (f *fleet) join(id string, change func(*cluster.Report)) {
	r := idle()
	if change != nil {
		change(&r)
	}
	f.set(listed(id))
	f.asking(id)
	f.reported(id, r, epoch)
}

func fleetOf(nodes int) *fleet {
	f := newFleet(1)
	for i := range nodes {
		f.join(fmt.Sprint("n", i), nil)
	}
	return f
}

// spread makes a request several times, and counts each node's sandboxes.
func (f *fleet) spread(request cluster.PlaceRequest, times int) map[string]int {
	counts := map[string]int{}
	for range times {
		placement, _ := f.place(request, epoch)
		for _, share := range placement.Shares {
			counts[share.Node] += share.Count
		}
	}
	return counts
}

func TestWhichOfTwoNodesIsChosen(t *testing.T) {
	const source = 7
	cached := func(r *cluster.Report) { r.Holdings.Cached = []cluster.Source{source} }
	for name, c := range map[string]struct {
		better, worse func(*cluster.Report)
		why           reason
	}{
		"more memory":  {nil, func(r *cluster.Report) { r.FreeBytes = 80 * gib }, cold},
		"more CPU":     {nil, func(r *cluster.Report) { r.IdleCPUs = 40 }, cold},
		"fewer guests": {nil, func(r *cluster.Report) { r.Running = 10 }, cold},
		"cached":       {func(r *cluster.Report) { cached(r); r.FreeBytes = 85 * gib }, nil, inCache},
		"warm":         {func(r *cluster.Report) { cached(r); r.Holdings.Warm = r.Holdings.Cached }, cached, warm},
		"far emptier":  {nil, func(r *cluster.Report) { cached(r); r.FreeBytes = 40 * gib }, cold},
		"any room":     {func(r *cluster.Report) { r.FreeBytes, r.IdleCPUs = gib, 0 }, func(r *cluster.Report) { cached(r); r.FreeBytes = gib - 1 }, cold},
		"not draining": {func(r *cluster.Report) { r.FreeBytes = 0 }, func(r *cluster.Report) { r.Draining = true }, full},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(8) {
				f := newFleet(seed)
				f.join("better", c.better)
				f.join("worse", c.worse)
				placement, why := f.place(cluster.PlaceRequest{Source: source}, epoch)
				equal(t, placement.Shares, []cluster.Share{{Node: "better", Count: 1}})
				equal(t, why, c.why)
			}
		})
	}
}

func TestABurstBetweenReportsOverfillsNoNode(t *testing.T) {
	counts := fleetOf(20).spread(cluster.PlaceRequest{Source: 7}, 2000)
	equal(t, slices.Compact(slices.Collect(maps.Values(counts))), []int{100})
}

func TestAPlacementCountsUntilAReportThatWasAskedForAfterIt(t *testing.T) {
	f := fleetOf(1)
	f.spread(cluster.PlaceRequest{}, 30)
	f.asking("n0")
	f.spread(cluster.PlaceRequest{}, 5)
	f.missed("n0")
	f.asking("n0")
	equal(t, f.nodes["n0"].room(), 65)

	f.reported("n0", idle(), epoch)
	f.spread(cluster.PlaceRequest{}, 10)
	f.asking("n0")
	f.spread(cluster.PlaceRequest{}, 3)
	r := idle()
	r.FreeBytes = 90 * gib
	f.reported("n0", r, epoch)
	equal(t, f.nodes["n0"].room(), 87)
}

func TestAFewOfOneSourceStayTogetherBeforeAnyReport(t *testing.T) {
	f := fleetOf(100)
	counts := f.spread(cluster.PlaceRequest{Source: 7}, 8)
	equal(t, len(counts), 1)

	// The node never reports the source, so its starts must have failed.
	for id := range counts {
		f.reported(id, idle(), epoch.Add(sentFor+time.Second))
	}
	equal(t, len(f.holders), 0)
}

func TestACountIsSpreadAsFarAsItNeeds(t *testing.T) {
	for count, want := range map[int]struct{ fewest, most, largest int }{8: {1, 1, 8}, 100: {3, 12, 35}, 1000: {20, 50, 50}, 5000: {50, 50, 100}, 6000: {50, 50, 200}} {
		placement, why := fleetOf(50).place(cluster.PlaceRequest{Source: 7, Count: count}, epoch)
		sum, largest, nodes := 0, 0, map[string]bool{}
		for _, share := range placement.Shares {
			sum, largest, nodes[share.Node] = sum+share.Count, max(largest, share.Count), true
		}
		if n := len(placement.Shares); sum != count || len(nodes) != n || n < want.fewest || n > want.most || largest > want.largest || (why == full) != (count > 5000) {
			t.Errorf("%d are placed as %v, %v", count, placement.Shares, why)
		}
	}
}

func TestOnlyANodeThatCanRestoreIsChosen(t *testing.T) {
	for _, needs := range []vmm.Needs{newRelease, newCPU} {
		f := fleetOf(200)
		f.spread(cluster.PlaceRequest{Source: 7}, 1)
		f.join("new", func(r *cluster.Report) { r.Holdings.Abilities, r.FreeBytes = newer, 10*gib })
		equal(t, f.spread(cluster.PlaceRequest{Source: 7, Needs: needs}, 20), map[string]int{"new": 20})
		equal(t, f.spread(cluster.PlaceRequest{Source: 7}, 20), map[string]int{"new": 20}) // from memory

		placement, _ := f.place(cluster.PlaceRequest{Source: 7}, epoch.Add(needsFor))
		if placement.Shares[0].Node == "new" {
			t.Error("a source's needs are never forgotten")
		}
		_, why := f.place(cluster.PlaceRequest{Needs: needs, Not: []string{"new"}}, epoch)
		equal(t, why, nowhere)
	}
}

func TestANodeThatIsNotHeardFromLeavesTheAnswerInDoubt(t *testing.T) {
	f := fleetOf(1)
	f.missed("n0")
	_, why := f.place(cluster.PlaceRequest{}, epoch)
	equal(t, why, unsure)

	down := listed("n0")
	down.DownSince = epoch
	f.set(down)
	_, why = f.place(cluster.PlaceRequest{}, epoch)
	equal(t, why, nowhere)

	f.reported("n0", idle(), epoch) // so it is only etcd that it cannot reach
	equal(t, f.spread(cluster.PlaceRequest{}, 1), map[string]int{"n0": 1})
	f.join("n1", func(r *cluster.Report) { r.FreeBytes = 10 * gib })
	equal(t, f.spread(cluster.PlaceRequest{}, 5), map[string]int{"n1": 5})
}

// Whatever has happened, a placement is whole if any node will do, and names no other. No node is overfilled while one has room.
func TestPlacementsAgreeWithAModel(t *testing.T) {
	type model struct {
		fit, answers bool
		abilities    vmm.Abilities
		room         int
	}
	for seed := range uint64(20) {
		f, nodes, random := newFleet(seed), map[string]*model{}, rand.New(rand.NewPCG(seed, 1))
		pick := func() string { return fmt.Sprint("n", random.IntN(12)) }
		source := func() cluster.Source { return cluster.Source(random.IntN(5)) }
		for step := range 2000 {
			now, id := epoch.Add(time.Duration(step)*time.Second), pick()
			switch m, event := nodes[id], random.IntN(12); {
			case m == nil:
				nodes[id] = &model{fit: true}
				f.set(listed(id))
			case event == 0:
				delete(nodes, id)
				f.remove(id)
			case event == 1:
				member := listed(id)
				member.Draining, member.Dead = random.IntN(3) == 0, random.IntN(3) == 0
				m.fit, m.answers = !member.Draining && !member.Dead, m.answers && !member.Dead
				f.set(member)
			case event == 2:
				m.answers = false
				f.missed(id)
			case event < 7:
				m.answers, m.abilities, m.room = true, []vmm.Abilities{older, newer}[random.IntN(2)], random.IntN(20)
				r := idle()
				r.FreeBytes, r.Holdings = int64(m.room)*gib, &cluster.Holdings{Abilities: m.abilities, Cached: []cluster.Source{1 + source(), 1 + source()}}
				f.asking(id)
				f.reported(id, r, now)
			default:
				request := cluster.PlaceRequest{Source: source(), Count: 1 + random.IntN(30), Not: []string{pick(), pick()}, Needs: newCPU}
				if random.IntN(2) == 0 {
					request.Needs.CPU = "avx2"
				}
				placement, _ := f.place(request, now)
				shares := map[string]int{}
				for _, share := range placement.Shares {
					shares[share.Node] += share.Count
				}
				want, got, spare, overfilled := 0, 0, false, false
				for id, m := range nodes {
					if m.fit && m.answers && m.abilities.Check(request.Needs) == nil && !slices.Contains(request.Not, id) {
						want, got, m.room = request.Count, got+shares[id], m.room-shares[id]
						spare, overfilled = spare || m.room > 0, overfilled || m.room < 0 && shares[id] > 0
						delete(shares, id)
					}
				}
				if got != want || len(shares) > 0 || spare && overfilled {
					t.Fatalf("seed %d, step %d: %+v is placed as %v", seed, step, request, placement.Shares)
				}
			}
		}
		for id := range nodes {
			f.remove(id)
		}
		equal(t, []int{len(f.nodes), len(f.classes), len(f.holders), len(f.unheard)}, []int{0, 0, 0, 0})
	}
}
