// Package link carries requests from one process of a cluster to another, over TLS that proves both.
//
// A request may take as long as it likes, so silence alone is no failure. While one waits, the
// peer is asked for a handshake now and then, and the request is given up if that goes unanswered.
// Its error says whether the peer may have acted on it.
package link

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/internal/trust"
)

// Errors that callers tell apart.
var (
	// ErrNotSent means that the peer has not seen the request.
	ErrNotSent = errors.New("it is unreachable")
	// ErrNoReply means that it may have.
	ErrNoReply = errors.New("it did not answer")
)

// These are variables so that tests need not wait.
var (
	dialTimeout = 5 * time.Second
	// quietFor is how long a request waits before the peer is probed, and again between probes.
	quietFor = 2 * time.Second
)

// Peer is a node or a scheduler.
type Peer struct {
	ID      string `json:"id"`
	Address string `json:"address"`
}

// Links is one process's links to its peers. It is safe for concurrent use.
type Links struct {
	secret *trust.Secret
	life   context.Context
	end    context.CancelFunc

	mu    sync.RWMutex
	links map[string]*Link // by id
}

// New returns links that have no connection yet.
func New(secret *trust.Secret) *Links {
	ls := &Links{secret: secret, links: map[string]*Link{}}
	ls.life, ls.end = context.WithCancel(context.Background())
	go ls.trim()
	return ls
}

// Close closes the idle connections, and each other as its request ends.
func (ls *Links) Close() { ls.end() }

// To returns the link to a peer. It is not to be kept from one request to the next.
func (ls *Links) To(peer Peer) *Link {
	ls.mu.RLock()
	l := ls.links[peer.ID]
	ls.mu.RUnlock()
	if l != nil && l.peer == peer {
		return l
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l = ls.links[peer.ID]; l == nil || l.peer != peer {
		if l != nil {
			l.retire()
		}
		l = &Link{peer: peer, tls: ls.secret.Client(peer.ID), life: ls.life, used: time.Now()}
		ls.links[peer.ID] = l
	}
	return l
}

// trim closes the connections, and forgets the peers, that have not been used for idleFor.
func (ls *Links) trim() {
	for open := true; open; {
		select {
		case <-time.After(idleFor / 4):
		case <-ls.life.Done():
			open = false
		}
		stale := time.Now().Add(-idleFor)
		ls.mu.Lock()
		for id, l := range ls.links {
			if used := l.closeIdle(stale); !open || used.Before(stale) {
				l.retire()
				delete(ls.links, id)
			}
		}
		ls.mu.Unlock()
	}
}

// Link is the connections to one peer.
type Link struct {
	peer   Peer
	tls    *tls.Config
	life   context.Context
	probes singleflight.Group

	mu      sync.Mutex
	idle    []*Conn // oldest first
	used    time.Time
	heard   time.Time
	silent  error // why, from a dial that timed out until one that does not
	retired bool
}

// Silent reports whether the peer has stopped answering, so that a request would fail at once.
func (l *Link) Silent() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.silent != nil
}

// Get returns a connection on which a request may begin. Its error is ErrNotSent.
func (l *Link) Get(ctx context.Context) (*Conn, error) {
	for {
		c, silent := l.pop()
		switch {
		case silent != nil:
			return nil, l.failure(ErrNotSent, silent)
		case c == nil:
			c, err := l.dial(ctx)
			return c, l.failure(ErrNotSent, err)
		case c.open():
			return c, nil
		}
		c.Close()
	}
}

func (l *Link) failure(kind, cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("%s at %s: %w: %w", l.peer.ID, l.peer.Address, kind, cause)
}

func (l *Link) dial(ctx context.Context) (*Conn, error) {
	bounded, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	tcp, err := new(net.Dialer).DialContext(bounded, "tcp", l.peer.Address)
	var c *Conn
	if err == nil {
		c = &Conn{Conn: tls.Client(tcp, l.tls), TCP: tcp.(*net.TCPConn), link: l}
		if err = c.HandshakeContext(bounded); err != nil {
			tcp.Close()
			c = nil
		}
	}
	if ctx.Err() == nil {
		l.learn(err)
	}
	return c, err
}

// learn takes the outcome of a dial. A refusal costs the next request nothing, so only silence is remembered.
func (l *Link) learn(err error) {
	timeout, _ := errors.AsType[net.Error](err)
	l.mu.Lock()
	defer l.mu.Unlock()
	was := l.silent
	switch l.silent = nil; {
	case err == nil:
		l.heard = time.Now()
	case timeout != nil && timeout.Timeout():
		if l.silent = err; was == nil {
			go l.awaitReturn()
		}
	}
}

func (l *Link) awaitReturn() {
	l.closeIdle(time.Now())
	for l.life.Err() == nil {
		l.mu.Lock()
		over := l.silent == nil || l.retired
		l.mu.Unlock()
		if over {
			return
		}
		_ = l.probe() // learn has the outcome
	}
}

// probe returns nil if the peer has answered anyone lately, or answers now.
func (l *Link) probe() error {
	l.mu.Lock()
	lately := l.silent == nil && time.Since(l.heard) < quietFor
	l.mu.Unlock()
	if lately {
		return nil
	}
	_, err, _ := l.probes.Do("", func() (any, error) {
		c, err := l.dial(l.life)
		if err == nil {
			c.Close()
		}
		return nil, err
	})
	return err
}

// Watch calls giveUp, with an ErrNoReply, if the peer falls silent before stop is called.
func (l *Link) Watch(giveUp func(error)) (stop func()) {
	var mu sync.Mutex
	var timer *time.Timer // nil once stopped
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(quietFor, func() {
		err := l.probe() // one that refuses connections may be finishing its requests
		mu.Lock()
		defer mu.Unlock()
		switch {
		case timer == nil:
		case err != nil && l.Silent():
			giveUp(l.failure(ErrNoReply, err))
		default:
			timer.Reset(quietFor)
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		if timer != nil {
			timer.Stop()
			timer = nil
		}
	}
}
