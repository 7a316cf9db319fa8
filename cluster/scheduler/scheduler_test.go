package scheduler

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	dto "github.com/prometheus/client_model/go"
	"golang.org/x/sync/errgroup"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/etcdtest"
	"agentenv/cluster/link"
	"agentenv/cluster/placer"
	"agentenv/cluster/simnode"
	"agentenv/internal/e2b"
	"agentenv/internal/testenv"
	"agentenv/internal/trust"
	"agentenv/team"
	"agentenv/vmm"
)

var must = testenv.Must

// rig is a real etcd, and what a test starts on it.
type rig struct {
	t *testing.T
	placer.Placer
	etcd   *etcdtest.Server
	secret *trust.Secret
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{t: t}
	var err error
	r.secret, err = trust.New(strings.Repeat("s", trust.MinLength))
	must(t, err)
	r.etcd, err = etcdtest.Start(t.TempDir())
	must(t, err)
	t.Cleanup(r.etcd.Kill)
	r.Directory, r.Links = r.connect(), link.New(r.secret)
	t.Cleanup(r.Links.Close)
	testenv.Eventually(t, r.Directory.Ready)
	return r
}

func (r *rig) connect() *directory.Directory {
	d, err := directory.Open(r.t.Context(), directory.Config{Endpoints: []string{r.etcd.Endpoint}, Prefix: "/test", Secret: r.secret})
	must(r.t, err)
	r.t.Cleanup(d.Close)
	return d
}

func (r *rig) node(host string, change func(*simnode.Config)) *simnode.Node {
	cfg := simnode.Config{Directory: r.Directory, Secret: r.secret, Host: host, Room: 100, CPUs: 64, CacheBytes: 64 * gib, Abilities: older}
	if change != nil {
		change(&cfg)
	}
	n, err := simnode.Start(cfg)
	must(r.t, err)
	r.t.Cleanup(n.Stop)
	must(r.t, n.Join(r.t.Context()))
	return n
}

// served is a scheduler, and the operator's client of its port.
type served struct {
	*Scheduler
	*e2b.Client
	t        *testing.T
	listener net.Listener
	stop     func()
}

// launch does not wait for it to be ready.
func (r *rig) launch(failoverAfter time.Duration) served {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(r.t, err)
	s := New(Config{Directory: r.connect(), Secret: r.secret, Address: l.Addr().String(), FailoverAfter: failoverAfter, PollEvery: 20 * time.Millisecond})
	ctx, cancel := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() { s.Serve(ctx, l) })
	stop := func() {
		cancel()
		serving.Wait()
	}
	r.t.Cleanup(stop)
	return served{s, e2b.NewClient("http://"+l.Addr().String(), r.secret.OperatorKey()), r.t, l, stop}
}

func (r *rig) scheduler(failoverAfter time.Duration) served {
	s := r.launch(failoverAfter)
	eventually(r.t, func() bool { return slices.Contains(r.Directory.View().Schedulers, s.self) }, true)
	return s
}

func eventually[T any](t *testing.T, get func() T, want T) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if got := fmt.Sprint(get()); got != fmt.Sprint(want) {
			return fmt.Errorf("got %s, want %v", got, want)
		}
		return nil
	})
}

// status is zero for any success.
func (s served) status(method, path string) int {
	err := s.Call(s.t.Context(), method, path, nil, nil)
	if reply, ok := errors.AsType[*e2b.Error](err); ok {
		return reply.Code
	}
	must(s.t, err)
	return 0
}

func (s served) statuses() map[string]string {
	var nodes []cluster.NodeView
	must(s.t, s.Call(s.t.Context(), http.MethodGet, "/nodes", nil, &nodes))
	statuses := map[string]string{}
	for _, n := range nodes {
		statuses[n.Host] = n.Status
	}
	return statuses
}

func (s served) view(method, path string) (n cluster.NodeView) {
	must(s.t, s.Call(s.t.Context(), method, path, nil, &n))
	return n
}

func (s served) scrape() string {
	req, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, s.URL+"/metrics", nil)
	must(s.t, err)
	req.Header.Set("X-API-Key", s.Key)
	resp, err := s.HTTP.Do(req)
	must(s.t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	must(s.t, err)
	return string(text)
}

// ask goes to one scheduler, so that no choice at random can stand in for it.
func (r *rig) ask(s served, request cluster.PlaceRequest) cluster.Placement {
	var placements []cluster.Placement
	must(r.t, r.Links.To(s.self).Call(r.t.Context(), cluster.RoutePlace, []cluster.PlaceRequest{request}, &placements))
	return placements[0]
}

