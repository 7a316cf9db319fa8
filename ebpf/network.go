// Package ebpf gives each sandbox a network: a namespace with a tap for the VMM
// and a veth to the node, joined by two tcx programs that all sandboxes share.
//
// Invariants:
//   - Every guest has the address api.GuestAddr. The node knows it as
//     Slot.Addr, and only the node's own packets reach it from api.GatewayAddr.
//   - A guest can open connections to the DNS forwarder, to the operator's open
//     ranges, and to the public addresses that its policy allows and that are not
//     the node's. With no policy it can open none. Only the node can open one to a guest.
//   - Each packet is judged by the whole of one policy.
//   - A slot's namespace has no address or route, so without its programs
//     nothing passes. Pinned, they go on enforcing after a crash.
//   - No netfilter rule names a single sandbox.
//   - An address has no conntrack entries when a slot gets it.
//
// Lock order: Network.life, Slot.mu, then gate.mu or addressPool.scrubbing, addressPool.mu.
// No lock is taken under Network.slots, orphans.mu or under those of the DNS forwarder.
package ebpf

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"agentenv/ebpf/internal/namespace"
	"agentenv/internal/undo"
)

// DefaultCIDR avoids the defaults of Docker, Podman, Kubernetes and the large clouds.
var DefaultCIDR = netip.MustParsePrefix("10.117.0.0/16")

// ErrClosed is returned by a Network or Slot that has been closed.
var ErrClosed = errors.New("sandbox network is closed")

// Config configures a Network. The zero value is usable.
type Config struct {
	// CIDR is a private range, from /16 to /30. Its first host address is the
	// node's and the others go to sandboxes. Unset, it is DefaultCIDR.
	CIDR netip.Prefix
	// Resolvers answer the guests' DNS queries. Empty, they are the node's own.
	Resolvers []netip.AddrPort
	// Open is what every guest may reach, private or not.
	Open []OpenRange
	// Pins is where the network mounts a bpffs of its own, and pins its programs,
	// maps and links. If it is empty, they end with the process.
	Pins string
	// Keep is slots of a crashed server that go on working, under their old programs,
	// until Adopt or Disown. An Open that fails leaves them too.
	Keep []netip.Addr
}

// Network is the node's side of every sandbox's network. It is safe for concurrent use.
type Network struct {
	// These never change after Open.
	cidr      netip.Prefix
	node      *os.File // the namespace that Open was called in
	opened    []OpenRange
	pins      pins
	datapath  *datapath
	forwarder *forwarder
	addresses *addressPool

	orphans orphans
	life    struct {
		sync.RWMutex // read-held throughout Attach
		closed       bool
		teardown     undo.Stack
	}
	slots struct {
		sync.Mutex
		open map[netip.Addr]*Slot
	}
}

// Open prepares the caller's network namespace for sandboxes, after removing
// whatever a crashed server with the same CIDR left there and Keep does not name.
func Open(cfg Config) (_ *Network, err error) {
	n := &Network{cidr: cfg.CIDR, opened: slices.Clone(cfg.Open)}
	if n.cidr == (netip.Prefix{}) {
		n.cidr = DefaultCIDR
	}
	if err := errors.Join(validate(n.cidr, cfg.Resolvers), CheckOpenRanges(n.cidr, cfg.Open), checkKeep(n.cidr, cfg.Keep)); err != nil {
		return nil, err
	}
	n.slots.open = map[netip.Addr]*Slot{}
	n.addresses = newAddressPool(n.cidr, func(stale func(netip.Addr) bool) error {
		return n.onNode(func() error { return forgetFlows(stale) })
	})

	teardown := &n.life.teardown
	defer teardown.OnError(&err)
	if n.node, err = namespace.Current(); err != nil {
		return nil, err
	}
	teardown.Push(n.node.Close)
	if err := n.start(cfg); err != nil {
		return nil, fmt.Errorf("sandbox network %s: %w", n.cidr, err)
	}
	return n, nil
}

