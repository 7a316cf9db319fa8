package peer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/internal/testenv"
	"agentenv/internal/trust"
	"agentenv/layer"
	"agentenv/repo/cache"
)

var must, eventually = testenv.Must, testenv.Eventually

// never is a timeout that a busy machine does not reach.
const never = time.Minute

func secretOf(t *testing.T, letter string) Config {
	secret, err := trust.New(strings.Repeat(letter, trust.MinLength))
	must(t, err)
	return Config{Secret: secret, Timeout: never}
}

// image is a layer that maps all of its bytes.
type image struct{ *bytes.Reader }

func (i image) Extents() []layer.Extent { return []layer.Extent{{Length: i.Size()}} }

// packed is a layer in the store.
type packed struct {
	name       string
	want, file []byte
	seal       layer.Seal
}

// fleet is nodes with real caches and real TLS between them, and the store that they share.
type fleet struct {
	*testing.T
	nodes   []*node
	layers  sync.Map
	fetched atomic.Int64
}

func newFleet(t *testing.T, nodes int, cfg Config) *fleet {
	f := &fleet{T: t}
	for range nodes {
		f.add(cfg, 64<<20)
	}
	f.introduce(f.nodes...)
	return f
}

func (f *fleet) introduce(nodes ...*node) {
	var members []Member
	for _, n := range nodes {
		members = append(members, n.Member)
	}
	for _, n := range f.nodes {
		n.SetMembers(members)
	}
}

// pack stores a layer that is half as long when it is compressed.
func (f *fleet) pack(name string, size int) *packed {
	p := &packed{name: name, want: make([]byte, size)}
	var seed [32]byte
	copy(seed[:], name)
	_, _ = rand.NewChaCha8(seed).Read(p.want)
	for i := 0; i < size; i += 512 {
		copy(p.want[i+256:i+512], p.want[i:])
	}
	return f.store(p, image{bytes.NewReader(p.want)})
}

func (f *fleet) store(p *packed, l layer.Layer) *packed {
	var file bytes.Buffer
	sealed, err := layer.PackAndKeep(f.Context(), &file, l, nil)
	must(f, err)
	p.file, p.seal = file.Bytes(), sealed.Seal
	f.layers.Store(p.name, p)
	return p
}

// cost is what the store serves during work.
func (f *fleet) cost(work func()) int64 {
	before := f.fetched.Load()
	work()
	return f.fetched.Load() - before
}

// hook may change bytes on their way, hold them up, or fail.
type hook struct {
	atomic.Pointer[func(context.Context, []byte) error]
}

func (h *hook) set(fn func(context.Context, []byte) error) { h.Store(&fn) }

func (h *hook) run(ctx context.Context, p []byte) error {
	if fn := h.Load(); fn != nil && *fn != nil {
		return (*fn)(ctx, p)
	}
	return nil
}

func flip(_ context.Context, p []byte) error {
	p[len(p)/2] ^= 1
	return nil
}

func hang(ctx context.Context, _ []byte) error {
	<-ctx.Done()
	return ctx.Err()
}

type node struct {
	*Exchange
	Member
	fleet             *fleet
	cache             *cache.Cache
	fromStore, toPeer hook
	// frozen is held to have it read nothing from the network, as a stopped process would.
	frozen sync.RWMutex
}

func (f *fleet) add(cfg Config, limit int64) *node {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(f, err)
	cfg.Self = fmt.Sprint("node", len(f.nodes))
	n := &node{Member: Member{cfg.Self, l.Addr().String()}, fleet: f, cache: cache.New(cache.Config{Dir: f.TempDir(), Limit: limit})}
	n.Exchange = Start(cfg, freezable{l, &n.frozen}, func(ctx context.Context, w cache.Want) ([]byte, error) {
		data, err := n.cache.Lend(ctx, w, n.fetcher(w.Layer))
		if err != nil {
			return nil, err
		}
		return data, n.toPeer.run(ctx, data)
	})
	n.cache.SetPeers(n.Exchange)
	f.Cleanup(func() {
		n.Close()
		must(f, n.cache.Close())
	})
	f.nodes = append(f.nodes, n)
	return n
}

func (n *node) freeze() (thaw func()) {
	n.frozen.Lock()
	thaw = sync.OnceFunc(n.frozen.Unlock)
	n.fleet.Cleanup(thaw)
	return thaw
}

type freezable struct {
	net.Listener
	frozen *sync.RWMutex
}

func (l freezable) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return frozenConn{conn, l.frozen}, err
}

type frozenConn struct {
	net.Conn
	frozen *sync.RWMutex
}

func (c frozenConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.frozen.RLock()
	defer c.frozen.RUnlock()
	return n, err
}

func (n *node) fetcher(name string) func(context.Context, []byte, int64) error {
	return func(ctx context.Context, p []byte, off int64) error {
		stored, ok := n.fleet.layers.Load(name)
		if !ok {
			return fmt.Errorf("the store has no %s", name)
		}
		if _, err := bytes.NewReader(stored.(*packed).file).ReadAt(p, off); err != nil {
			return err
		}
		n.fleet.fetched.Add(int64(len(p)))
		return n.fromStore.run(ctx, p)
	}
}

func (n *node) open(p *packed) (*cache.Opened, error) {
	return n.cache.Open(n.fleet.Context(), cache.Object{Name: p.name, Digest: p.name, Size: int64(len(p.file)), Seal: p.seal, Fetch: n.fetcher(p.name)})
}

// read fails the test unless the whole layer reads right, in steps of a size.
func (n *node) read(p *packed, step int) {
	n.fleet.Helper()
	opened, err := n.open(p)
	if err == nil {
		defer opened.Close()
		var got bytes.Buffer
		_, err = io.CopyBuffer(struct{ io.Writer }{&got}, io.NewSectionReader(opened.Layer, 0, int64(len(p.want))), make([]byte, step))
		if err == nil && !bytes.Equal(got.Bytes(), p.want) {
			err = errors.New("its bytes are wrong")
		}
	}
	if err != nil {
		n.fleet.Errorf("%s reads %s: %v", n.ID, p.name, err)
	}
}

// owned returns a name, with the prefix, whose index n takes to be owner's, and its first MiB too.
func (n *node) owned(prefix string, owner *node) string {
	for i := 0; ; i++ {
		name := fmt.Sprint(prefix, i)
		if n.ownerOf(name, -1) == owner.ID && n.ownerOf(name, 0) == owner.ID {
			return name
		}
	}
}

func (n *node) ownerOf(layer string, stripe int64) string {
	if r, ok := n.Owner(layer, stripe).(*remote); ok {
		return r.ID
	}
	return n.ID
}

// passedOver fails the test unless the node has passed a peer over for that reason and no other.
func (n *node) passedOver(want Reason) {
	n.fleet.Helper()
	st := n.Stats()
	for why, count := range st.PassedOver {
		if (count > 0) != (why == want) {
			n.fleet.Errorf("%s has %+v, and should have passed over only for %q", n.ID, st, want)
			return
		}
	}
}

func (n *node) hasShunned(want int) {
	n.fleet.Helper()
	if st := n.Stats(); st.Shunned != want {
		n.fleet.Errorf("%s has %+v, and should shun %d", n.ID, st, want)
	}
}
