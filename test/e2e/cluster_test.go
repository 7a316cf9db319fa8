package e2e

import (
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"testing"

	"agentenv/internal/e2b"
)

// note adds a word to a file in the guest's memory and to one on its disk, and returns all that both have.
func (b box) note(word string) string {
	b.s.t.Helper()
	return b.run(fmt.Sprintf(`echo %s >>/dev/shm/notes && echo %[1]s >>notes && cmp notes /dev/shm/notes && echo $(<notes)`, word))
}

// parked is a durable paused sandbox on that node, which has noted "parked".
func (r *rig) parked(m *member) box {
	r.t.Helper()
	b := r.on(m, nil)
	b.note("parked")
	b.pause()
	b.awaitDurable()
	return b
}

func (b box) tryResume() error {
	return b.s.try("POST", b.Path()+"/connect", object{"timeout": lifetime})
}

func (r *rig) declareDead(m *member) {
	r.t.Helper()
	eventually(r.t, func() error { return r.api.try("POST", "/nodes/"+m.id+"/dead", nil) }) // once its lease has lapsed
	r.awaitStatus(m, "dead")
}

// The steps share one cluster, since that is slow to start. Each leaves it whole and empty.
func TestCluster(t *testing.T) {
	slowInLab(t)
	r := newRig(t)
	for _, step := range []struct {
		name string
		run  func(*rig)
	}{
		{"either gateway serves all", (*rig).testRouting},
		{"a drain moves sandboxes", (*rig).testDrain},
		{"gateways, schedulers and etcd die", (*rig).testControlPlaneLoss},
		{"a node is lost", (*rig).testNodeLoss},
		{"a node is cut off", (*rig).testPartition},
	} {
		t.Log(step.name)
		step.run(r)
		r.api.deleteEverything()
		r.awaitGuests(0)
	}
}

func (r *rig) testRouting() {
	t, other := r.t, r.gateways[1].server
	equal(t, strings.Count(r.api.operate("node", "ls"), "ready"), 3)
	var ids []string
	for _, m := range r.members {
		b := r.on(m, nil)
		equal(t, b.via(other).note(m.id), m.id)
		ids = append(ids, b.ID)
	}
	placed := r.api.create(nil)
	placed.via(other).pause()
	ids = append(ids, placed.ID)
	slices.Reverse(ids)
	paged, err := e2b.List[info](t.Context(), other.Client, "/v2/sandboxes", url.Values{"limit": {"1"}})
	must(t, err)
	equal(t, len(paged), len(ids))
	for i := range paged {
		equal(t, paged[i].SandboxID, ids[i])
	}

	// A snapshot and an Idempotency-Key are the whole cluster's.
	placed.resume()
	placed.note("source")
	name := placed.snapshot()
	for _, m := range r.members {
		equal(t, r.on(m, object{"templateID": name}).note("child"), "source child")
	}
	const request = `{"templateID": "base"}`
	first := r.members[0].postOnce("one", "/v2/sandboxes", request)
	equal(t, r.members[1].postOnce("one", "/v2/sandboxes", request), first)
	equal(t, r.api.postOnce("one", "/v2/sandboxes", request), first)
	equal(t, len(other.list("")), 8)
	refused(t, r.api.try("GET", "/sandboxes/"+r.members[0].id[:8]+strings.Repeat("a", 16), nil), 404, "not found")
	refused(t, r.members[0].try("POST", "/cluster/report", object{}), 404, "no route")

	// Prometheus sends the key as a bearer token, which opens nothing else.
	status := func(s *server, path, key string) int {
		resp, _ := s.send("GET", path, "", "Authorization", "Bearer "+key)
		return resp.StatusCode
	}
	for s, private := range map[*server]string{r.api: "/nodes", r.schedulers[0].server: "/nodes", r.members[0].server: "/storage"} {
		equal(t, []int{status(s, "/metrics", r.key), status(s, "/metrics", "wrong"), status(s, private, r.key)}, []int{200, 401, 401})
	}
}

func (r *rig) testDrain() {
	t, m := r.t, r.members[0]
	running, paused := r.on(m, nil), r.parked(m)
	running.note("before")
	pid, deadline := running.run("sleep 1000 >/dev/null 2>&1 & echo $!"), running.info().EndAt
	r.api.operate("node", "drain", "--wait", m.id)
	equal(t, m.list(""), nil)
	refused(t, m.try("POST", "/v2/sandboxes", object{"templateID": "base"}), 503, "draining")
	refused(t, m.try("GET", "/ready", nil), 503, "draining")
	r.ownerOf(running, "running")
	r.ownerOf(paused, "paused")

	// They have their ids, tokens, processes and deadlines. The node that they left passes requests on.
	equal(t, running.info().EndAt, deadline)
	equal(t, running.run("cat /proc/"+pid+"/comm"), "sleep")
	equal(t, running.via(m.server).note("after"), "before after")
	m.wantError(404, "no route", "POST", paused.Path()+"/../../cluster/report", "{}", "X-API-Key", r.key)
	paused.via(m.server).resume()
	equal(t, paused.via(r.gateways[1].server).note("resumed"), "parked resumed")
	r.api.operate("node", "undrain", m.id)
	r.awaitReady()
}

