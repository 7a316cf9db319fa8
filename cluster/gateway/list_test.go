package gateway

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/cluster"
	"agentenv/internal/e2b"
	"agentenv/internal/testenv"
	"agentenv/sandbox/lineage"
)

type entry struct {
	ID        string    `json:"sandboxID"`
	StartedAt time.Time `json:"startedAt"`
	Note      string    `json:"note,omitempty"`
}

func at(nanos int64) time.Time { return time.Unix(1_900_000_000, nanos).UTC() }

func (e entry) compare(o entry) int {
	return cmp.Or(e.StartedAt.Compare(o.StartedAt), cmp.Compare(e.ID, o.ID))
}

// lists pages as a node does, and adds to sent how many it gives.
func lists(entries []entry, sent *atomic.Int64) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		sign := map[bool]int{true: 1, false: -1}[req.FormValue("order") == "asc"]
		page := slices.SortedFunc(slices.Values(entries), func(a, b entry) int { return sign * a.compare(b) })
		if token := req.FormValue("nextToken"); token != "" {
			text, id, _ := strings.Cut(token, ".")
			nanos, err := strconv.ParseInt(text, 10, 64)
			if err != nil {
				refusing(400, "a bad token")(w, req)
				return
			}
			page = slices.DeleteFunc(page, func(e entry) bool { return sign*e.compare(entry{ID: id, StartedAt: time.Unix(0, nanos)}) <= 0 })
		}
		if limit, _ := strconv.Atoi(cmp.Or(req.FormValue("limit"), "100")); req.URL.Path == "/v2/sandboxes" && len(page) > limit {
			page = page[:limit]
			w.Header().Set(headerNext, fmt.Sprint(page[limit-1].StartedAt.UnixNano(), ".", page[limit-1].ID))
		}
		sent.Add(int64(len(page)))
		w.Header().Set(headerTotal, strconv.Itoa(len(entries)))
		say(w, 200, append([]entry{}, page...))
	}
}

func (n *fake) holds(entries ...entry) {
	for _, route := range []string{"GET /sandboxes", "GET /v2/sandboxes"} {
		n.on(route, lists(entries, new(atomic.Int64)))
	}
}

func (a answer) entries(t testing.TB) (entries []entry) {
	t.Helper()
	must(t, json.Unmarshal([]byte(a.is(t, 200).body), &entries))
	return entries
}

func TestPagesAreThoseOfOneNodeThatHadThemAll(t *testing.T) {
	r, random := newRig(t, 7), rand.New(rand.NewPCG(1, 2))
	one := r.listen("reference")
	for round := range 12 {
		var all []entry
		for i, n := range r.nodes {
			var entries []entry
			for range random.IntN(1 + round*round/2) {
				nanos := random.Int64N(200) // so that many tie
				if round%2 == 0 {
					nanos += int64(i) * 150 // so that a page is mostly one node's
				}
				entries = append(entries, entry{fmt.Sprintf("%s%016x", cluster.Tag(n.ID), random.Uint64()), at(nanos * 1e7), "kept"})
			}
			n.holds(entries...)
			all = append(all, entries...)
		}
		one.holds(all...)
		first := []string{"/v2/sandboxes?state=running", "/v2/sandboxes?order=asc&limit=7", "/v2/sandboxes?limit=30", "/v2/sandboxes?limit=1"}[round/2%4]
		for _, uri := range []string{"/sandboxes?", first} {
			for token, more := "", true; more; more = token != "" {
				want := httptest.NewRecorder()
				one.ServeHTTP(want, httptest.NewRequest("GET", uri+"&nextToken="+token, nil))
				got := r.ask("GET "+uri+"&nextToken="+token, "").is(t, 200)
				equal(t, got.body+"\n", want.Body.String())
				token = got.header.Get(headerNext)
				equal(t, token, want.Header().Get(headerNext))
				if uri == first {
					equal(t, got.header.Get(headerTotal), strconv.Itoa(len(all)))
				}
			}
		}
	}
}

