package peer

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/sleep"
	"agentenv/repo/cache"
)

const (
	// looks is how often in a timeout a read sees whether its peer has been heard.
	looks = 4
	// slowAfter is how many timeouts a peer that is heard has, before the store is asked as well.
	slowAfter = 4

	// A peer is shunned for leastShun, and for twice as long each time that it fails within relapse of its
	// return. That is short, so that a store's odd slow reply does not add up. For bad bytes it is mostShun at once.
	leastShun = time.Second
	mostShun  = 5 * time.Minute
	relapse   = 30 * time.Second
	// probeEvery is how often one whose time is up is pinged.
	probeEvery  = time.Second
	pingTimeout = 5 * time.Second

	// idleFor is half the time after which a peer hangs up.
	idleFor = 2 * time.Minute
	// frameSize is well over HTTP/2's default, since each frame costs a switch between goroutines.
	frameSize = 256 << 10
)

// remote is another node, and a cache.Peer. All requests to it share a connection.
type remote struct {
	Member
	exchange  *Exchange
	seed      uint64
	transport *http.Transport
	life      context.Context // ends when it is no longer a member
	end       context.CancelFunc

	heard   atomic.Uint64 // counts the reads of its connections
	conns   sync.Map      // those that are open: one, unless another is taking its place
	pinging atomic.Bool
	shunned atomic.Bool // changes only under mu

	mu       sync.Mutex
	why      Reason // it is shunned
	penalty  time.Duration
	until    time.Time
	returned time.Time
}

func newRemote(e *Exchange, m Member) *remote {
	r := &remote{Member: m, exchange: e, seed: hashOf(m.ID)}
	r.life, r.end = context.WithCancel(context.Background())
	r.transport = &http.Transport{
		DialContext: r.dial, TLSClientConfig: e.cfg.Secret.Client(m.ID), Protocols: onlyHTTP2(),
		MaxConnsPerHost: 1, IdleConnTimeout: idleFor, DisableCompression: true,
		HTTP2: &http.HTTP2Config{MaxReadFrameSize: frameSize, StrictMaxConcurrentRequests: true},
	}
	return r
}

func onlyHTTP2() *http.Protocols {
	p := new(http.Protocols)
	p.SetHTTP2(true)
	return p
}

func (r *remote) dial(ctx context.Context, network, _ string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: pingTimeout}).DialContext(ctx, network, r.Address)
	if err != nil {
		return nil, err
	}
	c := listened{conn, r}
	if r.conns.Store(c, nil); r.life.Err() != nil {
		return nil, errors.Join(r.life.Err(), c.Close())
	}
	return c, nil
}

type listened struct {
	net.Conn
	to *remote
}

func (c listened) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.to.heard.Add(1)
	}
	return n, err
}

func (c listened) Close() error {
	c.to.conns.Delete(c)
	return c.Conn.Close()
}

// hangUp fails the requests that are out.
func (r *remote) hangUp() {
	for c := range r.conns.Range {
		c.(listened).Close()
	}
}

func (r *remote) retire() {
	r.end()
	r.hangUp()
}

// Ask is a cache.Peer's.
func (r *remote) Ask(ctx context.Context, w cache.Want, p []byte, slow func()) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go r.watch(ctx, cancel, slow)
	err := r.fetch(ctx, w, p)
	if err == nil {
		r.exchange.received.Add(int64(len(p)))
		return nil
	}
	why, known := errors.AsType[Reason](err)
	switch cause := context.Cause(ctx); {
	case known && (why == Busy || why == Failed):
	case errors.Is(cause, Silent):
		why = r.shun(Silent, nil)
	case errors.Is(cause, cache.ErrOutrun):
		why = r.shun(Slow, nil)
	case cause != nil || r.life.Err() != nil: // which is no fault of the peer's
		return err
	case known:
		why = r.shun(why, nil)
	default:
		why = r.shun(Unreachable, err)
	}
	r.exchange.passedOver[why].Add(1)
	return why
}

// Blame is a cache.Peer's.
func (r *remote) Blame() { r.exchange.passedOver[r.shun(Corrupt, nil)].Add(1) }

func (r *remote) post(ctx context.Context, route string, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://peer"+route, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	return r.transport.RoundTrip(req)
}

func (r *remote) fetch(ctx context.Context, w cache.Want, p []byte) error {
	body, err := json.Marshal(w)
	if err != nil {
		return err
	}
	resp, err := r.post(ctx, routeChunks, body)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	switch {
	case resp.StatusCode == http.StatusServiceUnavailable:
		return Busy
	case resp.StatusCode == http.StatusBadGateway:
		return Failed
	case resp.StatusCode != http.StatusOK:
		return fmt.Errorf("it answers %s", resp.Status)
	case resp.ContentLength != int64(len(p)):
		return Corrupt
	}
	_, err = io.ReadFull(resp.Body, p)
	return err
}

func (r *remote) ping() error {
	ctx, cancel := context.WithTimeout(r.life, pingTimeout)
	defer cancel()
	resp, err := r.post(ctx, routePing, nil)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// watch follows a request until ctx ends. It counts its looks and not the
// time, so that a stall of this process is not taken for the peer's.
func (r *remote) watch(ctx context.Context, giveUp context.CancelCauseFunc, slow func()) {
	every, heard := r.exchange.cfg.Timeout/looks, r.heard.Load()
	for all, quiet := 1, 0; sleep.For(ctx, every); all++ {
		if quiet++; r.heard.Load() != heard {
			heard, quiet = r.heard.Load(), 0
		}
		switch {
		case quiet == looks:
			giveUp(Silent)
		case all == looks*slowAfter:
			slow()
		}
		if quiet > 0 && r.pinging.CompareAndSwap(false, true) {
			go func() {
				defer r.pinging.Store(false)
				_ = r.ping() // its answer is heard
			}()
		}
	}
}

// shun returns the reason that stands, since the first failure brings down the other requests too.
func (r *remote) shun(why Reason, cause error) Reason {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.shunned.Load() && (why != Corrupt || r.why == Corrupt) {
		return r.why
	}
	switch {
	case why == Corrupt:
		r.penalty = mostShun
	case time.Since(r.returned) < relapse:
		r.penalty = min(2*r.penalty, mostShun)
	default:
		r.penalty = leastShun
	}
	r.why, r.until = why, time.Now().Add(r.penalty)
	attrs := []any{"node", r.ID, "address", r.Address, "reason", why, "atLeast", r.penalty}
	if cause != nil {
		attrs = append(attrs, "error", cause)
	}
	slog.Warn("a peer is passed over", attrs...)
	if !r.shunned.Swap(true) {
		go r.awaitReturn()
	}
	return why
}

func (r *remote) awaitReturn() {
	for r.hangUp(); sleep.For(r.life, probeEvery); {
		r.mu.Lock()
		until := r.until
		r.mu.Unlock()
		if time.Now().Before(until) {
			continue
		}
		if r.ping() != nil {
			r.hangUp() // it may be stuck in its handshake
		} else if r.readmit(until) {
			return
		}
	}
}

// readmit does nothing if the peer has been shunned for longer since it was pinged.
func (r *remote) readmit(until time.Time) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.until.Equal(until) {
		return false
	}
	r.returned = time.Now()
	r.shunned.Store(false)
	slog.Info("a peer is used again", "node", r.ID)
	return true
}
