package ebpf

import (
	"fmt"
	"math"
	"net/netip"
	"os"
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

	mu       sync.Mutex
	closed   bool
	teardown undo.Stack
}

// Stats is a slot's traffic since Attach, from the guest's point of view.
type Stats struct{ Sent, Received Counters }

// Counters counts the frames of one direction. A GSO frame counts once.
type Counters struct {
	// Bytes and Packets passed the programs. Bytes includes Ethernet headers.
	Bytes, Packets uint64
	// Drops were refused by them. What the node's nftables table refuses later
	// is not among these.
	Drops uint64
}

// Attach makes a slot whose tap uid may open. On error it undoes what it did.
func (n *Network) Attach(uid int) (_ *Slot, err error) {
	if uid < 0 || uid >= math.MaxUint32 {
		return nil, fmt.Errorf("tap owner %d is not a uid", uid)
	}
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
	if err := s.build(uid); err != nil {
		return nil, fmt.Errorf("make the network of %s: %w", s.addr, err)
	}
	n.slots.Lock()
	defer n.slots.Unlock()
	n.slots.open[s] = struct{}{}
	return s, nil
}

func (s *Slot) build(uid int) (err error) {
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
		if err := addTap(s.addr, uid); err != nil {
			return fmt.Errorf("add the tap: %w", err)
		}
		if err := addVeth(s.addr, n.node); err != nil {
			return fmt.Errorf("add the veth: %w", err)
		}
		// The namespace would take the veth with it, but late, and not while a VMM holds it.
		s.teardown.Push(func() error { return n.onNode(func() error { return deleteLink(linkName(s.addr)) }) })
		return n.datapath.attach(s.addr, &s.teardown)
	})
	if err != nil {
		return err
	}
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

// Stats reads the slot's counters.
func (s *Slot) Stats() (Stats, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return Stats{}, ErrClosed
	}
	return s.network.datapath.stats(s.addr)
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
	delete(s.network.slots.open, s)
	return err
}
