package ebpf

import (
	"hash/crc32"
	"net/netip"
	"slices"

	"github.com/miekg/dns"
)

// Internet is every IPv4 address.
var Internet = netip.MustParsePrefix("0.0.0.0/0")

// Policy says which public addresses a guest may exchange packets with, and how
// fast. The zero value allows them all.
type Policy struct {
	// Allow beats Deny, however narrow that is. Ranges that are not IPv4 have no effect.
	Allow, Deny []netip.Prefix
	// Domains are names, "*.name" for all below one, or "*". The addresses that the
	// forwarder answers for them are allowed. If Internet is denied, it asks about no other names.
	Domains []string
	// Resolved is what the guest was answered in an earlier slot, and may still remember.
	Resolved []Resolved
	// These limit traffic with all but the gateway, in megabits a second. 0 is no limit.
	SendMbps, ReceiveMbps uint32
}

// Resolved is an address that a guest was given for a name.
type Resolved struct {
	Name string     `json:"name"`
	Addr netip.Addr `json:"address"`
}

// rules gives each range its action, such that the longest match decides. It is empty if nothing is denied.
func (p Policy) rules() map[netip.Prefix]bpfAction {
	rules := map[netip.Prefix]bpfAction{}
	for _, denied := range p.Deny {
		switch {
		case !denied.Addr().Is4() || slices.ContainsFunc(p.Allow, func(allowed netip.Prefix) bool { return covers(allowed, denied) }):
		case denied.Bits() == 0:
			rules[Internet] = bpfActionACTION_DENY_INTERNET
		default:
			rules[denied.Masked()] = bpfActionACTION_DENY
		}
	}
	for _, allowed := range p.Allow {
		if allowed.Addr().Is4() && len(rules) > 0 {
			rules[allowed.Masked()] = bpfActionACTION_ALLOW
		}
	}
	return rules
}

// domains is a set of patterns, each in lower case and with a final dot.
type domains map[string]bool

func newDomains(patterns []string) domains {
	d := domains{}
	for _, pattern := range patterns {
		d[dns.CanonicalName(pattern)] = true
	}
	return d
}

// match takes a canonical name.
func (d domains) match(name string) bool { return d.patternFor(name) != "" }

// patternFor is one that matches a canonical name, if any does. A dot that is escaped does not end a label.
func (d domains) patternFor(name string) string {
	if d[name] {
		return name
	}
	for at, end := dns.NextLabel(name, 0); !end; at, end = dns.NextLabel(name, at) {
		if pattern := "*." + name[at:]; d[pattern] {
			return pattern
		}
	}
	if d["*."] {
		return "*."
	}
	return ""
}

func patternSum(pattern string) uint32 { return crc32.ChecksumIEEE([]byte(pattern)) }

// recognize gives the addresses that one of the patterns opened, with that for their name.
func (d domains) recognize(opened []inherited) (resolved []Resolved) {
	patterns := map[uint32]string{}
	for pattern := range d {
		patterns[patternSum(pattern)] = pattern
	}
	for _, o := range opened {
		if pattern, ok := patterns[o.pattern]; ok {
			resolved = append(resolved, Resolved{pattern, o.addr})
		}
	}
	return resolved
}
