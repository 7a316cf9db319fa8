package client

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
)

type network struct {
	Address                         string
	AllowInternetAccess             bool
	AllowOut, DenyOut, OpenRanges   []string
	SendLimitMbps, ReceiveLimitMbps int
	Resolved                        []struct{ Name, Address string }
	Sent, Received                  traffic
	RecentDrops                     []struct {
		Time                                       time.Time
		Count, Port                                int
		Direction, Reason, Protocol, Address, Name string
	}
}

type traffic struct {
	Bytes, Packets uint64
	Drops          map[string]uint64
}

func netCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "net SANDBOX",
		Short:             "Show a sandbox's network policy, its traffic, and what was dropped and why",
		Args:              takes(1, 1),
		ValidArgsFunction: completeFirst(sandboxes(everyState)),
		RunE: calling(func(c caller, args []string) error {
			var reply whole[network]
			if err := c.onSandbox(http.MethodGet, args[0], "/network", nil, &reply); err != nil {
				return err
			}
			if session.WantsJSON(c.cmd) {
				return session.Print(c.cmd, reply, nil, nil)
			}
			n := reply.Fields
			for i, table := range [][][]string{n.policy(), n.counters(), n.drops()} {
				if i > 0 {
					fmt.Fprintln(c.cmd.OutOrStdout())
				}
				if err := session.Print(c.cmd, nil, nil, table); err != nil {
					return err
				}
			}
			return nil
		}),
	}
}

func (n network) policy() [][]string {
	list := func(items []string) string { return cmp.Or(strings.Join(items, " "), "-") }
	rows := [][]string{
		{"address", cmp.Or(n.Address, "-")},
		{"internet access", strconv.FormatBool(n.AllowInternetAccess)},
		{"allow", list(n.AllowOut)},
		{"deny", list(n.DenyOut)},
		{"open on this node", list(n.OpenRanges)},
	}
	addresses := map[string][]string{}
	for _, r := range n.Resolved {
		addresses[r.Name] = append(addresses[r.Name], r.Address)
	}
	for _, name := range slices.Sorted(maps.Keys(addresses)) {
		rows = append(rows, []string{"resolved", name + ": " + list(addresses[name])})
	}
	return rows
}

func (n network) counters() [][]string {
	return [][]string{
		{"DIRECTION", "LIMIT", "BYTES", "PACKETS", "DROPS"},
		n.Sent.row("sent", n.SendLimitMbps),
		n.Received.row("received", n.ReceiveLimitMbps),
	}
}

func (t traffic) row(direction string, mbps int) []string {
	limit := "-"
	if mbps > 0 {
		limit = fmt.Sprintf("%d Mbit/s", mbps)
	}
	var drops []string
	for _, reason := range slices.Sorted(maps.Keys(t.Drops)) {
		if t.Drops[reason] > 0 {
			drops = append(drops, fmt.Sprintf("%s=%d", reason, t.Drops[reason]))
		}
	}
	return []string{direction, limit, humanize.IBytes(t.Bytes), fmt.Sprint(t.Packets), cmp.Or(strings.Join(drops, " "), "0")}
}

func (n network) drops() [][]string {
	if len(n.RecentDrops) == 0 {
		return [][]string{{"Nothing has been dropped."}}
	}
	rows := [][]string{{"LAST DROPPED", "COUNT", "DIRECTION", "REASON", "PEER"}}
	for _, d := range n.RecentDrops {
		peer := strings.TrimSpace(d.Protocol + " " + d.Address)
		if d.Port != 0 {
			peer += fmt.Sprintf(":%d", d.Port)
		}
		rows = append(rows, []string{d.Time.Local().Format(time.DateTime), strconv.Itoa(d.Count), d.Direction, d.Reason, cmp.Or(d.Name, peer, "-")})
	}
	return rows
}
