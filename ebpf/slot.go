package ebpf

import (
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"os"
	"slices"
	"sync"

	"agentenv/ebpf/internal/namespace"
	"agentenv/internal/undo"
)

// Slot is one sandbox's network. It is safe for concurrent use.
type Slot struct {
	// These never change after Attach.
	network *Network
	addr    netip.Addr
	ns      *os.File
	gate    *gate

	mu       sync.Mutex
	closed   bool
	teardown undo.Stack
}

// Attach makes a slot whose tap uid may open. Its guest can only answer the
// node until SetPolicy. On error it undoes what it did.
func (n *Network) Attach(uid int) (*Slot, error) {
	if uid < 0 || uid >= math.MaxUint32 {
		return nil, fmt.Errorf("tap owner %d is not a uid", uid)
	}
	return n.attach(func(s *Slot) error { return addTap(s.addr, uid) })
}

// attach makes a slot, in whose namespace addGuestLink makes the link to the guest.
func (n *Network) attach(addGuestLink func(*Slot) error) (_ *Slot, err error) {
	n.life.RLock()
	defer n.life.RUnlock()
	if n.life.closed {
		return nil, ErrClosed
	}

	s := &Slot{network: n}
	defer s.teardown.OnError(&err)
	if s.addr, err = n.addresses.take(); err != nil {
		return nil, err
	}
	s.teardown.Push(func() error { return n.addresses.release(s.addr) })
	if err := s.build(addGuestLink); err != nil {
		return nil, fmt.Errorf("make the network of %s: %w", s.addr, err)
	}
	n.register(s)
	return s, nil
}

func (s *Slot) build(addGuestLink func(*Slot) error) (err error) {
	n := s.network
	if err := n.datapath.add(s.addr); err != nil {
		return err
	}
	s.teardown.Push(func() error { return n.datapath.remove(s.addr) })
	if s.ns, err = namespace.New(); err != nil {
		return err
	}
	s.teardown.Push(s.ns.Close)

	err = namespace.Do(s.ns, func() error {
		if err := disableIPv6("default"); err != nil {
			return err
		}
		if err := addGuestLink(s); err != nil {
			return fmt.Errorf("add the tap: %w", err)
		}
		if err := addVeth(s.addr, n.node); err != nil {
			return fmt.Errorf("add the veth: %w", err)
		}
		// The namespace would take the veth with it, but late, and not while a VMM holds it.
		s.teardown.Push(func() error { return n.onNode(func() error { return deleteLink(linkName(s.addr)) }) })
		return n.datapath.attach(s.addr, n.pins, &s.teardown)
	})
	if err != nil {
		return err
	}
	s.gate = newGate(n.datapath, s.addr)
	s.teardown.Push(s.gate.close)
	return n.onNode(func() error { return routeToSlot(n.cidr, s.addr) })
}

// Namespace is where the VMM runs and finds TapName. The slot owns the file.
func (s *Slot) Namespace() *os.File { return s.ns }

// Addr is the address at which the node reaches the guest.
func (s *Slot) Addr() netip.Addr { return s.addr }

// Ready is for once the VMM has opened the tap, before the first dial. Opening
// a tap leaves it to a kernel worker to start its queue, and a SYN that comes
// sooner is lost and costs a second. Ready does that work now.
func (s *Slot) Ready() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return ErrClosed
	}
	return namespace.Do(s.ns, syncTap)
}

// SetPolicy replaces the slot's policy in one step, and resets at both ends the
// TCP connections that the new one refuses. On error the old one stands.
func (s *Slot) SetPolicy(p Policy) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return ErrClosed
	}
	var flows []flow
	if len(p.Deny) > 0 && s.gate.assigned() {
		var err error
		if flows, err = s.markFlows(); err != nil {
			return err
		}
	}
	if err := s.gate.set(p); err != nil {
		return err
	}
	if err := s.prod(slices.DeleteFunc(flows, func(f flow) bool { return !s.gate.denies(f.peer.Addr()) })); err != nil {
		slog.Warn("idle connections that a policy refuses will end only when they are used", "address", s.addr, "error", err)
	}
	return nil
}

// Resolved lists, oldest first, the addresses that allowed names have opened. It works after Close too.
func (s *Slot) Resolved() []Resolved { return s.gate.resolved() }

// Trace reads the slot's counters and latest drops. After Close it gives the last that there were.
func (s *Slot) Trace() (Trace, error) { return s.gate.trace() }

// Stats is the counters of Trace.
func (s *Slot) Stats() (Stats, error) {
	t, err := s.Trace()
	return t.Stats, err
}

// Close cuts the guest off and removes the node's link, even if the VMM still
// runs. Closing twice does nothing.
func (s *Slot) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	err := s.teardown.Run()

	// Last, so that Network.Close waits for a slot that is half closed.
	s.network.slots.Lock()
	defer s.network.slots.Unlock()
	if s.network.slots.open[s.addr] == s { // the address may be another's by now
		delete(s.network.slots.open, s.addr)
	}
	return err
}