func (r *rig) chosen(s served, request cluster.PlaceRequest) (nodes []string) {
	for _, share := range r.ask(s, request).Shares {
		nodes = append(nodes, share.Node)
	}
	return nodes
}

// offer gives a node paused sandboxes, and returns their ids in order.
func (r *rig) offer(n *simnode.Node, count int, needs vmm.Needs) (ids []string) {
	for range count {
		ids = append(ids, n.Create("base", 1).ID)
		must(r.t, n.Pause(r.t.Context(), ids[len(ids)-1], needs))
	}
	slices.Sort(ids)
	return ids
}

func (r *rig) offered(n *simnode.Node) []string {
	ids, err := r.Directory.Offered(r.t.Context(), n.ID)
	must(r.t, err)
	return ids
}

func held(nodes ...*simnode.Node) (ids []string) {
	for _, n := range nodes {
		for _, s := range n.Sandboxes() {
			ids = append(ids, s.ID)
		}
	}
	slices.Sort(ids)
	return ids
}

// polls lets a test wait for rounds of polling, in which something is not to happen.
type polls struct{ atomic.Int64 }

func (p *polls) count(cfg *simnode.Config) {
	cfg.Amend = func(cluster.ReportRequest, *cluster.Report) error {
		p.Add(1)
		return nil
	}
}

func (p *polls) await(t *testing.T) {
	until := p.Load() + 20
	eventually(t, func() bool { return p.Load() >= until }, true)
}

func TestANewCopyKnowsAllThatTheLastDid(t *testing.T) {
	r := newRig(t)
	r.node("empty", nil)
	holder, able := r.node("holder", nil), r.node("able", func(cfg *simnode.Config) { cfg.Abilities = newer })
	holder.Create("task", 7)
	for range 50 {
		able.Create("other", 9)
	}
	for range 2 {
		s := r.scheduler(time.Hour)
		eventually(t, s.statuses, map[string]string{"empty": ready, "holder": ready, "able": ready})
		equal(t, r.chosen(s, cluster.PlaceRequest{Source: 7}), []string{holder.ID})
		equal(t, r.chosen(s, cluster.PlaceRequest{Source: 7, Needs: newRelease}), []string{able.ID})
		equal(t, r.chosen(s, cluster.PlaceRequest{Needs: newRelease, Not: []string{able.ID}}), nil)
		s.stop()
		eventually(t, func() int { return len(r.Directory.View().Schedulers) }, 0)
	}
}

func TestRequestsThatShareACallEachGetTheirOwnAnswer(t *testing.T) {
	r := newRig(t)
	nodes := []*simnode.Node{r.node("a", nil), r.node("b", nil)}
	first, second := r.scheduler(time.Hour), r.scheduler(time.Hour)
	burst := func() {
		p := placer.Placer{Directory: r.Directory, Links: link.New(r.secret)}
		defer p.Links.Close()
		var askers errgroup.Group
		for i := range 1000 {
			askers.Go(func() error {
				shares, err := p.Place(t.Context(), cluster.PlaceRequest{Source: cluster.SourceOf("", fmt.Sprint(i)), Count: 1 + i, Not: []string{nodes[i%2].ID}})
				if err == nil && (len(shares) != 1 || shares[0].ID != nodes[1-i%2].ID || shares[0].Count != 1+i) {
					return fmt.Errorf("request %d is given %v", i, shares)
				}
				return err
			})
		}
		must(t, askers.Wait())
	}
	placed := func(s served) (sum float64) {
		for _, counter := range s.metrics.placements {
			var m dto.Metric
			must(t, counter.Write(&m))
			sum += m.Counter.GetValue()
		}
		return sum
	}
	for _, s := range []served{first, second} {
		eventually(t, s.statuses, map[string]string{"a": ready, "b": ready})
	}
	burst()
	before := placed(second)
	equal(t, []any{placed(first) + before, placed(first) > 400, before > 400}, []any{1000.0, true, true})

	first.listener.Close() // it is still listed, as after a crash
	burst()
	equal(t, placed(second), before+1000)
}

func TestItPlacesWhileEtcdIsDown(t *testing.T) {
	r := newRig(t)
	a, b := r.node("a", nil), r.node("b", nil)
	s := r.scheduler(0)
	eventually(t, s.statuses, map[string]string{"a": ready, "b": ready})
	r.etcd.Kill()
	a.Stop()
	eventually(t, s.statuses, map[string]string{"a": unreachable, "b": ready})
	equal(t, r.chosen(s, cluster.PlaceRequest{Count: 50}), []string{b.ID})
	equal(t, []int{s.status("GET", "/ready"), s.status("POST", "/nodes/b/drain")}, []int{0, 503})

	equal(t, r.ask(s, cluster.PlaceRequest{Not: []string{b.ID}}).Unsure, true) // for all that it knows, a is well

	late := r.launch(0)
	equal(t, []int{late.status("GET", "/health"), late.status("GET", "/ready"), late.status("GET", "/nodes")}, []int{0, 503, 503})
	must(t, r.etcd.Start())
	eventually(t, func() int { return late.status("GET", "/ready") }, 0)
}

