package ebpf

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
)

const (
	// maxResolved bounds the answers that a slot remembers.
	maxResolved = 1024
	// inUse is how long after its last packet an address is kept in preference to others.
	inUse = 10 * time.Minute
)

var errNameRefused = errors.New("the policy does not allow the name")

// gate is one slot's entries in the maps.
//
// Rules are written under a new version, which one store then puts in force.
// Only the addresses of allowed names come and go within a version. They do not
// expire, since neither a connection nor a paused guest's cache ends with a TTL.
type gate struct {
	addr netip.Addr

	mu       sync.Mutex
	datapath *datapath // nil once closed
	ruleSet
	// answers are oldest first, with canonical names. They are kept for any name, which a later policy may allow.
	answers []Resolved
	names   refusedNames
	final   Trace
}

// ruleSet is one version of a slot's rules.
type ruleSet struct {
	version uint16
	rules   map[netip.Prefix]bpfAction // as they are in the map
	deny    []netip.Prefix             // as given, since a resolved address may take the place of one
	domains domains
}

func newGate(d *datapath, addr netip.Addr) *gate { return &gate{datapath: d, addr: addr} }

func (g *gate) assigned() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.version != uint16(bpfVersionVERSION_CLOSED)
}

func (g *gate) key(version uint16, p netip.Prefix) *bpfRuleKey {
	return &bpfRuleKey{Bits: 32 + uint32(p.Bits()), Slot: slotNumber(g.addr), Version: version, Addr: wireAddr(p.Addr())}
}

func single(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, 32) }

func (g *gate) set(p Policy) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	answers := slices.Concat(slices.DeleteFunc(slices.Clone(p.Resolved), func(r Resolved) bool { return !r.Addr.Is4() }), g.answers)
	answers = answers[max(0, len(answers)-maxResolved):]
	for i := range answers {
		answers[i].Name = dns.Fqdn(answers[i].Name)
	}
	next := ruleSet{version: uint16(bpfVersionVERSION_OPEN), rules: p.rules(), deny: p.Deny, domains: newDomains(p.Domains)}
	if len(next.rules) > 0 {
		next.version = max(g.version%math.MaxUint16, next.version) + 1
	}
	resolved := map[netip.Prefix]bpfRule{}
	for _, answer := range answers {
		if next.opens(answer) {
			next.rules[single(answer.Addr)] = bpfActionACTION_RESOLVED
			resolved[single(answer.Addr)] = next.ruleFor(answer.Name, g.rule(answer.Addr).Used)
		}
	}
	for prefix, action := range next.rules {
		rule := resolved[prefix]
		rule.Action = action
		if err := g.datapath.AenvRules.Put(g.key(next.version, prefix), &rule); err != nil {
			g.erase(next)
			return fmt.Errorf("write a rule: %w", err)
		}
	}
	g.answers = answers
	g.enforce(next, p.SendMbps, p.ReceiveMbps)
	return nil
}

// opens reports whether an answer needs a rule that it lacks.
func (s ruleSet) opens(answer Resolved) bool {
	action, has := s.rules[single(answer.Addr)]
	return len(s.rules) > 0 && (!has || action == bpfActionACTION_DENY) && s.domains.match(answer.Name)
}

func (s ruleSet) ruleFor(name string, used uint32) bpfRule {
	return bpfRule{Action: bpfActionACTION_RESOLVED, Used: used, Pattern: patternSum(s.domains.patternFor(name))}
}

func (g *gate) enforce(next ruleSet, sendMbps, receiveMbps uint32) {
	policy := &g.datapath.policies[slotNumber(g.addr)]
	atomic.StoreUint32(&policy.Mbps[bpfDirectionFROM_GUEST], sendMbps)
	atomic.StoreUint32(&policy.Mbps[bpfDirectionTO_GUEST], receiveMbps)
	atomic.StoreUint32((*uint32)(&policy.Version), uint32(next.version))
	g.erase(g.ruleSet)
	g.ruleSet = next
}

