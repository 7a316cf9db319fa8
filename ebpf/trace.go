package ebpf

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Reason is why a frame, or a DNS query, was dropped.
type Reason int

// The reasons.
const (
	Malformed  = Reason(bpfReasonREASON_MALFORMED)  // or of a kind that is not carried
	Spoofed    = Reason(bpfReasonREASON_SPOOFED)    // an address in it was not its sender's to use
	Private    = Reason(bpfReasonREASON_PRIVATE)    // its peer is the gateway, or in a private range
	Denied     = Reason(bpfReasonREASON_POLICY)     // by the slot's policy
	Unassigned = Reason(bpfReasonREASON_UNASSIGNED) // the slot had no policy, or was given one in that instant
	OverRate   = Reason(bpfReasonREASON_RATE)
	NameDenied = Reason(bpfReasonPASS) // a query, which the forwarder refused
	Reasons    = NameDenied + 1        // how many there are
)

func (r Reason) String() string {
	return [Reasons]string{
		Malformed: "malformed", Spoofed: "spoofed", Private: "private", Denied: "policy", Unassigned: "unassigned", OverRate: "rate", NameDenied: "name",
	}[r]
}

// Stats is traffic from the guest's point of view.
type Stats struct{ Sent, Received Counters }

// Counters counts the frames of one direction. A GSO frame counts once.
type Counters struct {
	// Bytes and Packets passed the programs. Bytes includes Ethernet headers.
	Bytes, Packets uint64
	// Drops is by Reason. What the node's nftables table refuses later is not among these.
	Drops [Reasons]uint64
}

// Dropped is the drops for all reasons.
func (c Counters) Dropped() (sum uint64) {
	for _, drops := range c.Drops {
		sum += drops
	}
	return sum
}

func (c *Counters) add(more Counters) {
	c.Bytes += more.Bytes
	c.Packets += more.Packets
	for reason, drops := range more.Drops {
		c.Drops[reason] += drops
	}
}

func countersOf(raw bpfCounters) Counters {
	c := Counters{Bytes: raw.Bytes, Packets: raw.Packets}
	copy(c.Drops[:], raw.Drops[:])
	return c
}

// Drop is a run of drops that were alike.
type Drop struct {
	Time   time.Time // of the last
	Count  uint32
	Reason Reason
	Sent   bool // by the guest
	// These are zero where a frame had none, or was not read that far.
	Protocol uint8
	Peer     netip.AddrPort
	// Name is what a query asked about. Bytes that cannot be printed are escaped.
	Name string
}

// recentDrops is how many runs are kept of frames, and how many of queries.
const recentDrops = len(bpfSlot{}.Recent)

// Trace is what has happened in a slot.
type Trace struct {
	Stats
	Recent []Drop // oldest first
}

// Then is the trace of a guest that went on in another slot.
func (t Trace) Then(later Trace) Trace {
	t.Sent.add(later.Sent)
	t.Received.add(later.Received)
	t.Recent = slices.Concat(t.Recent, later.Recent)
	t.Recent = t.Recent[max(0, len(t.Recent)-2*recentDrops):]
	return t
}

// refusedNames is the forwarder's part of a trace.
type refusedNames struct {
	count  uint64
	recent []Drop
}

func (r *refusedNames) add(name string) {
	r.count++
	drop := Drop{Time: time.Now(), Count: 1, Reason: NameDenied, Sent: true, Name: strings.TrimSuffix(name, ".")}
	if last := len(r.recent) - 1; last >= 0 && r.recent[last].Name == drop.Name {
		drop.Count += r.recent[last].Count
		r.recent = r.recent[:last]
	}
	r.recent = append(r.recent[max(0, len(r.recent)+1-recentDrops):], drop)
}

func (d *datapath) trace(addr netip.Addr, names *refusedNames) (Trace, error) {
	var s bpfSlot
	if err := d.AenvSlots.Lookup(tapIndex(addr), &s); err != nil {
		return Trace{}, fmt.Errorf("read the counters of %s: %w", addr, err)
	}
	t := Trace{Stats{countersOf(s.Traffic[bpfDirectionFROM_GUEST]), countersOf(s.Traffic[bpfDirectionTO_GUEST])}, slices.Clone(names.recent)}
	t.Sent.Drops[NameDenied] = names.count
	boot := time.Now().Add(-sinceBoot())
	for _, raw := range s.Recent {
		if raw.Time == 0 {
			continue
		}
		drop := Drop{
			Time: boot.Add(time.Duration(raw.Time)), Count: raw.Count, Reason: Reason(raw.Reason),
			Sent: raw.Direction == bpfDirectionFROM_GUEST, Protocol: raw.Peer.Protocol,
		}
		if raw.Peer.Addr != 0 {
			drop.Peer = netip.AddrPortFrom(fromWire(raw.Peer.Addr), raw.Peer.Port)
		}
		t.Recent = append(t.Recent, drop)
	}
	slices.SortFunc(t.Recent, func(a, b Drop) int { return a.Time.Compare(b.Time) })
	return t, nil
}

// Totals is the traffic of all the slots that there have been.
func (n *Network) Totals() (totals Stats, err error) {
	for direction, sum := range map[bpfDirection]*Counters{bpfDirectionFROM_GUEST: &totals.Sent, bpfDirectionTO_GUEST: &totals.Received} {
		var perCPU []bpfCounters
		if err := n.datapath.AenvTotals.Lookup(uint32(direction), &perCPU); err != nil {
			return Stats{}, fmt.Errorf("read the network's counters: %w", err)
		}
		for _, c := range perCPU {
			sum.add(countersOf(c))
		}
	}
	totals.Sent.Drops[NameDenied] = n.forwarder.refused.Load()
	return totals, nil
}

// sinceBoot reads the programs' clock.
func sinceBoot() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // fails only on a bad pointer
	return time.Duration(now.Nano())
}
