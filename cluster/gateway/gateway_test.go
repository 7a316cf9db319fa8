package gateway

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"agentenv/cluster"
	"agentenv/cluster/etcdtest"
	"agentenv/internal/e2b"
	"agentenv/internal/testenv"
)

// Other tests hold that file to the routes of nodes and schedulers.
func TestEveryRouteHasADecision(t *testing.T) {
	data, err := os.ReadFile("../../docs/openapi.yaml")
	must(t, err)
	var file struct{ Paths map[string]map[string]any }
	must(t, yaml.Unmarshal(data, &file))
	parameter, g, decided := regexp.MustCompile(`\{[^}]*\}`), newRig(t, 0).Gateway, map[string]bool{}
	for _, r := range slices.Concat(g.routes(), g.ownRoutes()) {
		decided[r.method+" "+parameter.ReplaceAllString(r.path, "{}")] = true
	}
	for path, item := range file.Paths {
		delete(item, "parameters")
		for method := range item {
			name := strings.ToUpper(method) + " " + parameter.ReplaceAllString(path, "{}")
			if !decided[name] {
				t.Errorf("routes.go does not say how %s is served", name)
			}
			delete(decided, name)
		}
	}
	for name := range decided {
		t.Errorf("docs/openapi.yaml lacks %s", name)
	}
}

func TestEveryMetricIsDocumented(t *testing.T) {
	r := newRig(t, 0)
	r.ask("GET /health", "").is(t, 204)
	page, err := os.ReadFile("../../docs/observing.md")
	must(t, err)
	for _, found := range regexp.MustCompile(`# TYPE (aenv_\w+)`).FindAllStringSubmatch(r.ask("GET /metrics", "").is(t, 200, "aenv_gateway_request_seconds").body, -1) {
		if !regexp.MustCompile("`" + found[1] + "[`{]").Match(page) {
			t.Errorf("docs/observing.md lacks %s", found[1])
		}
	}
}

// Whatever a route does, with no node it neither succeeds in changing anything nor says that something is missing.
func TestEveryRouteAnswersInAnEmptyCluster(t *testing.T) {
	r := newRig(t, 0)
	for _, route := range r.routes() {
		request := route.method + " " + regexp.MustCompile(`\{[^}]*\}`).ReplaceAllString(route.path, "x")
		if a := r.ask(request, "{}"); a.status != 503 && (a.status != 200 || a.body != "[]") {
			t.Errorf("%s gives %d %s", request, a.status, a.body)
		}
	}
}

func TestHeadersOfTheClusterStayInIt(t *testing.T) {
	r := newRig(t, 1)
	route := "POST /sandboxes/" + cluster.NewID(r.nodes[0].ID) + "/timeout"
	r.onAll(route, func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		w.Header().Set(cluster.HeaderRefused, "1")
		w.Header().Set("X-Kept", "1")
		w.Header().Set("Connection", "close")
		fmt.Fprintln(w, req.URL.RawQuery, string(body), req.Header)
	})
	a := r.ask(route+"?a=b%2Fc", "the body", "aenv-hops", "7", cluster.HeaderDomain, "evil.test", "Idempotency-Key", "k", "Expect", "100-continue")
	a.is(t, 200, "a=b%2Fc the body", "Aenv-Domain:[sandboxes.test]", "Idempotency-Key:[k]", secret.OperatorKey())
	if strings.Count(a.body, "Aenv-") != 1 || strings.Contains(a.body, "Expect") || a.header.Get(cluster.HeaderRefused) != "" || a.header.Get("X-Kept") == "" {
		t.Fatalf("the node got %s and the client %v", a.body, a.header)
	}
}

