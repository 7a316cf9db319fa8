package ebpf

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"
)

// resolverSource returns the fixed resolvers or, given none, follows the node's.
func resolverSource(fixed []netip.AddrPort) func() []netip.AddrPort {
	if len(fixed) > 0 {
		fixed = slices.Clone(fixed)
		return func() []netip.AddrPort { return fixed }
	}
	var (
		mu      sync.Mutex
		read    time.Time
		current []netip.AddrPort
	)
	return func() []netip.AddrPort {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(read) > 5*time.Second { // DHCP and VPNs rewrite the file
			current, read = readResolvers("/etc/resolv.conf"), time.Now()
		}
		return current
	}
}

// readResolvers reads a resolv.conf as the C library does: it takes the first
// three servers, and falls back on the local one.
func readResolvers(path string) []netip.AddrPort {
	var resolvers []netip.AddrPort
	if conf, err := dns.ClientConfigFromFile(path); err == nil {
		for _, server := range conf.Servers {
			if addr, err := netip.ParseAddr(server); err == nil && len(resolvers) < 3 {
				resolvers = append(resolvers, netip.AddrPortFrom(addr, 53))
			}
		}
	}
	if len(resolvers) == 0 {
		return []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:53")}
	}
	return resolvers
}
