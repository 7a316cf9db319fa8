package sandbox

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"agentenv/ebpf"
)

// maxEgressRules bounds each of a policy's lists.
const maxEgressRules = 1024

// MaxMbps is the highest limit on a rate.
const MaxMbps = 1_000_000

// Egress is what a sandbox may reach, as its user wrote it. The zero value is the whole internet.
type Egress struct {
	// NoInternet is the same as denying 0.0.0.0/0.
	NoInternet bool `json:"noInternet,omitempty"`
	// Allow has addresses, ranges and domains, and beats Deny, which has no domains.
	Allow []string `json:"allow,omitempty"`
	Deny  []string `json:"deny,omitempty"`
	Rates
}

// Rates limit a sandbox's traffic, but for the proxy's, in megabits a second. 0 is no limit.
type Rates struct {
	SendMbps    uint32 `json:"sendMbps,omitempty"`
	ReceiveMbps uint32 `json:"receiveMbps,omitempty"`
}

var domainPattern = regexp.MustCompile(`^(\*|(\*\.)?([\w-]{1,63}\.)*[\w-]{0,62}[A-Za-z_-][\w-]{0,62}\.?)$`)

// Check refuses what E2B does, in its words, and a domain that no name could match.
func (e Egress) Check() error {
	_, err := e.policy(nil)
	return err
}

func (e Egress) policy(resolved []ebpf.Resolved) (ebpf.Policy, error) {
	p := ebpf.Policy{Resolved: resolved, SendMbps: e.SendMbps, ReceiveMbps: e.ReceiveMbps}
	if max(len(e.Allow), len(e.Deny)) > maxEgressRules {
		return p, fmt.Errorf("allowOut has %d entries and denyOut %d, and the limit for each is %d", len(e.Allow), len(e.Deny), maxEgressRules)
	}
	for _, entry := range e.Deny {
		prefix, ok := parseRange(entry)
		if !ok || unspecified(prefix) {
			return p, fmt.Errorf("invalid denied CIDR %.100s", entry)
		}
		p.Deny = append(p.Deny, prefix)
	}
	for _, entry := range e.Allow {
		switch prefix, ok := parseRange(entry); {
		case !ok:
			p.Domains = append(p.Domains, entry)
		case unspecified(prefix):
			return p, fmt.Errorf("invalid allowed address %s", entry)
		default:
			p.Allow = append(p.Allow, prefix)
		}
	}
	if len(p.Domains) > 0 && !slices.Contains(p.Deny, ebpf.Internet) {
		//nolint:staticcheck // E2B's own sentence
		return p, errors.New("When specifying allowed domains in allow out, you must include 'ALL_TRAFFIC' in deny out to block all other traffic.")
	}
	for _, domain := range p.Domains {
		if len(domain) > 254 || !domainPattern.MatchString(domain) {
			return p, fmt.Errorf("invalid allowed address %.100q: want an IP address, a CIDR range, or an ASCII domain such as example.com or *.example.com", domain)
		}
	}
	if e.NoInternet {
		p.Deny = append(p.Deny, ebpf.Internet)
	}
	return p, nil
}

// parseRange reads an address or a range, of either family.
func parseRange(text string) (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(text); err == nil && addr.Zone() == "" {
		return netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()), true
	}
	prefix, err := netip.ParsePrefix(text)
	return prefix, err == nil
}

func unspecified(p netip.Prefix) bool { return p.Addr().IsUnspecified() && p != ebpf.Internet }

// DefaultRates are for a sandbox whose create names none.
func (m *Manager) DefaultRates() Rates { return m.rates }

// SetEgress changes what a running sandbox may reach.
func (m *Manager) SetEgress(id string, change func(*Egress)) error {
	return m.whileRunning(id, func(s *sandbox) error {
		old, next := s.record.Egress, s.record.Egress
		change(&next)
		policy, err := next.policy(nil)
		if err != nil {
			return err
		}
		// Stored first: the connections that a policy ends cannot be brought back.
		if err := m.update(s, func(r *Record) { r.Egress = next }); err != nil {
			return err
		}
		if err := s.slot.SetPolicy(policy); err != nil {
			return errors.Join(err, m.update(s, func(r *Record) { r.Egress = old }))
		}
		m.note(id, slog.LevelInfo, "network updated",
			"internet", strconv.FormatBool(!next.NoInternet), "allow", strings.Join(next.Allow, ","), "deny", strings.Join(next.Deny, ","))
		return nil
	})
}

// resolved is what the sandbox's allowed domains have opened. It needs op or mu.
func (s *sandbox) resolved() []ebpf.Resolved {
	if s.slot == nil {
		return s.record.Resolved
	}
	return s.slot.Resolved()
}

// useSlot goes on in a new machine's network. It needs op.
func (s *sandbox) useSlot(slot *ebpf.Slot) {
	earlier, err := s.trace()
	if err != nil {
		earlier = s.earlier
		slog.Warn("some of a sandbox's traffic went uncounted", "sandbox", s.record.ID, "error", err)
	}
	s.set(func() { s.slot, s.earlier = slot, earlier })
}

// trace is of all its machines since the server started.
func (s *sandbox) trace() (ebpf.Trace, error) {
	s.mu.Lock()
	slot, earlier := s.slot, s.earlier
	s.mu.Unlock()
	if slot == nil {
		return earlier, nil
	}
	latest, err := slot.Trace()
	return earlier.Then(latest), err
}

// Network is a sandbox's policy, and what has come of it.
type Network struct {
	Egress
	ebpf.Trace
	// Addr is where the node reaches it, if it is running.
	Addr     netip.Addr
	Resolved []ebpf.Resolved
	Open     []ebpf.OpenRange
}

// Network describes a sandbox's network, without asking its guest.
func (m *Manager) Network(id string) (Network, error) {
	s, err := m.find(id)
	if err != nil {
		return Network{}, err
	}
	s.mu.Lock()
	n := Network{Egress: s.record.Egress, Resolved: s.resolved(), Open: m.runtime.OpenRanges()}
	if s.machine != nil {
		n.Addr = s.slot.Addr()
	}
	s.mu.Unlock()
	n.Trace, err = s.trace()
	return n, err
}