func TestAPageDoesNotCostAPageFromEveryNode(t *testing.T) {
	r := newRig(t, 2*width)
	var sent, asking, most atomic.Int64
	for i, n := range r.nodes {
		entries := make([]entry, 150)
		for j := range entries {
			entries[j] = entry{ID: cluster.NewID(n.ID), StartedAt: at(int64(j*len(r.nodes) + i))}
		}
		n.on("GET /v2/sandboxes", func(w http.ResponseWriter, req *http.Request) {
			for now := asking.Add(1); most.Load() < now; {
				most.Store(now)
			}
			time.Sleep(20 * time.Millisecond)
			asking.Add(-1)
			lists(entries, &sent)(w, req)
		})
	}
	equal(t, len(r.ask("GET /v2/sandboxes", "").entries(t)), maxPage)
	if sent.Load() > int64(5*len(r.nodes)) || most.Load() > width {
		t.Fatalf("the nodes sent %d sandboxes, and %d were asked at once", sent.Load(), most.Load())
	}
}

func TestANodeThatIsDownIsNamedAndTheRestAreListed(t *testing.T) {
	r := newRig(t, 6)
	for _, n := range r.nodes {
		n.holds(entry{ID: cluster.NewID(n.ID), StartedAt: at(0)})
	}
	crashed, failing, garbled, dead, cutOff := r.nodes[0], r.nodes[1], r.nodes[2], r.nodes[3], r.nodes[4]
	crashed.crash()
	dead.declareDead()
	cutOff.cutOff()
	for _, route := range []string{"GET /sandboxes", "GET /v2/sandboxes"} {
		failing.on(route, refusing(500, "broken"))
		garbled.on(route, saying(200, "no list"))
		a := r.ask(route, "")
		equal(t, len(a.entries(t)), 2)
		equal(t, a.header.Get(e2b.HeaderUnreachable), nameSome([]string{crashed.ID, failing.ID, garbled.ID}, 3))
	}
	if a := r.ask("GET /v2/sandboxes?state=lost", ""); !strings.Contains(a.header.Get(e2b.HeaderUnreachable), dead.ID) || a.header.Get(headerTotal) != "" {
		t.Fatal(a.header)
	}
	r.ask("GET /v2/sandboxes?nextToken=x.y", "").is(t, 400, "a bad token")
	r.ask("GET /v2/sandboxes", "", headerKey, "wrong").is(t, 401)
	cutOff.crash()
	r.nodes[5].crash()
	r.ask("GET /v2/sandboxes", "").is(t, 503, "every node is unreachable")
	equal(t, nameSome([]string{"c", "a", "b", "d", "a"}, 2), "a,b,+2")
}

func TestANodeThatHangsDoesNotHangTheList(t *testing.T) {
	defer func(was time.Duration) { askTimeout = was }(askTimeout)
	askTimeout = 2 * time.Second
	r := newRig(t, 2)
	r.nodes[0].holds(entry{ID: "a", StartedAt: at(0)})
	r.nodes[1].on("GET /v2/sandboxes", func(_ http.ResponseWriter, req *http.Request) { <-req.Context().Done() })
	testenv.Eventually(t, func() error { // on a busy machine the other may be late too
		if a := r.ask("GET /v2/sandboxes", ""); a.status != 200 || a.header.Get(e2b.HeaderUnreachable) != r.nodes[1].ID {
			return fmt.Errorf("got %+v", a)
		}
		return nil
	})
}

func TestASandboxInMidMoveIsListedOnce(t *testing.T) {
	r := newRig(t, 2)
	from, to := r.nodes[0], r.nodes[1]
	id := from.offer()
	old, arrived := entry{id, at(1), "old"}, entry{id, at(2), "new"}
	check := func(want string) {
		t.Helper()
		for _, route := range []string{"GET /sandboxes", "GET /v2/sandboxes"} {
			var notes []string
			for _, e := range r.ask(route, "").entries(t) {
				notes = append(notes, e.Note)
			}
			equal(t, strings.Join(notes, " "), want)
		}
	}
	from.holds(old)
	to.holds(arrived)
	check("old")
	must(t, to.take(from.ID, id))
	r.awaitOwner(id, to)
	check("new")

	// It is not missed for leaving one node after the other was asked.
	from.drain()
	to.holds()
	for _, route := range []string{"GET /sandboxes", "GET /v2/sandboxes"} {
		from.on(route, func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(50 * time.Millisecond)
			to.on(route, lists([]entry{arrived}, new(atomic.Int64)))
			say(w, 200, []entry{})
		})
	}
	check("new")

	// Nor does it live on in a node that has not heard.
	from.cutOff()
	from.holds(old)
	to.holds()
	check("")
}

