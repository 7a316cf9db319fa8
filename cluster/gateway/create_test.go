package gateway

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"agentenv/cluster"
	"agentenv/cluster/placer"
	"agentenv/sandbox"
	"agentenv/snapshot"
	"agentenv/vmm"
)

const createRoute = "POST /v2/sandboxes"

// short refuses while it may.
func short(id string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get(cluster.HeaderMayRefuse) != "" {
			refusing(503, "short of memory", cluster.HeaderRefused, "1")(w, req)
		} else {
			say(w, 201, "waited on "+id)
		}
	}
}

func TestACreateNamesItsSource(t *testing.T) {
	r := newRig(t, 1)
	_, asked := r.addScheduler()
	r.onAll(createRoute, func(w http.ResponseWriter, req *http.Request) { say(w, 201, req.Header.Get(cluster.HeaderSource)) })
	for i, c := range [][2]string{
		{`{"templateID":"base","metadata":{"a":"b"}}`, "base"},
		{"\ufeff" + `{"templateID":"base","metadata":{"aenv.image":"debian"}}`, "debian"},
		{`{"image":"alpine"}`, "alpine"},
		{`not JSON`, ""},
	} {
		source := cluster.SourceOf("research", c[1])
		r.ask(createRoute, c[0], headerKey, teamKey).is(t, 201, fmt.Sprintf(`"%x"`, uint64(source)))
		equal(t, asked()[i].Source, source)
	}
	r.ask(createRoute, "{}", headerKey, "wrong").is(t, 401)
	equal(t, len(asked()), 4)
}

func TestACreateTriesTheNextNode(t *testing.T) {
	r := newRig(t, 5)
	_, asked := r.addScheduler()
	needs := vmm.Needs{VMM: "firecracker"}
	encoded, _ := json.Marshal(needs)
	r.nodes[0].crash()
	r.nodes[1].on(createRoute, short(""))
	r.nodes[2].on(createRoute, refusing(503, "another VMM", cluster.HeaderRefused, "1", cluster.HeaderNeeds, string(encoded)))
	r.nodes[3].on(createRoute, refusing(503, sandbox.ErrClosed.Error()))
	r.nodes[4].on(createRoute, saying(201, "made"))
	r.ask(createRoute, "{}").is(t, 201, "made")
	equal(t, fmt.Sprint(asked()[2].Needs, asked()[4].Needs, len(asked()[4].Not)), fmt.Sprint(vmm.Needs{}, needs, 4))

	// With none left, the one that was only short of memory waits for some.
	r.nodes[4].crash()
	r.ask(createRoute, "{}").is(t, 201, "waited")
	r.nodes[1].crash()
	a := r.ask(createRoute, "{}").is(t, 503, "no node can take the sandbox")
	equal(t, a.header.Get(cluster.HeaderRefused), "")
}

func TestTheLastTryWaitsOnTheBestNode(t *testing.T) {
	r := newRig(t, placer.MaxTries+2)
	r.addScheduler()
	for _, n := range r.nodes {
		n.on(createRoute, short(n.ID))
	}
	r.ask(createRoute, "{}").is(t, 201, "waited on "+r.nodes[0].ID)
	equal(t, r.allGot(createRoute), placer.MaxTries)

	r.onAll(createRoute, refusing(503, "draining", cluster.HeaderRefused, "1"))
	r.ask(createRoute, "{}").is(t, 503, "said: draining")
	equal(t, r.allGot(createRoute), 2*placer.MaxTries)
}

func TestAFailedCreateIsNotPutToAnotherNode(t *testing.T) {
	r := newRig(t, 3)
	for i, status := range []int{400, 404, 429, 500, 503} {
		r.onAll(createRoute, refusing(status, "the node's own words"))
		r.ask(createRoute, `{"templateID":"mine"}`).is(t, status, "the node's own words")
		equal(t, r.allGot(createRoute), i+1)
	}
}

func TestACreateFollowsASnapshotThatIsNotYetDurable(t *testing.T) {
	r := newRig(t, 3)
	r.addScheduler()
	holder := r.nodes[2]
	route := "POST /sandboxes/" + cluster.NewID(holder.ID) + "/snapshots"
	holder.on(route, saying(201, map[string]any{"snapshotID": "default/step:default", "durable": false}))
	r.holders.life *= 100
	r.ask(route, "{}").is(t, 201)
	for _, ref := range []string{"default/step:default", "step"} {
		r.ask(createRoute, `{"templateID":"`+ref+`"}`).is(t, 200, holder.ID)
		r.ask("GET /snapshots/"+ref, "").is(t, 200, holder.ID)
	}
	r.ask(createRoute, `{"templateID":"step"}`, headerKey, teamKey).is(t, 200, r.nodes[0].ID)
	holder.on(createRoute, short(""))
	r.ask(createRoute, `{"templateID":"step"}`).is(t, 200, r.nodes[0].ID)
}

func TestASnapshotThatOneNodeAloneHasIsSearchedFor(t *testing.T) {
	for ref, others := range map[string]http.HandlerFunc{
		"abcdefghijklmnopqrst": refusing(404, "template not found"),
		"slow":                 refusing(503, snapshot.ErrNotYet.Error()),
	} {
		r := newRig(t, 4)
		r.addScheduler()
		holder, info, body := r.nodes[3], "GET /snapshots/"+ref, `{"templateID":"`+ref+`"}`
		r.onAll(createRoute, others)
		r.onAll(info, others)
		if a := r.ask(createRoute, body); a.status != 404 && a.status != 503 {
			t.Fatal(a)
		}
		holder.on(info, saying(200, "here"))
		holder.on(createRoute, short(holder.ID))
		r.ask(createRoute, body).is(t, 201, holder.ID)
		r.holders.clear()
		r.ask(info, "").is(t, 200, "here")
	}
}

// A node that is asked with a key which another has answered passes the request to that one.
func TestAKeyDoesNotTieACreateToTheNodeThatLackedItsSnapshot(t *testing.T) {
	const ref = "abcdefghijklmnopqrst"
	r := newRig(t, 2)
	r.addScheduler()
	r.nodes[0].on(createRoute, refusing(404, "template not found"))
	r.nodes[0].on("GET /snapshots/"+ref, refusing(404, "template not found"))
	r.nodes[1].on(createRoute, func(w http.ResponseWriter, req *http.Request) {
		if key := req.Header.Get(headerOnce); key == "a" || key == "b" {
			r.nodes[0].ServeHTTP(w, req)
		} else {
			say(w, 201, key)
		}
	})
	create := func(key string) string {
		return r.ask(createRoute, `{"templateID":"`+ref+`"}`, headerOnce, key).is(t, 201).body
	}
	if first, again, other := create("a"), create("a"), create("b"); first != again || first == other {
		t.Fatalf("the node was given the keys %s, %s and %s", first, again, other)
	}
}

func TestACreateJoinsAConversionThatOnlyOneNodeCanDo(t *testing.T) {
	r := newRig(t, 3)
	r.addScheduler()
	r.onAll(createRoute, refusing(424, "no such registry"))
	r.onAll("GET /images", saying(200, []imageView{}))
	r.ask(createRoute, `{"image":"loaded"}`).is(t, 424, "no such registry")
	r.nodes[2].on("GET /images", saying(200, []imageView{{Status: "converting"}}))
	r.nodes[2].on(createRoute, saying(201, "joined"))
	r.ask(createRoute, `{"image":"loaded"}`).is(t, 201, "joined")
}
