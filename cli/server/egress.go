package server

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"path/filepath"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"agentenv/ebpf"
	"agentenv/sandbox"
	"agentenv/sandbox/machine"
)

type egressSettings struct {
	open  []string
	rates sandbox.Rates

	opened []ebpf.OpenRange // open, parsed
}

func (s *egressSettings) define(f *pflag.FlagSet) {
	f.StringSliceVar(&s.open, "open-ranges", nil, "`ranges` that every guest may reach, private or not, each as NAME=ADDRESS[/BITS][:PORT[-PORT]]")
	f.Uint32Var(&s.rates.SendMbps, "send-limit-mbps", 0, "`megabits` a second that a sandbox whose create did not say may send (default no limit)")
	f.Uint32Var(&s.rates.ReceiveMbps, "receive-limit-mbps", 0, "`megabits` a second that such a sandbox may receive (default no limit)")
}

func (s *egressSettings) check(network netip.Prefix) error {
	if most := max(s.rates.SendMbps, s.rates.ReceiveMbps); most > sandbox.MaxMbps {
		return fmt.Errorf("send-limit-mbps and receive-limit-mbps must be from 0 to %d, not %d", sandbox.MaxMbps, most)
	}
	for _, text := range s.open {
		r, err := ebpf.ParseOpenRange(strings.TrimSpace(text))
		if err != nil {
			return fmt.Errorf("open-ranges: %w", err)
		}
		s.opened = append(s.opened, r)
	}
	return ebpf.CheckOpenRanges(network, s.opened)
}

func (n *node) openNetwork(context.Context) error {
	keep, err := machine.Addresses(n.storage.Survivors())
	if err != nil {
		return err
	}
	n.links, err = ebpf.Open(ebpf.Config{CIDR: n.network, Resolvers: n.resolvers, Open: n.egress.opened, Pins: filepath.Join(n.home, "run", "bpf"), Keep: keep})
	if err != nil {
		return err
	}
	n.unlessLeaving(n.links.Close)
	if err := prometheus.Register(n.links); err != nil {
		return err
	}
	n.teardown.Do(func() { prometheus.Unregister(n.links) })
	for _, r := range n.egress.opened {
		slog.Info("a range is open to every guest", "range", r.String())
	}
	return nil
}