func TestPollsAreBoundedButNotByThoseThatHang(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, start := make(gate, maxPolls), time.Now()
		var begun atomic.Int64
		var polls sync.WaitGroup
		for range 3 * maxPolls {
			polls.Go(func() {
				g.pass(t.Context(), func() {
					begun.Add(1)
					time.Sleep(pollTimeout)
				})
			})
		}
		synctest.Wait()
		equal(t, begun.Load(), maxPolls)
		polls.Wait()
		for range 3 * maxPolls {
			g.pass(t.Context(), func() {})
		}
		equal(t, []any{time.Since(start), len(g)}, []any{2*slowPoll + pollTimeout, 0})
	})
}

func TestEachNodeHearsWhatTheOthersUse(t *testing.T) {
	r := newRig(t)
	var mu sync.Mutex
	heard := map[string][]int{}
	using := func(host string, count int) *simnode.Node {
		return r.node(host, func(cfg *simnode.Config) {
			cfg.Amend = func(request cluster.ReportRequest, report *cluster.Report) error {
				mu.Lock()
				defer mu.Unlock()
				if request.Elsewhere != nil {
					heard[host] = slices.Compact(append(heard[host], request.Elsewhere["red"][team.Running]))
				}
				report.Used = cluster.Use{"red": {team.Running: count}}
				return nil
			}
		})
	}
	history := func() string {
		mu.Lock()
		defer mu.Unlock()
		return fmt.Sprint(heard)
	}
	using("a", 1)
	using("b", 10)
	c := using("c", 100)
	s := r.scheduler(time.Hour)
	eventually(t, history, "map[a:[110] b:[101] c:[11]]") // and never a part of the sum

	c.Stop()
	c.Leave()
	eventually(t, func() string { return s.statuses()["c"] }, unreachable)
	s.view("GET", "/nodes/a")
	equal(t, history(), "map[a:[110] b:[101] c:[11]]") // its sandboxes may be running yet
	s.view("POST", "/nodes/c/dead")
	eventually(t, history, "map[a:[110 10] b:[101 1] c:[11]]")
}

func TestOffersLeaveANodeThatIsDown(t *testing.T) {
	r := newRig(t)
	var seen polls
	lost, plain, other := r.node("lost", nil), r.node("plain", seen.count), r.node("other", nil)
	running, easy, hard := lost.Create("base", 1).ID, r.offer(lost, 40, vmm.Needs{}), r.offer(lost, 3, newCPU)
	r.scheduler(0)
	r.scheduler(0)

	lost.Leave()
	seen.await(t)
	equal(t, len(r.offered(lost)), 43) // it still answers

	lost.Stop()
	eventually(t, func() []string { return held(plain, other) }, easy)
	equal(t, r.offered(lost), hard)
	if len(held(plain)) < 10 || len(held(other)) < 10 {
		t.Errorf("they are shared out as %d and %d", len(held(plain)), len(held(other)))
	}

	able := r.node("able", func(cfg *simnode.Config) { cfg.Abilities = newer })
	eventually(t, func() []string { return held(able) }, hard)
	where, err := r.Directory.Locate(t.Context(), lost.ID, running)
	must(t, err)
	equal(t, where, directory.Whereabouts{})
}

func TestOffersStayUntilTheTimeIsUpOrTheNodeIsDead(t *testing.T) {
	r := newRig(t)
	var seen polls
	lost, cutOff, heir := r.node("lost", nil), r.node("cut-off", nil), r.node("heir", seen.count)
	ids := r.offer(lost, 5, vmm.Needs{})
	r.offer(cutOff, 1, vmm.Needs{})
	s := r.scheduler(time.Hour)
	equal(t, s.status("POST", "/nodes/lost/dead"), 409)
	lost.Stop()
	lost.Leave()
	cutOff.Stop()
	eventually(t, s.statuses, map[string]string{"lost": unreachable, "cut-off": unreachable, "heir": ready})
	seen.await(t)
	equal(t, held(heir), nil)
	equal(t, s.status("DELETE", "/nodes/lost"), 409)

	equal(t, s.view("POST", "/nodes/lost/dead").Status, dead)
	eventually(t, func() []string { return held(heir) }, ids)
	eventually(t, func() bool { return strings.Contains(s.scrape(), `aenv_scheduler_failovers_total{result="ok"} 5`) }, true)
	equal(t, s.status("DELETE", "/nodes/lost"), 0)
	equal(t, s.statuses(), map[string]string{"cut-off": unreachable, "heir": ready})

	r.scheduler(0) // a node that has its lease is not down, whoever cannot reach it
	seen.await(t)
	equal(t, held(heir), ids)
}

