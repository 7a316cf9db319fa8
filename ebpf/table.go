package ebpf

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

const tablePrefix = "aenv_"

func tableFor(cidr netip.Prefix) *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyIPv4, Name: fmt.Sprintf("%s%s_%d", tablePrefix, cidr.Addr(), cidr.Bits())}
}

type chain struct {
	nftables.Chain
	rules [][]expr.Any
}

// chains holds what the programs cannot know from a sandbox's namespace: which
// addresses are the node's at this moment, and who opened a connection.
func chains(cidr netip.Prefix, dns dnsPorts, opened []OpenRange) []chain {
	var (
		group         = native(linkGroup(cidr))
		fromSandbox   = meta(expr.MetaKeyIIFGROUP, is, group)
		fromElsewhere = meta(expr.MetaKeyIIFGROUP, isNot, group)
		toSandbox     = meta(expr.MetaKeyOIFGROUP, is, group)
		fromRange     = addressIn(sourceOffset, cidr)
		toRange       = addressIn(destinationOffset, cidr)
		toGateway     = addressIn(destinationOffset, netip.PrefixFrom(nodeAddr(cidr), 32))
	)
	filter := func(name string, hook *nftables.ChainHook, priority *nftables.ChainPriority) nftables.Chain {
		return nftables.Chain{Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: priority}
	}
	toOpened := openedOnNode(opened)
	return []chain{
		// The range exists only inside the node. Replies to guests still bear the
		// node's public address here, before conntrack.
		{filter("prerouting", nftables.ChainHookPrerouting, nftables.ChainPriorityRaw), [][]expr.Any{
			rule(fromElsewhere, notLoopback, fromRange, drop),
			rule(fromElsewhere, notLoopback, toRange, drop),
		}},
		// These run before other firewalls, whose silent drops would make a guest wait.
		{filter("input", nftables.ChainHookInput, nftables.ChainPriorityMangle), slices.Concat([][]expr.Any{
			rule(known, accept),
			rule(fromElsewhere, toGateway, prohibit),
			rule(fromElsewhere, accept),
			rule(toGateway, udp, toPort(dns.udp), accept),
			rule(toGateway, tcp, toPort(dns.tcp), accept),
			// Conntrack may misjudge a segment of a live connection. The node's TCP
			// knows better, and answers with a reset if it has no such connection.
			rule(toGateway, invalid, midstream, accept),
			rule(toGateway, invalid, resetting, accept),
			rule(toGateway, tcp, reset),
			rule(toGateway, prohibit),
		}, toOpened, [][]expr.Any{
			rule(tcp, reset),
			rule(prohibit),
		})},
		{filter("forward", nftables.ChainHookForward, nftables.ChainPriorityMangle), slices.Concat([][]expr.Any{
			rule(known, accept),
			// A smaller uplink often loses large packets without sending ICMP.
			rule(fromSandbox, opening, clampMSS),
			rule(toSandbox, drop),
			rule(fromElsewhere, accept),
		}, toOpened, [][]expr.Any{
			// A port that Docker or Kubernetes publishes is the node's too.
			rule(redirected, tcp, reset),
			rule(redirected, prohibit),
			// Masquerading would skip it, and it would leave with a sandbox's address.
			rule(invalid, drop),
		})},
		// A socket of the node may still be retransmitting to an address's last owner.
		{filter("output", nftables.ChainHookOutput, nftables.ChainPriorityMangle), [][]expr.Any{
			rule(toSandbox, known, accept),
			rule(toSandbox, midstream, invalid, drop),
			rule(toSandbox, midstream, reset),
		}},
		{nftables.Chain{
			Name: "postrouting", Type: nftables.ChainTypeNAT,
			Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
		}, [][]expr.Any{
			rule(fromSandbox, masquerade),
		}},
	}
}

// openedOnNode accepts the connections that were made to single open addresses,
// whether or not they have been redirected since. A wider range may include the node by accident.
func openedOnNode(opened []OpenRange) (rules [][]expr.Any) {
	for _, r := range opened {
		switch to, ports := madeTo(r.Prefix.Addr()), madeToPorts(r.FirstPort, r.LastPort); {
		case !r.Prefix.IsSingleIP():
		case r.LastPort == 0:
			rules = append(rules, rule(to, accept))
		default:
			rules = append(rules, rule(tcp, to, ports, accept), rule(udp, to, ports, accept))
		}
	}
	return rules
}

// addTable installs the table, in place of any earlier one, in one transaction.
func addTable(cidr netip.Prefix, dns dnsPorts, opened []OpenRange) error {
	var conn nftables.Conn
	conn.DelTable(conn.AddTable(tableFor(cidr)))
	table := conn.AddTable(tableFor(cidr))
	for _, c := range chains(cidr, dns, opened) {
		c.Table = table
		conn.AddChain(&c.Chain)
		for _, exprs := range c.rules {
			conn.AddRule(&nftables.Rule{Table: table, Chain: &c.Chain, Exprs: exprs})
		}
	}
	return conn.Flush()
}

func deleteTable(cidr netip.Prefix) error {
	var conn nftables.Conn
	conn.DelTable(conn.AddTable(tableFor(cidr))) // adding first makes a missing table no error
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("delete the nftables table: %w", err)
	}
	return nil
}