func TestTheClustersOwnRoutesAreNotPassedOn(t *testing.T) {
	r := newRig(t, 1)
	for _, route := range []string{cluster.RouteTake, cluster.RouteForks, cluster.RouteReport, cluster.RouteReload, cluster.RouteSigner, cluster.RoutePlace} {
		r.ask("POST "+route, "{}").is(t, 404, "there is no route")
		equal(t, r.allGot("POST "+route), 0)
	}
	r.ask("GET /volumes", "").is(t, 400, "does not support volumes")
	r.ask("GET /nothing", "", headerKey, "").is(t, 401, "is missing")
	if a := r.ask("PUT /v2/sandboxes", "").is(t, 405, "does not take PUT"); !strings.Contains(a.header.Get("Allow"), "POST") {
		t.Fatal(a.header)
	}
}

func TestAKeyIsCheckedOnceAndNotAfterItsRevocation(t *testing.T) {
	r := newRig(t, 3)
	for range 5 {
		r.ask("GET /templates", "", headerKey, teamKey).is(t, 200)
	}
	r.ask("GET /templates", "").is(t, 200)
	if asked := r.allGot("POST " + cluster.RouteIdentify); asked < 1 || asked > 2 { // a stalled machine may outlast the first
		t.Fatalf("the nodes were asked %d times", asked)
	}
	r.ask("GET /templates", "", headerKey, "wrong").is(t, 401, "is wrong")
	equal(t, r.allGot("GET /templates"), 6)

	r.onAll("POST "+cluster.RouteIdentify, refusing(401, "revoked"))
	r.ask("DELETE /keys/k", "").is(t, 200)
	r.ask("GET /templates", "", headerKey, teamKey).is(t, 401, "revoked")
}

func TestChangesToTeamsReachEveryNodeBeforeTheReply(t *testing.T) {
	r := newRig(t, 4)
	down := r.crewOf("")[0]
	down.crash()
	for i, route := range []string{"POST /keys", "DELETE /keys/k", "PATCH /quotas/research"} {
		equal(t, r.ask(route, "{}").is(t, 200).header.Get(e2b.HeaderUnreachable), down.ID)
		equal(t, r.allGot(route), 1)
		equal(t, r.allGot("POST "+cluster.RouteReload), 3*(i+1))
	}
	r.onAll("POST /keys", refusing(403, "not yours"))
	r.ask("POST /keys", "{}", headerKey, teamKey).is(t, 403, "not yours")
	equal(t, r.allGot("POST "+cluster.RouteReload), 9)
}

func TestNodesAreASchedulersAndTheOperatorsAlone(t *testing.T) {
	r := newRig(t, 1)
	r.ask("GET /nodes", "").is(t, 503, "needs a scheduler")
	down, _ := r.addScheduler()
	unready, _ := r.addScheduler()
	up, _ := r.addScheduler()
	down.crash()
	unready.on("POST /nodes/a/drain", refusing(503, "not ready"))
	for range 10 {
		r.ask("POST /nodes/a/drain", "").is(t, 200, up.ID)
	}
	for _, route := range []string{"GET /nodes", "POST /nodes/a/dead", "GET /metrics", "GET /node/usage"} {
		r.ask(route, "", headerKey, teamKey).is(t, 403)
		r.ask(route, "", headerKey, "").is(t, 401)
		equal(t, up.got(route)+unready.got(route)+r.allGot(route), 0)
	}
}

func TestANodesOwnRoutes(t *testing.T) {
	r := newRig(t, 3)
	for i, n := range r.nodes {
		n.on("GET /node/usage", saying(200, map[string]any{
			"memory":    map[string]any{"totalBytes": 100, "usedBytes": 10, "guestBytes": 20, "pressure": []string{"none", "pausing", "queueing"}[i]},
			"sandboxes": []any{map[string]any{"sandboxID": fmt.Sprint(i), "privateBytes": i, "novel": 1}},
		}))
		r.ask("GET /storage?node="+n.ID, "").is(t, 200, n.ID)
		r.ask("GET /metrics?node=HOST-"+n.ID, "").is(t, 200, n.ID)
		r.ask("POST /storage/verify", `{"names":["base","`+cluster.NewID(n.ID)+`"]}`).is(t, 200, n.ID)
	}
	r.ask("GET /node/usage", "").is(t, 200, `"totalBytes":300`, `"overcommit":2,`, `"pressure":"pausing"`, `[{"novel":1,"privateBytes":2,`)
	r.ask("GET /storage?node=0", "").is(t, 404, "no living node")
	r.ask("GET /storage?node=", "").is(t, 404, "no living node")
}

