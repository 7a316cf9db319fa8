package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/spf13/cobra"

	"agentenv/cluster/gateway"
	"agentenv/cluster/link"
	"agentenv/proxy"
)

// gatewaySettings has a node's settings for those of its port, which mean the same here.
type gatewaySettings struct {
	*role
	port        settings
	stopTimeout time.Duration
}

func gatewayCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "gateway",
		Short: "Serve the API and the proxy for a whole cluster",
		Long:  "Serve the API and the proxy for a whole cluster. A gateway keeps no state, so any number may run.",
		Args:  cobra.NoArgs,
	}
	s := &gatewaySettings{role: newRole(cmd, ":8080", "`address` of the API and the proxy")}
	f := cmd.Flags()
	f.Lookup("advertise").Hidden = true // nothing calls a gateway, but it may share its variables with what does
	s.port.defineNames(f)
	s.port.limits.defineConnections(f)
	f.DurationVar(&s.stopTimeout, "stop-timeout", 20*time.Second, "longest `time` that a gateway which is told to stop waits for the requests under way")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := s.check(); err != nil {
			return err
		}
		return s.run(cmd.Context())
	}
	return cmd
}

func (s *gatewaySettings) check() error {
	if s.stopTimeout < 0 {
		return fmt.Errorf("stop-timeout must not be negative, and is %v", s.stopTimeout)
	}
	return errors.Join(s.port.checkNames(), s.port.limits.check())
}

func (s *gatewaySettings) run(ctx context.Context) error {
	certificate, err := s.port.openCertificate()
	if err != nil {
		return err
	}
	secret, directory, err := s.cluster.open(ctx)
	if err != nil {
		return err
	}
	defer directory.Close()
	listener, err := proxy.Listen(s.listen)
	if err != nil {
		return fmt.Errorf("%w; --listen chooses another address", err)
	}
	if s.port.domain == "" && !listener.Addr().(*net.TCPAddr).IP.IsLoopback() {
		slog.Warn("sandboxes' host names end in localhost, which other machines cannot use: set the domain to a wildcard name for the gateways")
	}
	links := link.New(secret)
	defer links.Close()
	url, domain := s.port.names(listener.Addr().String(), certificate)
	g := gateway.New(gateway.Config{Directory: directory, Links: links, Secret: secret, Domain: domain, MaxConnections: s.port.limits.maxConnections()})
	g.Metrics().MustRegister(buildInfo)
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	slog.Info("serving", "url", url)
	g.Serve(listener, certificate.config())

	slog.Info("stopping: finishing the requests under way")
	grace, cancel := context.WithTimeout(context.Background(), s.stopTimeout)
	defer cancel()
	g.Stop(grace)
	return nil
}
