package server

import (
	"context"
	"log/slog"
	"net"

	"agentenv/httpapi"
	"agentenv/proxy"
)

// serve opens the port to the API and the proxy.
func (n *node) serve(context.Context) error {
	n.sandboxes.ResumeSuspended()
	n.gate.Serve()
	bound := n.listener.Addr().(*net.TCPAddr)
	if n.domain == "" && !bound.IP.IsLoopback() {
		slog.Warn("sandboxes' host names end in localhost, which other machines cannot use: set the domain to a wildcard name for this one")
	}
	waits, endWaits := context.WithCancel(context.Background())
	api := httpapi.New(waits, httpapi.Config{
		Sandboxes: n.sandboxes, Templates: n.templates, Key: n.key, Node: n.records.Node(), AutoPause: n.autoPause, Retention: n.retention,
		Snapshots: n.snapshots, Storage: n.storage, Builds: n.builds, Images: n.images, Uploads: n.uploads, Runtime: n.runtime,
		Admission: n.gate, Domain: n.suffix, Shape: n.base, MaxMemoryMB: max(n.base.MemoryMB, int(n.memoryBytes>>20)),
	})
	server, accepting := proxy.New(n.sandboxes, api, n.key), make(chan struct{})
	go func() {
		defer close(accepting)
		server.Serve(n.listener, n.certificate.config())
	}()
	n.teardown.Do(func() {
		n.gate.StopServing()
		n.listener.Close()
		<-accepting
		endWaits()
		server.Close()
	})
	slog.Info("serving", "url", n.url)
	return nil
}
