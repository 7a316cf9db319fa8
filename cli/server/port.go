package server

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"path/filepath"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"agentenv/ebpf/steer"
	"agentenv/httpapi"
	"agentenv/proxy"
)

type proxySettings struct{ fastPath bool }

func (s *proxySettings) define(f *pflag.FlagSet) {
	f.BoolVar(&s.fastPath, "proxy-fast-path", true, "let the kernel carry the proxy's long and large streams, where it can")
}

// openFastPath returns nil if every stream is to take the ordinary path.
func (n *node) openFastPath(s proxySettings) *steer.Steerer {
	if !s.fastPath || n.certificate != nil {
		return nil
	}
	steerer, err := steer.Open(filepath.Join(n.links.Pins(), "steer"))
	if err != nil {
		slog.Warn("the proxy has no fast path", "why", err)
		return nil
	}
	n.teardown.Push(steerer.Close)
	return steerer
}

// serve opens the port to the API and the proxy.
func (n *node) serve(context.Context) error {
	n.sandboxes.ResumeSuspended()
	n.gate.Serve()
	bound := n.listener.Addr().(*net.TCPAddr)
	if n.domain == "" && !n.cluster.enabled() && !bound.IP.IsLoopback() {
		slog.Warn("sandboxes' host names end in localhost, which other machines cannot use: set the domain to a wildcard name for this one")
	}
	waits, endWaits := context.WithCancel(context.Background())
	api := httpapi.New(waits, httpapi.Config{
		Sandboxes: n.sandboxes, Templates: n.templates, Teams: n.teams, Key: n.key, Admission: n.gate,
		Snapshots: n.snapshots, Storage: n.storage, Builds: n.builds, Images: n.images, Uploads: n.uploads, Runtime: n.runtime,
		Unready: n.membership.unready,
		Settings: httpapi.Settings{
			Limits: n.limits.Limits, Domain: n.suffix, Node: n.records.Node(), AutoPause: n.autoPause, Retention: n.retention,
			Shape: n.base, MaxMemoryMB: max(n.base.MemoryMB, int(n.memoryBytes>>20)),
		},
	})
	cfg := proxy.Config{Sandboxes: n.sandboxes, API: api, FastPath: n.openFastPath(n.proxy), MaxConnections: n.limits.maxConnections()}
	ports := map[*net.TCPListener]*tls.Config{n.listener: n.certificate.config()}
	n.teardown.Do(endWaits)
	if m := n.membership; m != nil {
		if err := n.join(&cfg); err != nil {
			return err
		}
		defer n.teardown.Do(m.Stop) // so that it is sent no more before the ports close
		ports[m.listener] = m.secret.Server(n.records.Node())
	}
	server := proxy.New(cfg)
	if err := prometheus.Register(server); err != nil {
		return err
	}
	n.teardown.Do(func() { prometheus.Unregister(server) })
	var accepting sync.WaitGroup
	for l, config := range ports {
		accepting.Go(func() { server.Serve(l, config) })
	}
	n.teardown.Do(func() {
		n.gate.StopServing()
		for l := range ports {
			l.Close()
		}
		accepting.Wait()
		endWaits()
		server.Close()
	})
	slog.Info("serving", "url", n.url)
	return nil
}
