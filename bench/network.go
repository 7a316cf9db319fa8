package bench

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"agentenv/vmm"
)

// The parts of the network's benchmark.
const (
	PartProxy    = "proxy"
	PartDatapath = "datapath"
)

// NetworkLoad is how much RunNetwork does.
type NetworkLoad struct {
	Parts    []string
	Proxy    ProxyLoad
	Datapath DatapathLoad
}

// DefaultNetworkLoad has every part, at the sizes that the targets are stated for.
func DefaultNetworkLoad() NetworkLoad {
	return NetworkLoad{
		Parts: []string{PartProxy, PartDatapath}, Datapath: DefaultDatapathLoad(),
		Proxy: ProxyLoad{
			Workloads: []string{string(Requests), string(Download), string(Tunnel), string(Upload)},
			Rounds:    9, Turn: 500 * time.Millisecond, Connections: 64, Streams: 4,
		},
	}
}

// Check refuses a load that cannot be run.
func (l NetworkLoad) Check() error {
	all := DefaultNetworkLoad()
	if err := cmp.Or(checkAmong("parts", l.Parts, all.Parts), checkAmong("workloads", l.Proxy.Workloads, all.Proxy.Workloads)); err != nil {
		return err
	}
	switch p := l.Proxy; {
	case p.Rounds < 1:
		return fmt.Errorf("rounds must be at least 1, not %d", p.Rounds)
	case p.Turn < 50*time.Millisecond || p.Turn > time.Minute:
		return fmt.Errorf("turn must be from 50ms to 1m, not %v", p.Turn)
	case min(p.Connections, p.Streams) < 1 || max(p.Connections, p.Streams) > 1000:
		return fmt.Errorf("connections and streams must be from 1 to 1000, not %d and %d", p.Connections, p.Streams)
	}
	return nil
}

func checkAmong(what string, names, known []string) error {
	for _, name := range names {
		if !slices.Contains(known, name) {
			return fmt.Errorf("%s must be among %s, not %q", what, strings.Join(known, ", "), name)
		}
	}
	return nil
}

// NetworkReport is what RunNetwork found. A part that was not run is missing.
type NetworkReport struct {
	Host     Host            `json:"host"`
	Proxy    *ProxyReport    `json:"proxy,omitempty"`
	Datapath *DatapathReport `json:"datapath,omitempty"`
}

// RunNetwork needs root, and a network namespace that no server is using. end is as for RunProxy.
func RunNetwork(ctx context.Context, load NetworkLoad, host Host, end []string, progress io.Writer) (r NetworkReport, err error) {
	r.Host = host
	if slices.Contains(load.Parts, PartProxy) {
		if r.Proxy, err = RunProxy(ctx, load.Proxy, end, progress); err != nil {
			return r, err
		}
	}
	if slices.Contains(load.Parts, PartDatapath) {
		fmt.Fprintln(progress, "the datapath")
		r.Datapath, err = RunDatapath(ctx, load.Datapath)
	}
	return r, err
}

// Print writes each part's tables.
func (r NetworkReport) Print(w io.Writer) (err error) {
	r.Host.print(w, vmm.Shape{})
	if r.Proxy != nil {
		err = r.Proxy.Print(w)
	}
	if r.Datapath != nil && err == nil {
		err = r.Datapath.Print(w)
	}
	return err
}
