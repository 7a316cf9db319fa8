package gateway

import (
	"context"
	"net/http"
	"strings"
	"sync"
	"testing"

	"agentenv/cluster"
	"agentenv/proxy"
)

func (f *front) askGuest(id string) answer {
	return f.ask("GET /hello", "", "E2b-Sandbox-Id", id, "E2b-Sandbox-Port", "80")
}

func TestASandboxIsFoundAtHomeAndAway(t *testing.T) {
	r := newRig(t, 3)
	scheduler, _ := r.addScheduler()
	for i, n := range r.nodes {
		id, next := n.offer(), r.nodes[(i+1)%3]
		r.ask("GET /sandboxes/"+id, "").is(t, 200, n.ID)
		r.askGuest(id).is(t, 200, n.ID)
		must(t, next.take(n.ID, id))
		r.awaitOwner(id, next)
		r.ask("POST /v2/sandboxes/"+id+"/connect", "", headerKey, teamKey).is(t, 200, next.ID)
		r.askGuest(id).is(t, 200, next.ID)
	}
	equal(t, scheduler.got("POST "+cluster.RoutePlace)+r.allGot("POST "+cluster.RouteIdentify), 0)

	for _, id := range []string{"nothing", cluster.NewID("00000000")} {
		r.onAll("GET /sandboxes/"+id, refusing(404, "the sandbox was not found"))
		r.ask("GET /sandboxes/"+id, "").is(t, 404, "was not found")
		r.askGuest(id).is(t, 502, "was not found")
	}
}

func TestAnOfferLeavesANodeThatDoesNotAnswer(t *testing.T) {
	for name, lose := range map[string]func(*fake){"crashed": (*fake).crash, "dead": (*fake).declareDead} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 2)
			lost, other := r.nodes[0], r.nodes[1]
			resumed, woken := lost.offer(), lost.offer()
			lose(lost)
			r.ask("POST /sandboxes/"+resumed+"/resume", "", headerKey, "wrong").is(t, 401)
			equal(t, other.got("POST "+cluster.RouteTake), 0)

			var askers sync.WaitGroup
			answers := make([]answer, 16)
			for i := range answers {
				askers.Go(func() { answers[i] = r.ask("POST /sandboxes/"+resumed+"/resume", "") })
			}
			askers.Wait()
			for _, a := range answers {
				a.is(t, 200, other.ID)
			}
			equal(t, other.got("POST "+cluster.RouteTake), 1)
			r.askGuest(woken).is(t, 200, other.ID)
			equal(t, lost.got("POST /sandboxes/"+resumed+"/resume")+lost.got("GET /hello"), 0)
		})
	}
}

func TestARunningSandboxIsUnreachableAndThenLost(t *testing.T) {
	r := newRig(t, 2)
	down := r.nodes[0]
	id := cluster.NewID(down.ID)
	down.crash()
	check := func(status int, words ...string) {
		t.Helper()
		for _, route := range r.routes() {
			if strings.Contains(route.path, "/sandboxes/{id}") {
				a := r.ask(route.method+" "+strings.Replace(route.path, "{id}", id, 1), "{}").is(t, status, words...)
				if strings.Contains(a.body, "not found") || strings.Contains(a.body, down.Address) {
					t.Fatal(a.body)
				}
			}
		}
	}
	check(503, "unreachable", down.ID, proxy.CodeUnreachable)
	r.askGuest(id).is(t, 503, "unreachable", down.ID, proxy.CodeUnreachable)
	down.declareDead()
	check(410, "was lost", down.ID, "declared dead")
	r.askGuest(id).is(t, 502, "declared dead")
	equal(t, r.nodes[1].got("POST "+cluster.RouteTake), 0)
}

func TestAnOfferThatNoNodeTakesIsNotLost(t *testing.T) {
	r := newRig(t, 2)
	id := r.nodes[0].offer()
	r.nodes[0].declareDead()
	r.nodes[1].on("POST "+cluster.RouteTake, refusing(404, "no such snapshot"))
	r.ask("GET /sandboxes/"+id, "").is(t, 503, "unreachable", r.nodes[0].ID, "no other could take it")
	r.askGuest(id).is(t, 503, "unreachable")
}

func TestARequestThatMayHaveHadAnEffectIsNotRepeated(t *testing.T) {
	r := newRig(t, 3)
	r.addScheduler()
	path := "/sandboxes/" + r.nodes[0].offer()
	for _, c := range []struct {
		route         string
		status, keyed int
	}{
		{"POST /v2/sandboxes", 500, 503},
		{"POST " + path + "/fork", 500, 503},
		{"POST " + path + "/snapshots", 500, 503},
		{"POST " + path + "/rollback", 500, 503},
		{"POST " + path + "/pause", 500, 500},
		{"POST /keys", 500, 500},
		{"POST /v3/templates", 500, 500},
		{"POST " + path + "/timeout", 503, 503},
		{"DELETE " + path, 503, 503},
		{"GET " + path, 503, 503},
	} {
		r.onAll(c.route, hangingUp)
		r.ask(c.route, "{}").is(t, c.status, "did not answer")
		r.ask(c.route, "{}", "Idempotency-Key", "k").is(t, c.keyed, "did not answer")
		equal(t, r.allGot(c.route), 2)
	}
	equal(t, r.allGot("POST "+cluster.RouteTake), 0)
}

func TestANodeSeesItsClientHangUp(t *testing.T) {
	r := newRig(t, 2)
	ctx, hangUp := context.WithCancel(t.Context())
	route, seen := "GET /sandboxes/"+r.nodes[0].offer(), make(chan bool)
	r.nodes[0].on(route, func(_ http.ResponseWriter, req *http.Request) {
		hangUp()
		<-req.Context().Done()
		close(seen)
	})
	r.askWith(ctx, route, nil).is(t, 0, "canceled")
	<-seen
	equal(t, r.allGot("POST "+cluster.RouteTake), 0)
}

func TestASignedURLFindsItsSandbox(t *testing.T) {
	r := newRig(t, 3)
	signer, search := r.nodes[1], "POST "+cluster.RouteSigner
	id := cluster.NewID(signer.ID)
	r.onAll(search, saying(200, cluster.Signed{}))
	signer.on(search, func(w http.ResponseWriter, req *http.Request) {
		signed := decode[cluster.Signed](req)
		if signed.Method == "GET" && signed.URL == "/files?path=a&signature=good" {
			signed.Sandbox = id
		}
		say(w, 200, signed)
	})
	signer.on("GET /files", func(w http.ResponseWriter, req *http.Request) { say(w, 200, req.Header.Get("E2b-Sandbox-Id")) })
	for range 3 {
		r.ask("GET /files?path=a&signature=good", "", headerKey, "").is(t, 200, id)
	}
	equal(t, signer.got(search), 1)
	r.ask("GET /files?path=a&signature=bad", "").is(t, 401, "invalid signature")
	r.nodes[0].crash()
	r.ask("GET /files?path=a&signature=bad", "").is(t, 503, "unreachable", r.nodes[0].ID)

	r.keyless.misses.SetLimit(0.001)
	for range r.keyless.misses.Burst() {
		r.ask("GET /files?path=a&signature=bad", "")
	}
	before := r.allGot(search)
	r.ask("GET /files?path=a&signature=bad", "").is(t, 429)
	equal(t, r.allGot(search), before)
	r.ask("GET /files?path=a&signature=good", "").is(t, 200, id)
}