func TestADrainIsSeenByEveryCopy(t *testing.T) {
	r := newRig(t)
	a, b := r.node("a.example", nil), r.node("b.example", nil)
	id := r.offer(a, 1, vmm.Needs{})[0]
	told, other := r.scheduler(time.Hour), r.scheduler(time.Hour)

	view := told.view("POST", "/nodes/A.example/drain")
	equal(t, []any{view.ID, view.Status, view.Paused, view.Drained}, []any{a.ID, draining, 1, false})
	eventually(t, other.statuses, map[string]string{"a.example": draining, "b.example": ready})
	equal(t, r.chosen(other, cluster.PlaceRequest{Count: 500}), []string{b.ID})

	owner, err := r.Rehome(t.Context(), a.ID, id)
	must(t, errors.Join(err, a.LetGo(t.Context(), id)))
	equal(t, owner, b.ID)
	eventually(t, func() bool { return other.view("GET", "/nodes/"+a.ID[:10]).Drained }, true)

	equal(t, other.view("DELETE", "/nodes/"+a.ID+"/drain").Status, ready)
	eventually(t, func() int { return len(r.chosen(other, cluster.PlaceRequest{Count: 100})) }, 2)
}

func TestMistakesAndStrangersAreRefused(t *testing.T) {
	r := newRig(t)
	r.node("twin", nil)
	id := r.node("twin", nil).ID
	s := r.scheduler(time.Hour)
	eventually(t, func() int { return strings.Count(s.scrape(), `aenv_scheduler_nodes{status="ready"} 2`) }, 1)
	for route, want := range map[string]int{
		"GET /nodes/twin": 400, "GET /nodes/-": 404, "POST /nodes/%2F/dead": 404, "GET /nodes/": 404, "PUT /nodes": 405,
		"GET /nodes/" + id[:8]: 0, "GET /nodes/" + id[:7]: 404, "GET /sandboxes": 404, "POST " + cluster.RoutePlace: 403,
	} {
		method, path, _ := strings.Cut(route, " ")
		if got := s.status(method, path); got != want {
			t.Errorf("%s gives %d, want %d", route, got, want)
		}
	}
	for count, want := range map[int]int{-1: 1, 1 << 40: 1 << 40} {
		shares := r.ask(s, cluster.PlaceRequest{Count: count, Not: []string{id}}).Shares
		equal(t, []int{len(shares), shares[0].Count}, []int{1, want})
	}

	s.Key = "e2b_another"
	for method, paths := range s.routes().List() {
		for _, path := range paths {
			want := map[string]int{"/health": 0, "/ready": 0, cluster.RoutePlace: 403}
			if _, ok := want[path]; !ok {
				want[path] = 401
			}
			equal(t, s.status(method, strings.ReplaceAll(path, "{id}", "twin")), want[path])
		}
	}
	secret, err := trust.New(strings.Repeat("x", trust.MinLength))
	must(t, err)
	stranger := link.New(secret)
	defer stranger.Close()
	if err := stranger.To(s.self).Call(t.Context(), cluster.RoutePlace, cluster.PlaceRequest{}, nil); !errors.Is(err, trust.ErrStranger) {
		t.Errorf("another cluster's process gets %v", err)
	}
}

func TestItsMetricsAndRoutesAreDocumented(t *testing.T) {
	s := New(Config{})
	page, err := os.ReadFile("../../docs/observing.md")
	must(t, err)
	families, err := s.metrics.registry.Gather()
	must(t, err)
	for _, family := range families {
		if name := family.GetName(); strings.HasPrefix(name, "aenv_") && !strings.Contains(string(page), "`"+name) {
			t.Errorf("docs/observing.md lacks %s", name)
		}
	}
	file, err := os.ReadFile("../../docs/openapi.yaml")
	must(t, err)
	for method, paths := range s.routes().List() {
		for _, path := range paths {
			item := regexp.QuoteMeta(strings.ReplaceAll(path, "{id}", "{nodeID}"))
			if path != cluster.RoutePlace && !regexp.MustCompile(`\n  `+item+`:\n(    .*\n)*    `+strings.ToLower(method)+`:`).Match(file) {
				t.Errorf("docs/openapi.yaml lacks %s %s", method, path)
			}
		}
	}
}
