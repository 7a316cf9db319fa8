package server

import (
	"fmt"
	"log/slog"
	"net"

	"github.com/spf13/cobra"

	"agentenv/cluster"
	"agentenv/cluster/scheduler"
)

func schedulerCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "scheduler",
		Short: "Run one of a cluster's schedulers",
		Long: "Run one of a cluster's schedulers, which choose the nodes for new sandboxes and move paused ones off nodes that are gone.\n" +
			"It needs no root and keeps nothing, and any number may run.",
		Args: cobra.NoArgs,
	}
	r := newRole(cmd, fmt.Sprintf(":%d", cluster.SchedulerPort), "`address` at which it serves the cluster, its health and its metrics")
	failoverAfter := cmd.Flags().Duration("failover-after", scheduler.DefaultFailoverAfter, "`time` that a node may be down before its durable paused sandboxes are moved to others")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *failoverAfter < 0 {
			return fmt.Errorf("failover-after must be 0 or more, not %v", *failoverAfter)
		}
		secret, members, err := r.cluster.open(cmd.Context())
		if err != nil {
			return err
		}
		defer members.Close()
		l, err := net.Listen("tcp", r.listen)
		if err != nil {
			return fmt.Errorf("%w; --listen chooses another address", err)
		}
		defer l.Close()
		address, err := r.cluster.advertised(l.Addr().String())
		if err != nil {
			return err
		}
		slog.Info("serving", "url", "http://"+address)
		s := scheduler.New(scheduler.Config{Directory: members, Secret: secret, Address: address, FailoverAfter: *failoverAfter})
		s.Metrics().MustRegister(buildInfo)
		s.Serve(cmd.Context(), l)
		return nil
	}
	return cmd
}
