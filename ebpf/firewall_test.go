package ebpf

import (
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// addHostChain adds a chain in a table of its own, as another program would.
func addHostChain(t *testing.T, c *nftables.Chain, rules ...[]expr.Any) {
	t.Helper()
	var conn nftables.Conn
	conn.AddTable(c.Table)
	conn.AddChain(c)
	for _, exprs := range rules {
		conn.AddRule(&nftables.Rule{Table: c.Table, Chain: c, Exprs: exprs})
	}
	ok(t, conn.Flush())
	t.Cleanup(func() { conn.DelTable(c.Table); ok(t, conn.Flush()) })
}

func filterChain(table string, family nftables.TableFamily, hook *nftables.ChainHook, policy nftables.ChainPolicy) *nftables.Chain {
	return &nftables.Chain{
		Name: "filter", Table: &nftables.Table{Name: table, Family: family},
		Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityFilter, Policy: &policy,
	}
}

func TestDropPolicies(t *testing.T) {
	for name, family := range map[string]nftables.TableFamily{"ip": nftables.TableFamilyIPv4, "inet": nftables.TableFamilyINet} {
		t.Run(name, func(t *testing.T) {
			const blocked = 2525
			addHostChain(t, filterChain("in", family, nftables.ChainHookInput, nftables.ChainPolicyDrop))
			addHostChain(t, filterChain("out", family, nftables.ChainHookOutput, nftables.ChainPolicyDrop))
			addHostChain(t, filterChain("through", family, nftables.ChainHookForward, nftables.ChainPolicyDrop),
				rule(tcp, toPort(blocked), reset))
			host := newHost(t, "203.0.113.2/24")
			ok(t, CheckFirewall(DefaultCIDR))
			before := nodeState(t)

			n := open(t, Config{})
			g := newGuest(t, n)
			l := keep(g.listen())(t)
			echoTCP(t, keep(dialFromNode("tcp", at(g.Addr(), l.Addr())))(t), l, 1)
			l = keep(host.Listen(0))(t)
			echoTCP(t, keep(g.dial("tcp", addrPortOf(l.Addr())))(t), l, 1)
			_, err := g.dial("tcp", addrPortOf(keep(host.Listen(blocked))(t).Addr()))
			wantError(t, err, unix.ECONNREFUSED) // the host's own rules still apply

			ok(t, n.Close())
			wantEqual(t, "the node", nodeState(t), before)
		})
	}
}

func TestCheckFirewall(t *testing.T) {
	for table, want := range map[string]string{"firewalld": "--add-source=10.117.0.0/16", "mine": "table mine"} {
		t.Run(table, func(t *testing.T) {
			addHostChain(t, filterChain(table, nftables.TableFamilyINet, nftables.ChainHookForward, nftables.ChainPolicyAccept),
				rule(known, accept), rule(clause{&expr.Counter{}}, drop))
			wantMention(t, CheckFirewall(DefaultCIDR), want)
		})
	}
}
