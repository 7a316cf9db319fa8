package ebpf

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"agentenv/ebpf/internal/namespace"
)

// orphans are the slots of a crashed server that have been kept, and that nothing has adopted yet.
type orphans struct {
	mu sync.Mutex
	// slots has, for each, the addresses that its allowed names had opened.
	slots map[netip.Addr][]inherited
}

// inherited is an address from an earlier server's rules, which have no room for names.
type inherited struct {
	addr    netip.Addr
	pattern uint32 // patternSum of the domain that opened it
}

func (o *orphans) list() []netip.Addr {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.slots))
}

func (o *orphans) take(addr netip.Addr) (opened []inherited, ok bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	opened, ok = o.slots[addr]
	delete(o.slots, addr)
	return opened, ok
}

func checkKeep(cidr netip.Prefix, keep []netip.Addr) error {
	for _, addr := range keep {
		if !cidr.Contains(addr) {
			return fmt.Errorf("a sandbox is still running at %s, outside the network %s: start with the earlier range", addr, cidr)
		}
	}
	return nil
}

// findOrphans notes which of keep are still there. It runs in the node's namespace, before the pins are cleared.
func (n *Network) findOrphans(keep []netip.Addr, pinRoot string) error {
	if ours, err := ownRoute(n.cidr); ours == nil || len(keep) == 0 {
		return err
	}
	opened := pinsOf(pinRoot, n.cidr).resolvedAddresses()
	found := map[netip.Addr][]inherited{}
	for _, addr := range keep {
		if _, err := netlink.LinkByName(linkName(addr)); err == nil {
			found[addr] = opened[slotNumber(addr)]
		} else if !errors.As(err, new(netlink.LinkNotFoundError)) {
			return err
		}
	}
	n.orphans.slots = found
	n.addresses.reserve(n.orphans.list())
	return nil
}

// Adopt takes over a slot of Config.Keep, and its namespace ns. Its links move to this
// network's programs, under p, and its counters start again. On error the slot is gone and ns is closed.
func (n *Network) Adopt(addr netip.Addr, ns *os.File, p Policy) (_ *Slot, err error) {
	n.life.RLock()
	defer n.life.RUnlock()
	s := &Slot{network: n, addr: addr, ns: ns}
	defer s.teardown.OnError(&err)
	s.teardown.Push(ns.Close)
	if n.life.closed {
		return nil, ErrClosed
	}
	opened, ok := n.orphans.take(addr)
	if !ok {
		return nil, fmt.Errorf("no network was kept at %s", addr)
	}
	s.teardown.Push(func() error { return n.addresses.release(addr) })
	p.Resolved = slices.Concat(p.Resolved, newDomains(p.Domains).recognize(opened))
	if err := s.takeOver(p); err != nil {
		return nil, fmt.Errorf("adopt the network of %s: %w", addr, err)
	}
	n.register(s)
	return s, nil
}

func (s *Slot) takeOver(p Policy) error {
	n := s.network
	s.teardown.Push(func() error { return n.removeSlot(s.addr) })
	if err := n.datapath.add(s.addr); err != nil {
		return err
	}
	s.teardown.Push(func() error { return n.datapath.remove(s.addr) })
	s.gate = newGate(n.datapath, s.addr)
	s.teardown.Push(s.gate.close)
	if err := s.gate.set(p); err != nil {
		return err
	}
	err := namespace.Do(s.ns, func() error {
		_, err := netlink.LinkByIndex(int(vethIndex(s.addr)))
		return err
	})
	if err != nil {
		return fmt.Errorf("the namespace is another's: %w", err)
	}
	return n.datapath.reattach(s.addr, n.pins, &s.teardown)
}

// removeSlot removes what is left of a slot on the node, and of its pins.
func (n *Network) removeSlot(addr netip.Addr) error {
	return errors.Join(n.onNode(func() error { return deleteLink(linkName(addr)) }), n.pins.removeLinks(addr))
}

// Disown removes the slots of Config.Keep that have not been adopted.
func (n *Network) Disown() error {
	n.life.RLock()
	defer n.life.RUnlock()
	return n.disown()
}

func (n *Network) disown() (failures error) {
	for _, addr := range n.orphans.list() {
		if _, ok := n.orphans.take(addr); ok {
			failures = errors.Join(failures, n.removeSlot(addr), n.addresses.release(addr))
		}
	}
	return failures
}