// The owner's copy is further down than the other, so that the page comes to need more of a node that had seemed done with.
func TestAPageIsFilledAgainWhenASandboxMovesOffIt(t *testing.T) {
	r := newRig(t, 12) // so that each is first asked for 7 of the 20
	series := func(n *fake, from int64, count int) (entries []entry) {
		for i := range int64(count) {
			entries = append(entries, entry{ID: cluster.NewID(n.ID), StartedAt: at(from + i)})
		}
		return entries
	}
	for _, n := range r.nodes {
		n.holds()
	}
	owner, other := r.nodes[0], r.nodes[1]
	early, others, resumed := series(owner, 0, 7), series(other, 200, 20), series(owner, 900, 14)
	owner.holds(slices.Concat(early, resumed)...)
	other.holds(others...)
	for i := range resumed {
		resumed[i].StartedAt = at(100)
	}
	r.nodes[2].holds(resumed[:7]...)
	r.nodes[3].holds(resumed[7:]...)
	got := r.ask("GET /v2/sandboxes?order=asc&limit=20", "").entries(t)
	equal(t, fmt.Sprint(got), fmt.Sprint(slices.Concat(early, others[:13])))
}

func TestMetricsComeFromTheSandboxesOwnNodes(t *testing.T) {
	r := newRig(t, 4)
	var ids []string
	for _, n := range r.nodes[:3] {
		id := cluster.NewID(n.ID)
		n.on("GET /sandboxes/metrics", saying(200, map[string]any{"sandboxes": map[string]string{id: n.ID}}))
		ids = append(ids, id)
	}
	r.nodes[2].crash()
	a := r.ask("GET /sandboxes/metrics?sandbox_ids=unknown,"+strings.Join(ids, ","), "").is(t, 200, r.nodes[0].ID, r.nodes[1].ID)
	equal(t, a.header.Get(e2b.HeaderUnreachable), r.nodes[2].ID)
	equal(t, r.allGot("GET /sandboxes/metrics"), 2)
}

func TestLineageCrossesNodes(t *testing.T) {
	r := newRig(t, 2)
	step := func(kind lineage.Kind, id string, nanos int64) lineage.Step {
		return lineage.Step{Node: fmt.Sprint(id, nanos), Kind: kind, ID: id, CreatedAt: at(nanos)}
	}
	base, otherBase := lineage.Path{step(lineage.Template, "default/base:default", 0)}, lineage.Path{step(lineage.Template, "default/base:default", 1)}
	parent := base.Then(step(lineage.Created, "parent", 2))
	snap := parent.Then(step(lineage.Snapshot, "default/snap:v1", 3))
	r.nodes[0].on("GET /lineage", saying(200, lineage.Merge([]lineage.Member{
		{Path: base, State: lineage.Kept}, {Path: snap, State: lineage.Kept}, {Path: parent, State: "running"},
	})))
	r.nodes[1].on("GET /lineage", saying(200, lineage.Merge([]lineage.Member{
		{Path: otherBase, State: lineage.Kept}, {Path: snap, State: lineage.Kept},
		{Path: parent.Then(step(lineage.Fork, "child", 4)), State: "paused"}, {Path: otherBase.Then(step(lineage.Created, "other", 5)), State: "running"},
	})))
	r.onAll("GET /templates/snap/tags", saying(200, []map[string]string{{"tag": "latest", "buildID": snap[2].Node}}))
	for query, want := range map[string]string{
		"":                "default/base:default kept, parent running, default/snap:v1 kept, child paused, other running",
		"?id=child":       "default/base:default kept, parent running, child paused",
		"?id=snap:latest": "default/base:default kept, parent running, default/snap:v1 kept",
	} {
		var tree lineage.Tree
		must(t, json.Unmarshal([]byte(r.ask("GET /lineage"+query, "").is(t, 200).body), &tree))
		var got []string
		for _, n := range tree {
			got = append(got, n.ID+" "+n.State)
		}
		equal(t, strings.Join(got, ", "), want)
	}
	r.ask("GET /lineage?id=nobody", "").is(t, 404)
	r.nodes[1].crash()
	r.ask("GET /lineage?id=child", "").is(t, 503, "unreachable")
}
