// Package peer carries chunks between the caches of a cluster's nodes, so that the store is read once for all.
//
// Each stripe of a layer has an owner, by rendezvous hashing over the members that are not shunned.
// The owner reads through its own cache. Nodes need not agree on who that is: each serves
// whatever it is asked, and a disagreement costs only another read of the store.
//
// Invariants:
//   - Both ends of a connection have the cluster's secret. The bytes are the cache's to check.
//   - A peer is silent only if nothing at all comes from it, so one that waits for the store is not.
//   - No read waits for a shunned peer. It comes back when its time is up and it answers a ping.
package peer

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/trust"
	"agentenv/repo/cache"
)

// The routes, on HTTP/2. A request that another release would read otherwise needs a new one.
const (
	routeChunks = "/chunks/1" // takes a cache.Want in JSON, and gives its bytes
	routePing   = "/ping"
)

// Member is a node that serves its cache.
type Member struct{ ID, Address string }

// Config describes this node's part.
type Config struct {
	Self, Listen string
	Secret       *trust.Secret
	// Timeout is how long a peer may be silent while a read waits for it.
	Timeout time.Duration
	// SendRate bounds the bytes a second that are sent to all peers. Zero is no limit.
	SendRate int64
}

// Equal reports whether an exchange with one would do for the other.
func (c Config) Equal(other Config) bool {
	same := c.Secret.Equal(other.Secret)
	c.Secret = other.Secret
	return same && c == other
}

// Reason is why a peer was passed over for the store.
type Reason string

// The reasons. All but the last two have the peer shunned.
const (
	Corrupt     Reason = "corrupt"     // its bytes were wrong
	Silent      Reason = "silent"      // nothing came from it for Config.Timeout
	Slow        Reason = "slow"        // the store was asked much later, and still answered first
	Unreachable Reason = "unreachable" // the connection failed, or it has another secret
	Busy        Reason = "busy"        // it is sending all that it may
	Failed      Reason = "failed"      // it could not read the store
)

// Reasons is every reason.
var Reasons = []Reason{Corrupt, Silent, Slow, Unreachable, Busy, Failed}

func (r Reason) Error() string { return string(r) }

// Stats describes an exchange, and counts what it has done since Start.
type Stats struct {
	Usable, Shunned int
	Received, Sent  int64            // bytes of chunks
	PassedOver      map[Reason]int64 // this node's requests
	Refused         int64            // others' requests, which found it busy
}

// Exchange serves a node's cache, and is its cache.Peers. It is safe for concurrent use.
type Exchange struct {
	cfg     Config
	seed    uint64 // this node's
	server  *server
	closing sync.Once

	setting sync.Mutex // held while remotes is replaced
	remotes atomic.Pointer[[]*remote]

	received   atomic.Int64
	passedOver map[Reason]*atomic.Int64
}

// Lender is cache.Cache.Lend, with the store that it reads.
type Lender func(context.Context, cache.Want) ([]byte, error)

// Start serves on a listener, which is then the exchange's. It has no peers yet.
func Start(cfg Config, l net.Listener, lend Lender) *Exchange {
	e := &Exchange{cfg: cfg, seed: hashOf(cfg.Self), server: serve(cfg, l, lend), passedOver: map[Reason]*atomic.Int64{}}
	e.remotes.Store(new([]*remote))
	for _, why := range Reasons {
		e.passedOver[why] = new(atomic.Int64)
	}
	return e
}

// Close ends the requests both ways, and returns once nothing is being lent.
func (e *Exchange) Close() {
	e.SetMembers(nil)
	e.closing.Do(e.server.close)
}

// SetMembers says who the peers are. This node may be among them. One that stays, stays shunned if it was.
func (e *Exchange) SetMembers(members []Member) {
	e.setting.Lock()
	defer e.setting.Unlock()
	old := map[Member]*remote{}
	for _, r := range *e.remotes.Load() {
		old[r.Member] = r
	}
	var next []*remote
	for _, m := range members {
		if r := old[m]; r != nil {
			next = append(next, r)
			delete(old, m)
		} else if m.ID != e.cfg.Self {
			next = append(next, newRemote(e, m))
		}
	}
	e.remotes.Store(&next)
	for _, r := range old {
		r.retire()
	}
}

// Owner is a cache.Peers'. All who shun a stripe's owner choose the same in its place.
func (e *Exchange) Owner(layer string, stripe int64) (owner cache.Peer) {
	key := mix(hashOf(layer) + uint64(stripe))
	best := mix(key ^ e.seed)
	for _, r := range *e.remotes.Load() {
		if score := mix(key ^ r.seed); score > best && !r.shunned.Load() {
			owner, best = r, score
		}
	}
	return owner
}

func hashOf(text string) uint64 {
	sum := sha256.Sum256([]byte(text))
	return binary.LittleEndian.Uint64(sum[:])
}

// mix is SplitMix64's finalizer. Nodes of different releases choose the same owners only while it stays as it is.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// Stats may be called at any time.
func (e *Exchange) Stats() Stats {
	st := Stats{Received: e.received.Load(), Sent: e.server.sent.Load(), Refused: e.server.refused.Load(), PassedOver: map[Reason]int64{}}
	for why, n := range e.passedOver {
		st.PassedOver[why] = n.Load()
	}
	for _, r := range *e.remotes.Load() {
		if r.shunned.Load() {
			st.Shunned++
		} else {
			st.Usable++
		}
	}
	return st
}
