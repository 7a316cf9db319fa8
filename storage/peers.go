package storage

import (
	"errors"
	"log/slog"
	"net"
	"strings"
	"sync"

	"agentenv/repo/peer"
)

// ShareArgs says how the cache is shared with other nodes. With no Config it is not.
type ShareArgs struct{ Config *peer.Config }

// exchange is the storage process's side of that. It outlives the daemon, with the members that it was last given.
type exchange struct {
	mu      sync.Mutex
	running *peer.Exchange // nil while the cache is not shared
	cfg     peer.Config
	address string
}

func (e *exchange) close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closeLocked()
}

func (e *exchange) closeLocked() {
	if e.running != nil {
		e.running.Close()
		e.running = nil
	}
}

func (e *exchange) satisfies(cfg peer.Config) bool {
	if cfg.Listen == e.address {
		cfg.Listen = e.cfg.Listen
	}
	return e.cfg.Equal(cfg)
}

// Share gives the address that it listens on.
func (s *service) Share(args ShareArgs, address *string) error {
	e, packed := &s.peers, s.layers.packed
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.running == nil || args.Config == nil || !e.satisfies(*args.Config) {
		packed.cache.SetPeers(nil)
		if e.closeLocked(); args.Config == nil {
			return nil
		}
		l, err := net.Listen("tcp", args.Config.Listen)
		if err != nil {
			return err
		}
		e.running, e.cfg, e.address = peer.Start(*args.Config, l, packed.lend), *args.Config, l.Addr().String()
		packed.cache.SetPeers(e.running)
	}
	*address = e.address
	return nil
}

func (s *service) SetPeers(members []peer.Member, _ *Empty) error {
	s.peers.mu.Lock()
	defer s.peers.mu.Unlock()
	if s.peers.running != nil {
		s.peers.running.SetMembers(members)
	}
	return nil
}

func (s *service) PeerStats(_ Empty, reply *peer.Stats) error {
	s.peers.mu.Lock()
	defer s.peers.mu.Unlock()
	if s.peers.running != nil {
		*reply = s.peers.running.Stats()
	}
	return nil
}

// sharing is what the daemon has said of peers, for a storage process that takes a dead one's place.
type sharing struct {
	mu      sync.Mutex // held while a process is told, or takes that place
	cfg     *peer.Config
	members []peer.Member
}

// Share has the cache shared with other nodes, or with nil no longer. It returns the address that they are
// served at, which is empty if they are not. The secret goes by the socket, since any user can read a command line.
func (c *Client) Share(cfg *peer.Config) (address string, err error) {
	c.sharing.mu.Lock()
	defer c.sharing.mu.Unlock()
	err = c.process.Load().call("Share", ShareArgs{cfg}, &address)
	if err != nil && strings.Contains(err.Error(), "can't find method") { // it is of an earlier release
		return "", nil
	}
	if c.sharing.cfg = nil; address != "" {
		if c.sharing.cfg = new(*cfg); strings.HasSuffix(cfg.Listen, ":0") {
			c.sharing.cfg.Listen = address // which has the port that is advertised
		}
	}
	return address, err
}

// SetPeers says who the other nodes are.
func (c *Client) SetPeers(members []peer.Member) error {
	c.sharing.mu.Lock()
	defer c.sharing.mu.Unlock()
	c.sharing.members = members
	if err := c.sharing.tell(c.process.Load()); !errors.Is(err, ErrDied) { // its successor will be told
		return err
	}
	return nil
}

// PeerStats describes the sharing of the cache. Its counts start again with the storage process.
func (c *Client) PeerStats() (stats peer.Stats, err error) {
	err = c.process.Load().call("PeerStats", Empty{}, &stats)
	return stats, err
}

func (s *sharing) tell(p *process) error {
	if s.cfg == nil {
		return nil
	}
	if err := p.call("Share", ShareArgs{s.cfg}, new(string)); err != nil {
		return err
	}
	return p.call("SetPeers", s.members, &Empty{})
}

// succeed puts p in the place of a storage process that has died.
func (c *Client) succeed(p *process) {
	c.sharing.mu.Lock()
	defer c.sharing.mu.Unlock()
	if err := c.sharing.tell(p); err != nil {
		slog.Error("the new storage process does not share its cache with other nodes", "error", err)
	}
	c.process.Store(p)
}