func validate(cidr netip.Prefix, resolvers []netip.AddrPort) error {
	// Private ranges are denied to guests, which keeps them from each other.
	private := cidr.Addr().IsPrivate() || sharedRange.Contains(cidr.Addr())
	switch {
	case !cidr.Addr().Is4() || cidr.Bits() < 16 || cidr.Bits() > 30:
		return fmt.Errorf("sandbox network %s: want an IPv4 range from /16 to /30", cidr)
	case cidr != cidr.Masked():
		return fmt.Errorf("sandbox network %s has host bits set: did you mean %s?", cidr, cidr.Masked())
	case !private:
		return fmt.Errorf("sandbox network %s is not a private range", cidr)
	}
	for _, r := range resolvers {
		if !r.IsValid() || r.Port() == 0 {
			return fmt.Errorf("resolver %s needs an address and a port", r)
		}
	}
	return nil
}

// start runs on the caller's thread, which is in the node's namespace.
func (n *Network) start(cfg Config) error {
	teardown := &n.life.teardown
	claim, err := claimRange(n.cidr)
	if err != nil {
		return err
	}
	teardown.Push(claim.Close)
	if err := n.findOrphans(cfg.Keep, cfg.Pins); err != nil {
		return fmt.Errorf("find what an earlier server left: %w", err)
	}
	if err := sweep(n.cidr, n.orphans.list()); err != nil {
		return fmt.Errorf("remove what an earlier server left: %w", err)
	}
	routed := len(n.orphans.list()) > 0
	if !routed {
		if err := checkOverlap(n.cidr); err != nil {
			return err
		}
	}
	teardown.Push(func() error { return n.onNode(func() error { return sweep(n.cidr, n.orphans.list()) }) })
	if !routed {
		if err := addRoutes(n.cidr); err != nil {
			return err
		}
	}

	forwarder, err := listenDNS(n.node, n.cidr, cfg.Resolvers, n.gateOf)
	if err != nil {
		return fmt.Errorf("start the DNS forwarder: %w", err)
	}
	n.forwarder = forwarder
	teardown.Push(forwarder.close)
	if n.datapath, err = loadDatapath(n.cidr, forwarder.ports, n.opened); err != nil {
		return err
	}
	teardown.Push(n.datapath.Close)
	if n.pins, err = mountPins(cfg.Pins, n.cidr, n.orphans.list, teardown); err != nil {
		return err
	}
	if err := n.datapath.pin(n.pins); err != nil {
		return err
	}

	if err := addTable(n.cidr, forwarder.ports, n.opened); err != nil {
		return fmt.Errorf("add the nftables table: %w", err)
	}
	if err := addExemptions(n.cidr); err != nil {
		return fmt.Errorf("exempt sandboxes from the firewall's drop policy: %w", err)
	}
	return enableForwarding()
}

func (n *Network) onNode(fn func() error) error { return namespace.Do(n.node, fn) }

func (n *Network) register(s *Slot) {
	n.slots.Lock()
	defer n.slots.Unlock()
	n.slots.open[s.addr] = s
}

// gateOf returns the gate of the slot at addr, or nil.
func (n *Network) gateOf(addr netip.Addr) *gate {
	n.slots.Lock()
	defer n.slots.Unlock()
	if s := n.slots.open[addr]; s != nil {
		return s.gate
	}
	return nil
}

// Pins is the range's directory in the bpffs, if there is one. Close removes all that is in it.
func (n *Network) Pins() string { return string(n.pins) }

// OpenRanges returns what Config.Open was.
func (n *Network) OpenRanges() []OpenRange { return slices.Clone(n.opened) }

// Close closes every slot, then removes the pins, routes and nftables rules. IP
// forwarding stays on, since others may have come to rely on it.
func (n *Network) Close() error {
	n.life.Lock()
	defer n.life.Unlock()
	n.life.closed = true

	n.slots.Lock()
	open := slices.Collect(maps.Values(n.slots.open))
	n.slots.Unlock()
	var closing errgroup.Group
	closing.SetLimit(16) // each takes a thread, and mostly waits for the kernel
	for _, s := range open {
		closing.Go(s.Close)
	}
	return errors.Join(closing.Wait(), n.disown(), n.life.teardown.Run())
}
