package gateway

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/etcdtest"
	"agentenv/cluster/link"
	"agentenv/internal/ident"
	"agentenv/internal/testenv"
	"agentenv/internal/trust"
	"agentenv/proxy"
	"agentenv/vmm"
)

var (
	must       = testenv.Must
	secret, _  = trust.New(strings.Repeat("s", trust.MinLength))
	sharedEtcd *etcdtest.Server
)

const teamKey = "e2b_research"

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	dir, err := os.MkdirTemp("", "gateway")
	if err == nil {
		sharedEtcd, err = etcdtest.Start(dir)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(dir)
	defer sharedEtcd.Kill()
	m.Run()
}

// rig is a cluster of real links and a real directory, whose nodes are fakes.
type rig struct {
	t         testing.TB
	etcd      directory.Config
	directory *directory.Directory // the nodes'
	nodes     []*fake
	*front
}

// front is a gateway, and a client of it.
type front struct {
	*Gateway
	t        testing.TB
	listener *net.TCPListener
	url      string
	client   *http.Client
}

func newRig(t testing.TB, nodes int) *rig { return newRigOn(t, sharedEtcd, nodes) }

func newRigOn(t testing.TB, etcd *etcdtest.Server, nodes int) *rig {
	r := &rig{t: t, etcd: directory.Config{Endpoints: []string{etcd.Endpoint}, Prefix: "/" + ident.New(), Secret: secret}}
	r.directory = r.open()
	testenv.Eventually(t, r.directory.Ready)
	for range nodes {
		r.start(ident.New())
	}
	r.front = r.addGateway()
	testenv.Eventually(t, r.Ready)
	return r
}

func (r *rig) open() *directory.Directory {
	d, err := directory.Open(r.t.Context(), r.etcd)
	must(r.t, err)
	r.t.Cleanup(d.Close)
	return d
}

func (r *rig) addGateway() *front {
	links := link.New(secret)
	r.t.Cleanup(links.Close)
	l, err := proxy.Listen("127.0.0.1:0")
	must(r.t, err)
	f := &front{t: r.t, listener: l, url: "http://" + l.Addr().String(), client: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 256}}}
	f.Gateway = New(Config{Directory: r.open(), Links: links, Secret: secret, Domain: "sandboxes.test"})
	go f.Serve(l, nil)
	r.t.Cleanup(func() {
		l.Close()
		f.client.CloseIdleConnections()
		f.Stop(r.t.Context()) // which has ended
	})
	return f
}

// await returns once the gateway's view of a node is so.
func (f *front) await(id string, is func(directory.Node) bool) {
	f.t.Helper()
	testenv.Eventually(f.t, func() error {
		if node, ok := f.cfg.Directory.View().Node(id); !ok || !is(node) {
			return fmt.Errorf("the gateway sees %+v", node)
		}
		return nil
	})
}

func (f *front) awaitOwner(sandbox string, n *fake) {
	f.t.Helper()
	testenv.Eventually(f.t, func() error {
		if owner, _ := f.owners.Of(sandbox); owner.ID != n.ID {
			return fmt.Errorf("the owner is %q", owner.ID)
		}
		return nil
	})
}

// answer is a reply. One that did not come has no status.
type answer struct {
	status int
	header http.Header
	body   string
}

// ask makes a request with the operator's key. headers are names and values in turn.
func (f *front) ask(request, body string, headers ...string) answer {
	return f.askWith(context.Background(), request, strings.NewReader(body), headers...)
}

func (f *front) askWith(ctx context.Context, request string, body io.Reader, headers ...string) answer {
	method, uri, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(ctx, method, f.url+uri, body)
	if err != nil {
		return answer{body: err.Error()}
	}
	req.Header.Set(headerKey, secret.OperatorKey())
	for pair := range slices.Chunk(headers, 2) {
		if req.Header.Set(pair[0], pair[1]); pair[1] == "" {
			req.Header.Del(pair[0])
		}
	}
	resp, err := f.client.Do(req)
	if err != nil {
		return answer{body: err.Error()}
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	if err != nil {
		return answer{body: err.Error()}
	}
	return answer{resp.StatusCode, resp.Header, string(data)}
}

func (a answer) is(t testing.TB, status int, words ...string) answer {
	t.Helper()
	if a.status != status || slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(a.body, w) }) {
		t.Fatalf("got %d %.500s, want %d with %q", a.status, a.body, status, words)
	}
	return a
}