func (r *rig) testControlPlaneLoss() {
	t, survivor := r.t, r.gateways[1].server
	running, paused := r.on(r.members[1], nil).via(survivor), r.parked(r.members[2]).via(survivor)
	r.gateways[0].crash()
	r.schedulers[0].crash()
	survivor.create(nil).kill()
	r.schedulers[1].crash()
	r.etcd.Kill()

	equal(t, running.note("alone"), "alone")
	brief := survivor.create(object{"timeout": 1, "autoPause": false})
	brief.awaitStatus(404)
	refused(t, paused.tryResume(), 503, "etcd") // for all that its node can tell, it runs elsewhere
	running.pause()
	running.resume() // which no other node was offered
	running.pause()
	equal(t, len(survivor.list("")), 2)

	must(t, r.etcd.Start())
	for _, p := range []*role{r.gateways[0], r.schedulers[0], r.schedulers[1]} {
		p.start()
	}
	running.awaitDurable()
	eventually(t, paused.tryResume)
	eventually(t, running.tryResume)
	equal(t, []string{running.note("again"), paused.note("again")}, []string{"alone again", "parked again"})
	r.awaitReady()
}

func (r *rig) testNodeLoss() {
	t, m := r.t, r.members[1]
	running, asked, unasked, elsewhere := r.on(m, nil), r.parked(m), r.parked(m), r.on(r.members[0], nil)
	m.lose()

	asked.resume()
	equal(t, asked.note("moved"), "parked moved")
	refused(t, running.tryResume(), 503, "unreachable")
	resp, listed := r.api.send("GET", "/v2/sandboxes", "", "X-API-Key", r.key)
	equal(t, []any{resp.StatusCode, resp.Header.Get("X-Unreachable-Nodes"), strings.Contains(listed, elsewhere.ID)}, []any{200, m.id, true})
	refused(t, r.members[0].try("DELETE", "/storage/nodes/"+m.id, nil), 409, "1 paused")

	r.declareDead(m)
	refused(t, running.tryResume(), 410, "dead")
	eventually(t, func() error {
		if !slices.Contains(r.api.list("state=paused"), unasked.ID) {
			return fmt.Errorf("sandbox %s has not been failed over", unasked.ID)
		}
		return nil
	})
	unasked.awaitDurable() // and so has arrived

	// What it had on record is no longer its own, even if etcd has forgotten that. What it held in the repository is not needed.
	r.etcd.Kill()
	must(t, r.etcd.Wipe())
	must(t, r.etcd.Start())
	m.start()
	r.awaitReady()
	m.awaitOnly("state=running,paused,lost", running.ID)
	unasked.awaitDurable()
	r.api.collect()
	eventually(t, unasked.tryResume)
	equal(t, []string{asked.note("back"), unasked.note("back")}, []string{"parked moved back", "parked back"})
	r.ownerOf(asked, "running")
	r.awaitGuests(3)
}

func (m *member) awaitOnly(query string, ids ...string) {
	m.t.Helper()
	eventually(m.t, func() error {
		if has := m.list(query); !slices.Equal(has, ids) {
			return fmt.Errorf("with %s the node has %v, want %v", query, has, ids)
		}
		return nil
	})
}

func (r *rig) testPartition() {
	t, m := r.t, r.members[2]
	running, paused := r.on(m, nil), r.parked(m)
	heal := m.cutOff()

	eventually(t, paused.tryResume) // the first try may have been sent, for all that the gateway knows
	equal(t, paused.note("moved"), "parked moved")
	refused(t, paused.via(m.server).tryResume(), 503, "etcd")
	refused(t, running.tryResume(), 503, "unreachable")
	equal(t, running.via(m.server).note("cut"), "cut")
	r.awaitGuests(2)

	// A partition that heals loses nothing.
	heal()
	r.awaitReady()
	eventually(t, running.tryResume)
	equal(t, running.note("healed"), "cut healed")
	m.awaitOnly("state=running,paused,lost", running.ID)

	// Its users are told that the sandbox is gone, so it must not go on.
	heal = m.cutOff(netip.MustParseAddrPort(strings.TrimPrefix(r.etcd.Endpoint, "http://")).Addr())
	equal(t, running.note("leaseless"), "cut healed leaseless")
	r.declareDead(m)
	refused(t, running.tryResume(), 410, "dead")
	heal()
	m.awaitOnly("state=lost", running.ID)
	r.awaitReady()
	refused(t, running.tryResume(), 410, "declared dead")
	equal(t, paused.note("last"), "parked moved last")
	r.awaitGuests(1)
}