func TestItWaitsForEtcdAndThenOutlastsIt(t *testing.T) {
	t.Parallel()
	etcd, err := etcdtest.Start(t.TempDir())
	must(t, err)
	t.Cleanup(func() { etcd.Kill() })
	r := newRigOn(t, etcd, 2)
	up, down := r.nodes[0], r.nodes[1]
	running, moved, paused := cluster.NewID(up.ID), down.offer(), down.offer()
	must(t, up.take(down.ID, moved))
	r.awaitOwner(moved, up)
	down.crash()

	etcd.Kill()
	late := r.addGateway()
	late.ask("GET /health", "").is(t, 204)
	late.ask("GET /ready", "").is(t, 503, "etcd")
	late.ask("GET /sandboxes/"+running, "").is(t, 503, "etcd")
	late.ask("GET /", "", "E2b-Sandbox-Id", running, "E2b-Sandbox-Port", "80").is(t, 503, "unreachable")

	testenv.Eventually(t, func() error {
		if a := r.ask("GET /metrics", ""); !strings.Contains(a.body, "aenv_gateway_etcd_up 0") {
			return fmt.Errorf("etcd is still up: %d", a.status)
		}
		return nil
	})
	r.ask("GET /ready", "", headerKey, "").is(t, 204)
	r.ask("GET /sandboxes/"+running, "").is(t, 200, up.ID)
	r.ask("GET /sandboxes/"+moved, "").is(t, 200, up.ID)
	r.ask("POST /v2/sandboxes", "{}").is(t, 200, up.ID)
	r.ask("GET /sandboxes/"+paused, "").is(t, 503, "unreachable", down.ID, "etcd")
	r.ask("GET /sandboxes/"+cluster.NewID("newcomer"), "").is(t, 503, "unreachable", "etcd")

	must(t, etcd.Start())
	testenv.Eventually(t, late.Ready)
	late.ask("GET /sandboxes/"+moved, "").is(t, 200, up.ID)
}

func TestAStopFinishesTheRequestsUnderWay(t *testing.T) {
	r := newRig(t, 1)
	begun, finish, answered, stopped := make(chan bool), make(chan bool), make(chan answer), make(chan bool)
	r.onAll("POST /v2/sandboxes", func(w http.ResponseWriter, req *http.Request) {
		close(begun)
		select {
		case <-finish:
			say(w, 201, "made")
		case <-req.Context().Done():
		}
	})
	go func() { answered <- r.ask("POST /v2/sandboxes", "{}") }()
	<-begun
	r.ask("GET /health", "").is(t, 204) // which leaves an idle connection
	r.listener.Close()
	go func() {
		r.Stop(context.Background())
		close(stopped)
	}()
	select {
	case <-stopped:
		t.Fatal("it did not wait")
	case <-time.After(500 * time.Millisecond): // by when a request whose client seemed gone would have been given up
	}
	close(finish)
	(<-answered).is(t, 201, "made")
	<-stopped
}

func TestAMemoIsBoundedInSizeAndTime(t *testing.T) {
	m := newMemo[int, int](time.Hour)
	for i := range 5 * memoSize {
		m.put(i, i)
	}
	_, first := m.get(0)
	recent, _ := m.get(4*memoSize - 1)
	equal(t, fmt.Sprint(first, recent, len(m.young)+len(m.old)), fmt.Sprint(false, 4*memoSize-1, 2*memoSize))
	m.life = -1
	_, kept := m.get(5*memoSize - 1)
	equal(t, kept, false)
}