func (g *gate) erase(s ruleSet) {
	for prefix := range s.rules {
		_ = g.datapath.AenvRules.Delete(g.key(s.version, prefix)) // fails only if it was never written
	}
}

// rule is what the programs find for addr.
func (g *gate) rule(addr netip.Addr) (rule bpfRule) {
	_ = g.datapath.AenvRules.Lookup(g.key(g.version, single(addr)), &rule) // no rule is the same as one that allows
	return rule
}

func (g *gate) denies(addr netip.Addr) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.rule(addr).Action >= bpfActionACTION_DENY
}

func (g *gate) allowsName(name string) bool {
	if g.version == uint16(bpfVersionVERSION_CLOSED) {
		return false
	}
	return g.rules[Internet] != bpfActionACTION_DENY_INTERNET || g.domains.match(name)
}

// mayAsk reports whether a query about a canonical name may leave the node. If not, it counts as a drop.
func (g *gate) mayAsk(name string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	allowed := g.allowsName(name)
	if !allowed {
		g.names.add(name)
	}
	return allowed
}

// learn takes an answer that the guest is about to be given, and opens its addresses if the name is one of the policy's.
func (g *gate) learn(name string, addrs []netip.Addr) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.allowsName(name) { // the policy has changed since the question
		return errNameRefused
	}
	// Room is made first, or an answer's last addresses could push out its first.
	isNew := func(r Resolved) bool { return r.Name == name && slices.Contains(addrs, r.Addr) }
	g.answers = slices.DeleteFunc(g.answers, isNew)
	for len(g.answers)+len(addrs) > maxResolved {
		if err := g.forgetOne(); err != nil {
			return err
		}
	}
	for i, addr := range addrs {
		if slices.Contains(addrs[:i], addr) {
			continue
		}
		answer := Resolved{name, addr}
		if g.opens(answer) {
			if err := g.datapath.AenvRules.Put(g.key(g.version, single(addr)), g.ruleFor(name, 0)); err != nil {
				return err
			}
			g.rules[single(addr)] = bpfActionACTION_RESOLVED
		}
		g.answers = append(g.answers, answer)
	}
	return nil
}

// forgetOne drops the oldest answer, but passes over some whose addresses are in use.
func (g *gate) forgetOne() error {
	for range 64 {
		oldest := g.answers[0]
		used := time.Duration(g.rule(oldest.Addr).Used) * time.Second
		if used == 0 || sinceBoot()-used > inUse {
			break
		}
		g.answers = append(g.answers[1:], oldest)
	}
	addr := g.answers[0].Addr
	g.answers = g.answers[1:]
	if g.rules[single(addr)] != bpfActionACTION_RESOLVED ||
		slices.ContainsFunc(g.answers, func(r Resolved) bool { return r.Addr == addr && g.domains.match(r.Name) }) {
		return nil
	}
	if slices.Contains(g.deny, single(addr)) {
		g.rules[single(addr)] = bpfActionACTION_DENY
		return g.datapath.AenvRules.Put(g.key(g.version, single(addr)), &bpfRule{Action: bpfActionACTION_DENY})
	}
	delete(g.rules, single(addr))
	return g.datapath.AenvRules.Delete(g.key(g.version, single(addr)))
}

func (g *gate) resolved() (open []Resolved) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, answer := range g.answers {
		if g.domains.match(answer.Name) {
			open = append(open, Resolved{strings.TrimSuffix(answer.Name, "."), answer.Addr})
		}
	}
	return open
}

func (g *gate) trace() (Trace, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.datapath == nil {
		return g.final, nil
	}
	return g.datapath.trace(g.addr, &g.names)
}

// close cuts the guest off, and keeps what is still asked of a closed slot.
func (g *gate) close() (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.enforce(ruleSet{domains: g.domains}, 0, 0)
	g.answers = slices.Clone(slices.DeleteFunc(g.answers, func(r Resolved) bool { return !g.domains.match(r.Name) }))
	g.final, err = g.datapath.trace(g.addr, &g.names)
	g.datapath = nil
	return err
}
