package server

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"agentenv/bench"
	"agentenv/internal/isolate"
)

const clusterClientCommand = "client"

func benchClusterCommand(s *settings) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cluster",
		Short: "Measure a gateway and a scheduler over simulated nodes",
		Long: "Measure a real gateway, scheduler and etcd as they place, find and list the sandboxes of simulated nodes.\n" +
			"It starts them all, in a network namespace with no uplink, and needs etcd on PATH.",
		Args: cobra.NoArgs,
	}
	load, f := bench.DefaultClusterLoad(), cmd.Flags()
	asJSON := f.Bool("json", false, "print JSON")
	f.IntVar(&load.Nodes, "nodes", load.Nodes, "simulated nodes")
	f.IntVar(&load.Sandboxes, "sandboxes", load.Sandboxes, "sandboxes to create, which fill three quarters of the nodes' memory")
	f.IntVar(&load.Moved, "moved", load.Moved, "sandboxes that then move to another node")
	f.IntVar(&load.Templates, "templates", load.Templates, "templates that they are drawn from")
	f.IntVar(&load.CacheGB, "cache-gb", load.CacheGB, "each node's cache, in GiB")
	f.IntVar(&load.Connections, "connections", load.Connections, "requests at once")
	f.IntVar(&load.Rounds, "rounds", load.Rounds, "turns that the gateway and its floor take")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !f.Changed("moved") {
			load.Moved = min(load.Moved, max(load.Sandboxes/10, 1))
		}
		self, err := os.Executable()
		if err = errors.Join(err, load.Check()); err != nil {
			return err
		}
		if err := isolate.Enter(); err != nil {
			return err
		}
		dir, err := benchDir(cmd, *s)
		if err != nil {
			return err
		}
		report, err := bench.RunCluster(cmd.Context(), bench.ClusterConfig{
			ClusterLoad: load, Host: bench.NewHost(cpuModel(), nil, ""), Dir: dir, Progress: cmd.ErrOrStderr(),
			Program: self, Client: []string{"bench", "cluster", clusterClientCommand},
		})
		if err = errors.Join(err, os.RemoveAll(dir)); err != nil {
			return err
		}
		return printReport(cmd.OutOrStdout(), report, *asJSON)
	}
	cmd.AddCommand(&cobra.Command{
		Use: clusterClientCommand, Hidden: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return bench.ClusterClient(cmd.Context(), cmd.InOrStdin(), cmd.OutOrStdout())
		},
	})
	return cmd
}
