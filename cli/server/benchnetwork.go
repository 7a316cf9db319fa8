package server

import (
	"os"

	"github.com/spf13/cobra"

	"agentenv/bench"
	"agentenv/internal/isolate"
)

const proxyEndCommand = "proxy-end"

func benchNetworkCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "network",
		Short: "Measure the proxy and the eBPF datapath beside their peers",
		Long: "Measure the proxy beside nginx and HAProxy, and the eBPF datapath beside nftables.\n" +
			"Native servers stand in for guests, in a network namespace with no uplink.",
		Args: cobra.NoArgs,
	}
	load, f := bench.DefaultNetworkLoad(), cmd.Flags()
	asJSON := f.Bool("json", false, "print JSON")
	f.StringSliceVar(&load.Parts, "parts", load.Parts, "`names` of the parts to run")
	f.IntVar(&load.Proxy.Rounds, "rounds", load.Proxy.Rounds, "turns that each contender takes")
	f.DurationVar(&load.Proxy.Turn, "turn", load.Proxy.Turn, "`time` of a turn")
	f.StringSliceVar(&load.Proxy.Workloads, "workloads", load.Proxy.Workloads, "proxy: `names` of the workloads to run")
	f.IntVar(&load.Proxy.Connections, "connections", load.Proxy.Connections, "proxy: connections that make requests at once")
	f.IntVar(&load.Proxy.Streams, "streams", load.Proxy.Streams, "proxy: bulk streams at once")
	f.IntVar(&load.Datapath.Namespaces, "namespaces", load.Datapath.Namespaces, "datapath: sandboxes' networks in the crowded case")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// Each part has defaults of its own.
		if f.Changed("rounds") {
			load.Datapath.Rounds = load.Proxy.Rounds
		}
		if f.Changed("turn") {
			load.Datapath.Turn = load.Proxy.Turn
		}
		if err := load.Check(); err != nil {
			return err
		}
		if err := isolate.Enter(); err != nil {
			return err
		}
		report, err := runNetwork(cmd, load)
		if err != nil {
			return err
		}
		return printReport(cmd.OutOrStdout(), report, *asJSON)
	}
	cmd.AddCommand(&cobra.Command{
		Use: proxyEndCommand, Hidden: true,
		RunE: func(cmd *cobra.Command, args []string) error { return bench.ProxyEnd(args, cmd.OutOrStdout()) },
	})
	return cmd
}

// runNetwork is for an isolated process in which no server is running.
func runNetwork(cmd *cobra.Command, load bench.NetworkLoad) (bench.NetworkReport, error) {
	self, err := os.Executable()
	if err != nil {
		return bench.NetworkReport{}, err
	}
	end := []string{self, "bench", "network", proxyEndCommand}
	return bench.RunNetwork(cmd.Context(), load, bench.NewHost(cpuModel(), nil, ""), end, cmd.ErrOrStderr())
}
