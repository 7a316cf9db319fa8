package ebpf

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"
)

// A packet must be accepted by every table, so ours cannot overrule the drop
// policy that Docker or ufw sets in another. An exemption is a rule at the end
// of such a chain that accepts the sandbox range. It replaces only the policy:
// the chain's own rules, and our table, still apply.

// hostChain is a chain that filters sandbox traffic.
type hostChain struct {
	*nftables.Chain
	rules []*nftables.Rule
	err   error // why the rules could not be read
}

func (c hostChain) String() string { return fmt.Sprintf("chain %s of table %s", c.Name, c.Table.Name) }

func (c hostChain) dropsByDefault() bool {
	return c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop
}

// hostChains lists the IPv4 filter chains of tables that are not ours.
func hostChains(conn *nftables.Conn) ([]hostChain, error) {
	all, err := conn.ListChains()
	if err != nil {
		return nil, fmt.Errorf("list nftables chains: %w", err)
	}
	var found []hostChain
	for _, c := range all {
		family := c.Table.Family
		if family != nftables.TableFamilyIPv4 && family != nftables.TableFamilyINet ||
			strings.HasPrefix(c.Table.Name, tablePrefix) ||
			c.Type != nftables.ChainTypeFilter || c.Hooknum == nil || exemptedEnds[*c.Hooknum] == nil {
			continue
		}
		rules, err := conn.GetRules(c.Table, c)
		found = append(found, hostChain{c, rules, err})
	}
	return found, nil
}

// exemptedEnds says, for each hook, which of a packet's addresses may be a sandbox's.
var exemptedEnds = map[nftables.ChainHook][]uint32{
	unix.NF_INET_LOCAL_IN:  {sourceOffset},
	unix.NF_INET_FORWARD:   {sourceOffset, destinationOffset},
	unix.NF_INET_LOCAL_OUT: {destinationOffset},
}

// exemptionTag is the comment by which a network finds its exemptions again.
func exemptionTag(cidr netip.Prefix) string { return "aenv " + cidr.String() }

func addExemptions(cidr netip.Prefix) error {
	var conn nftables.Conn
	chains, err := hostChains(&conn)
	if err != nil {
		return err
	}
	tag := userdata.AppendString(nil, userdata.TypeComment, exemptionTag(cidr))
	for _, c := range chains {
		if !c.dropsByDefault() || c.err != nil { // unread, it could not be cleaned up
			continue
		}
		for _, r := range c.rules { // an earlier server's, which go in the same transaction
			if comment(r) == exemptionTag(cidr) {
				if err := conn.DelRule(r); err != nil {
					return fmt.Errorf("%s: %w", c, err)
				}
			}
		}
		for _, end := range exemptedEnds[*c.Hooknum] {
			// iptables can list a rule of this form, and so can still manage its table.
			exprs := rule(addressIn(end, cidr), clause{&expr.Counter{}}, accept)
			if c.Table.Family == nftables.TableFamilyINet {
				exprs = rule(ipv4, exprs)
			}
			conn.AddRule(&nftables.Rule{Table: c.Table, Chain: c.Chain, Exprs: exprs, UserData: tag})
		}
		if err := conn.Flush(); err != nil {
			return fmt.Errorf("%s: %w", c, err)
		}
	}
	return nil
}

func deleteExemptions(cidr netip.Prefix) error {
	var conn nftables.Conn
	chains, err := hostChains(&conn)
	if err != nil {
		return err
	}
	for _, c := range chains {
		for _, r := range c.rules {
			if comment(r) != exemptionTag(cidr) {
				continue
			}
			if err := errors.Join(conn.DelRule(r), conn.Flush()); err != nil {
				return fmt.Errorf("delete an exemption from %s: %w", c, err)
			}
		}
	}
	return nil
}

// comment reads a rule's comment, which iptables-restore turns into a match.
func comment(r *nftables.Rule) string {
	for _, e := range r.Exprs {
		if match, ok := e.(*expr.Match); ok {
			if text, ok := match.Info.(*xt.Comment); ok {
				return string(*text)
			}
		}
	}
	text, _ := userdata.GetString(r.UserData, userdata.TypeComment)
	return text
}

// CheckFirewall names each part of the host's firewall that may stop the
// traffic of sandboxes in cidr and that Open cannot exempt them from, with the
// fix. It does not follow jumps, so it cannot see a fix made in another chain:
// treat its error as a warning. It changes nothing.
func CheckFirewall(cidr netip.Prefix) error {
	chains, err := hostChains(new(nftables.Conn))
	if err != nil {
		return err
	}
	problems := []error{checkLegacyIptables(cidr)}
	for _, c := range chains {
		switch {
		case c.err != nil && c.dropsByDefault():
			problems = append(problems, fmt.Errorf("%s drops by default and cannot be read (%w); accept %s in it", c, c.err, cidr))
		case !slices.ContainsFunc(c.rules, refusesAll):
		case c.Table.Name == "firewalld":
			problems = append(problems, fmt.Errorf("firewalld's %s rejects sandbox traffic unless you have run: "+
				"firewall-cmd --permanent --zone=trusted --add-source=%s && firewall-cmd --reload", c.Name, cidr))
		default:
			problems = append(problems, fmt.Errorf("%s has a rule that refuses everything; accept %s before it", c, cidr))
		}
	}
	return errors.Join(problems...)
}

// refusesAll reports whether r drops or rejects with no condition.
func refusesAll(r *nftables.Rule) bool {
	for _, e := range r.Exprs {
		switch e := e.(type) {
		case *expr.Counter, *expr.Log:
		case *expr.Reject:
			return true
		case *expr.Target:
			return e.Name == "REJECT"
		case *expr.Verdict:
			return e.Kind == expr.VerdictDrop
		default:
			return false
		}
	}
	return false
}

// checkLegacyIptables looks at the rules that nftables does not show.
func checkLegacyIptables(cidr netip.Prefix) error {
	tables, _ := os.ReadFile("/proc/thread-self/net/ip_tables_names") // absent if they were never loaded
	if !bytes.Contains(tables, []byte("filter")) {
		return nil
	}
	listing, err := exec.Command("iptables-legacy", "-S").Output()
	if err != nil {
		return fmt.Errorf("legacy iptables is in use, and its rules must accept %s, but they cannot be read: %w", cidr, err)
	}
	var fixes []string
	for _, need := range [][2]string{{"INPUT", "-s"}, {"FORWARD", "-s"}, {"FORWARD", "-d"}, {"OUTPUT", "-d"}} {
		exemption := fmt.Sprintf("-A %s %s %s -j ACCEPT", need[0], need[1], cidr)
		if bytes.Contains(listing, []byte("-P "+need[0]+" DROP")) && !bytes.Contains(listing, []byte(exemption)) {
			fixes = append(fixes, "iptables-legacy "+exemption)
		}
	}
	if len(fixes) > 0 {
		return fmt.Errorf("legacy iptables drops sandbox traffic; run: %s", strings.Join(fixes, " && "))
	}
	return nil
}