func equal[T comparable](t testing.TB, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

// fake is a node or a scheduler. What it has no handler for, it answers with its id.
type fake struct {
	link.Peer
	rig    *rig
	server *http.Server
	member *directory.Member
	lease  *directory.Lease

	handlers sync.Map // by method and path
	counts   sync.Map // likewise
}

func (r *rig) listen(id string) *fake {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(r.t, err)
	n := &fake{Peer: link.Peer{ID: id, Address: l.Addr().String()}, rig: r}
	n.server = &http.Server{Handler: n, ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = n.server.Serve(tls.NewListener(l, secret.Server(id))) }()
	r.t.Cleanup(n.crash)
	return n
}

func (r *rig) start(id string) *fake {
	n := r.listen(id)
	n.on("POST "+cluster.RouteIdentify, func(w http.ResponseWriter, req *http.Request) {
		if decode[cluster.Caller](req).Key == teamKey {
			say(w, 200, cluster.Caller{Team: "research"})
		} else {
			refusing(401, "the API key is wrong")(w, req)
		}
	})
	n.on("POST "+cluster.RouteTake, func(w http.ResponseWriter, req *http.Request) {
		asked := decode[cluster.TakeRequest](req)
		if err := n.take(asked.From, asked.Sandbox); err != nil {
			refusing(409, err.Error())(w, req)
		}
	})
	n.member = r.directory.Member(directory.Node{Peer: n.Peer, Host: "host-" + id})
	var err error
	n.lease, err = n.member.Join(r.t.Context())
	must(r.t, err)
	if r.nodes = append(r.nodes, n); r.front != nil {
		r.await(id, directory.Node.Alive)
	}
	return n
}

// addScheduler starts one that places on the first node, in the order of their starts, that it may.
func (r *rig) addScheduler() (s *fake, asked func() []cluster.PlaceRequest) {
	var mu sync.Mutex
	var requests []cluster.PlaceRequest
	s, nodes, before := r.listen(ident.New()), slices.Clone(r.nodes), len(r.cfg.Directory.View().Schedulers)
	s.on("POST "+cluster.RoutePlace, func(w http.ResponseWriter, req *http.Request) {
		batch := decode[[]cluster.PlaceRequest](req)
		mu.Lock()
		requests = append(requests, batch...)
		mu.Unlock()
		placements := make([]cluster.Placement, len(batch))
		for at, request := range batch {
			if i := slices.IndexFunc(nodes, func(n *fake) bool { return !slices.Contains(request.Not, n.ID) }); i >= 0 {
				placements[at].Shares = []cluster.Share{{Node: nodes[i].ID, Count: 1}}
			}
		}
		say(w, 200, placements)
	})
	var announcing sync.WaitGroup
	announcing.Go(func() { r.directory.Announce(r.t.Context(), s.Peer) })
	r.t.Cleanup(announcing.Wait)
	testenv.Eventually(r.t, func() error {
		if len(r.cfg.Directory.View().Schedulers) == before {
			return fmt.Errorf("the gateway does not know of %s", s.ID)
		}
		return nil
	})
	return s, func() []cluster.PlaceRequest {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(requests)
	}
}

func (n *fake) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	route := req.Method + " " + req.URL.Path
	count, _ := n.counts.LoadOrStore(route, new(atomic.Int64))
	count.(*atomic.Int64).Add(1)
	if h, ok := n.handlers.Load(route); ok {
		h.(http.HandlerFunc)(w, req)
	} else {
		say(w, 200, n.ID)
	}
}

func (n *fake) on(route string, h http.HandlerFunc) { n.handlers.Store(route, h) }

func (r *rig) onAll(route string, h http.HandlerFunc) {
	for _, n := range r.nodes {
		n.on(route, h)
	}
}

// got counts a route's requests.
func (n *fake) got(route string) int {
	if count, ok := n.counts.Load(route); ok {
		return int(count.(*atomic.Int64).Load())
	}
	return 0
}

func (r *rig) allGot(route string) (sum int) {
	for _, n := range r.nodes {
		sum += n.got(route)
	}
	return sum
}

// crash closes its port and its connections.
func (n *fake) crash() { n.server.Close() }

// cutOff takes its lease away, as a partition from etcd would.
func (n *fake) cutOff() {
	n.lease.Revoke()
	n.rig.await(n.ID, func(node directory.Node) bool { return !node.Alive() })
}

func (n *fake) declareDead() {
	n.cutOff()
	must(n.rig.t, n.rig.directory.DeclareDead(n.rig.t.Context(), n.ID))
	n.rig.await(n.ID, func(node directory.Node) bool { return node.Dead })
}

func (n *fake) drain() {
	must(n.rig.t, n.rig.directory.SetDraining(n.rig.t.Context(), n.ID, true))
	n.rig.await(n.ID, func(node directory.Node) bool { return node.Draining })
}

// offer makes a durable paused sandbox.
func (n *fake) offer() string {
	id := cluster.NewID(n.ID)
	_, err := n.member.Offer(n.rig.t.Context(), id, vmm.Needs{}, []byte("record"))
	must(n.rig.t, err)
	return id
}

func (n *fake) take(from, sandbox string) error {
	where, err := n.member.Locate(context.Background(), from, sandbox)
	if err != nil || where.Offer == nil {
		return fmt.Errorf("not on offer: %w", err)
	}
	return n.member.Take(context.Background(), where.Offer, []byte("record"))
}

// crewOf is a team's nodes in their order.
func (r *rig) crewOf(team string) (crew []*fake) {
	for _, node := range r.Gateway.crewOf(team) {
		crew = append(crew, r.nodes[slices.IndexFunc(r.nodes, func(n *fake) bool { return n.ID == node.ID })])
	}
	return crew
}

func decode[T any](req *http.Request) (v T) {
	_ = json.NewDecoder(req.Body).Decode(&v) // the test sees what is missing
	return v
}

func say(w http.ResponseWriter, status int, body any) {
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the gateway may have hung up
}

func saying(status int, body any) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { say(w, status, body) }
}

// refusing replies with an error. headers are names and values in turn.
func refusing(status int, message string, headers ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for pair := range slices.Chunk(headers, 2) {
			w.Header().Set(pair[0], pair[1])
		}
		say(w, status, link.Failure{Code: status, Message: message})
	}
}

func hangingUp(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }
