package ebpf

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
)

// maxOpened is MAX_OPENED of the programs.
const maxOpened = 64

// OpenRange is addresses that the operator opens to every guest. A policy
// closes them only by denying less than the whole internet.
type OpenRange struct {
	Name string
	// Prefix never opens a sandbox. It opens the node itself only if it is one address.
	Prefix netip.Prefix
	// These bound the TCP and UDP ports. If they are 0, every port and protocol is open.
	FirstPort, LastPort uint16
}

var openRangeText = regexp.MustCompile(`^([\w.-]{1,63})=([0-9./]+)(?::(\d+)(?:-(\d+))?)?$`)

// ParseOpenRange reads NAME=ADDRESS[/BITS][:PORT[-PORT]].
func ParseOpenRange(text string) (OpenRange, error) {
	parts := openRangeText.FindStringSubmatch(text)
	if parts == nil {
		return OpenRange{}, fmt.Errorf("%q is not NAME=ADDRESS[/BITS][:PORT[-PORT]], such as model=10.0.3.7:8000", text)
	}
	r, addr, first, last := OpenRange{Name: parts[1]}, parts[2], parts[3], parts[4]
	if !strings.Contains(addr, "/") {
		addr += "/32"
	}
	var err error
	if r.Prefix, err = netip.ParsePrefix(addr); err != nil {
		return OpenRange{}, fmt.Errorf("%q: %s is no IPv4 address or range", text, parts[2])
	}
	if first == "" {
		return r, nil
	}
	if last == "" {
		last = first
	}
	from, fromErr := strconv.ParseUint(first, 10, 16)
	to, toErr := strconv.ParseUint(last, 10, 16)
	if fromErr != nil || toErr != nil || from == 0 || from > to {
		return OpenRange{}, fmt.Errorf("%q: ports must be from 1 to 65535, the lower first", text)
	}
	r.FirstPort, r.LastPort = uint16(from), uint16(to)
	return r, nil
}

func (r OpenRange) String() string {
	text := r.Name + "=" + strings.TrimSuffix(r.Prefix.String(), "/32")
	switch {
	case r.LastPort == 0:
		return text
	case r.FirstPort == r.LastPort:
		return fmt.Sprintf("%s:%d", text, r.FirstPort)
	}
	return fmt.Sprintf("%s:%d-%d", text, r.FirstPort, r.LastPort)
}

// unroutable is what a guest's packets cannot be forwarded to.
var unroutable = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"),
	netip.MustParsePrefix("127.0.0.0/8"),
	netip.MustParsePrefix("169.254.0.20/30"), // the guest's own link
	netip.MustParsePrefix("224.0.0.0/3"),
}

// CheckOpenRanges refuses ranges that could not be opened to the sandboxes in cidr.
func CheckOpenRanges(cidr netip.Prefix, ranges []OpenRange) error {
	if len(ranges) > maxOpened {
		return fmt.Errorf("there are %d open ranges, and the limit is %d", len(ranges), maxOpened)
	}
	for _, r := range ranges {
		switch {
		case !r.Prefix.Addr().Is4() || r.FirstPort > r.LastPort || r.FirstPort == 0 && r.LastPort != 0:
			return fmt.Errorf("open range %s: want IPv4, and ports from 1 in order", r)
		case r.Prefix != r.Prefix.Masked():
			return fmt.Errorf("open range %s has host bits set: did you mean %s?", r, r.Prefix.Masked())
		case covers(cidr, r.Prefix):
			return fmt.Errorf("open range %s is inside the sandboxes' own, %s, which cannot be opened", r, cidr)
		}
		for _, u := range unroutable {
			if u.Overlaps(r.Prefix) {
				return fmt.Errorf("open range %s overlaps %s, which no guest can be routed to; for a service on the node, give the address of one of its links", r, u)
			}
		}
	}
	return nil
}

func covers(outer, inner netip.Prefix) bool {
	return outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr())
}
