package httpapi

import (
	"errors"
	"net/netip"
	"strconv"
	"time"

	"github.com/valyala/fasthttp"
	"golang.org/x/sys/unix"

	"agentenv/ebpf"
	"agentenv/sandbox"
)

const (
	sendLimitKey    = "aenv.sendLimitMbps"
	receiveLimitKey = "aenv.receiveLimitMbps"
)

// egress is the part of a sandbox's network that says what it may reach.
type egress struct {
	AllowOut         []string `json:"allowOut"`
	DenyOut          []string `json:"denyOut"`
	SendLimitMbps    *int     `json:"sendLimitMbps"`
	ReceiveLimitMbps *int     `json:"receiveLimitMbps"`

	DNSServers  any `json:"dnsServers"`
	Rules       any `json:"rules"`
	EgressProxy any `json:"egressProxy"`
}

func (r egress) check() error {
	switch {
	case !isEmpty(r.DNSServers):
		return unsupported("network.dnsServers")
	case !isEmpty(r.Rules):
		return unsupported("network.rules")
	case !isEmpty(r.EgressProxy):
		return unsupported("network.egressProxy")
	}
	if err := r.over(sandbox.Rates{}, nil).Check(); err != nil {
		return invalid("%v", err)
	}
	return errors.Join(checkRate("sendLimitMbps", r.SendLimitMbps), checkRate("receiveLimitMbps", r.ReceiveLimitMbps))
}

func checkRate(field string, mbps *int) error {
	if n := or(mbps, 0); n < 0 || n > sandbox.MaxMbps {
		return invalid("%s must be from 1 to %d, or 0 for no limit, not %d", field, sandbox.MaxMbps, n)
	}
	return nil
}

// over is what the request asks for, with the usual rates where it names none.
func (r egress) over(usual sandbox.Rates, allowInternet *bool) sandbox.Egress {
	return sandbox.Egress{
		NoInternet: !or(allowInternet, true), Allow: r.AllowOut, Deny: r.DenyOut,
		Rates: sandbox.Rates{
			SendMbps:    uint32(or(r.SendLimitMbps, int(usual.SendMbps))),
			ReceiveMbps: uint32(or(r.ReceiveLimitMbps, int(usual.ReceiveMbps))),
		},
	}
}

// setNetwork clears the rules that it is not given, as E2B does. It keeps the
// rates, which the SDKs have no way to send again.
func (s *server) setNetwork(c *fasthttp.RequestCtx) error {
	var r struct {
		egress
		AllowInternetAccess *bool `json:"allow_internet_access"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	if err := r.check(); err != nil {
		return err
	}
	if err := s.Sandboxes.SetEgress(pathID(c), func(e *sandbox.Egress) { *e = r.over(e.Rates, r.AllowInternetAccess) }); err != nil {
		return err
	}
	return noContent(c)
}

type egressView struct {
	AllowOut         []string `json:"allowOut,omitempty"`
	DenyOut          []string `json:"denyOut,omitempty"`
	SendLimitMbps    uint32   `json:"sendLimitMbps,omitempty"`
	ReceiveLimitMbps uint32   `json:"receiveLimitMbps,omitempty"`
}

func viewEgress(e sandbox.Egress) egressView {
	return egressView{e.Allow, e.Deny, e.SendMbps, e.ReceiveMbps}
}

type networkView struct {
	Address             netip.Addr `json:"address,omitzero"`
	AllowInternetAccess bool       `json:"allowInternetAccess"`
	egressView
	OpenRanges  []string        `json:"openRanges"`
	Resolved    []ebpf.Resolved `json:"resolved"`
	Sent        countersView    `json:"sent"`
	Received    countersView    `json:"received"`
	RecentDrops []dropView      `json:"recentDrops"`
}

type countersView struct {
	Bytes   uint64            `json:"bytes"`
	Packets uint64            `json:"packets"`
	Drops   map[string]uint64 `json:"drops"`
}

func viewCounters(c ebpf.Counters) countersView {
	v := countersView{c.Bytes, c.Packets, map[string]uint64{}}
	for reason, drops := range c.Drops {
		v.Drops[ebpf.Reason(reason).String()] = drops
	}
	return v
}

type dropView struct {
	Time      time.Time  `json:"time"`
	Count     uint32     `json:"count"`
	Direction string     `json:"direction"`
	Reason    string     `json:"reason"`
	Protocol  string     `json:"protocol,omitempty"`
	Address   netip.Addr `json:"address,omitzero"`
	Port      uint16     `json:"port,omitempty"`
	Name      string     `json:"name,omitempty"`
}

var protocolNames = map[uint8]string{0: "", unix.IPPROTO_ICMP: "icmp", unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp"}

func viewDrop(d ebpf.Drop) dropView {
	v := dropView{
		Time: d.Time.UTC().Truncate(time.Millisecond), Count: d.Count, Direction: "received", Reason: d.Reason.String(),
		Address: d.Peer.Addr(), Port: d.Peer.Port(), Name: d.Name,
	}
	if d.Sent {
		v.Direction = "sent"
	}
	var named bool
	if v.Protocol, named = protocolNames[d.Protocol]; !named {
		v.Protocol = strconv.Itoa(int(d.Protocol))
	}
	return v
}

func (s *server) network(c *fasthttp.RequestCtx) error {
	n, err := s.Sandboxes.Network(pathID(c))
	if err != nil {
		return err
	}
	v := networkView{
		Address: n.Addr, AllowInternetAccess: !n.NoInternet, egressView: viewEgress(n.Egress),
		OpenRanges: []string{}, Resolved: append([]ebpf.Resolved{}, n.Resolved...),
		Sent: viewCounters(n.Sent), Received: viewCounters(n.Received), RecentDrops: []dropView{},
	}
	for _, r := range n.Open {
		v.OpenRanges = append(v.OpenRanges, r.String())
	}
	for _, d := range n.Recent {
		v.RecentDrops = append(v.RecentDrops, viewDrop(d))
	}
	return reply(c, fasthttp.StatusOK, v)
}
