// Package envd is the daemon in every guest. It serves E2B's envd protocol to
// the SDKs and the control routes of package api to the host.
//
// Invariants:
//   - Only /health and CORS preflights are served without the access token, a
//     signature, or proof of being the host.
//   - An idle daemon has no timer: no idle timeouts, no TCP keepalives, no sampling.
//   - No connection from before a restore outlives api.RouteInit.
//
// No lock here is held while another is taken.
package envd

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"agentenv/envd/api"
	"agentenv/envd/events"
	"agentenv/envd/identity"
	"agentenv/envd/process"
	"agentenv/envd/wire"
)

// Machine is what the control routes act on. In a guest it is a boot.Machine.
type Machine interface {
	MountRoot() error
	SetClock(time.Time) error
	Reseed(entropy []byte) error
	Sync() error
	// WithDisk has the disk mounted on dir while use runs. It comes before MountRoot.
	WithDisk(use func(dir string) error) error
	Freeze() (thaw func() error, err error)
	DropCaches() error
	Reclaim(api.Reclaim) (api.Reclaimed, error)
	Settle(context.Context) error
}

// Config says where a Server runs.
type Config struct {
	Machine Machine
	// Listen is the TCP address to serve on.
	Listen string
	// Host is the source address of the host's connections.
	Host netip.Addr
	// Root is where the disk is after MountRoot.
	Root string
	// ToolsPath lists the directories that stand in when an image has no shell.
	ToolsPath []string
	// Enclosure, if set, is where commands run.
	Enclosure *process.Enclosure
}

// Server is the daemon.
type Server struct {
	machine  Machine
	identity *identity.Store
	routes   *http.ServeMux
	listener hostListener
	conns    hostConns
	http     http.Server
	events   events.Log
	root     string
	rooted   atomic.Bool
	// freezing is held while the disk is frozen.
	freezing chan struct{}
}

// Listen returns a Server whose port is open. From here on it reaps every child
// of this process, so nothing else may wait for one.
func Listen(cfg Config) (*Server, error) {
	lc := net.ListenConfig{KeepAlive: -1}
	lc.SetMultipathTCP(false)
	l, err := lc.Listen(context.Background(), "tcp", cfg.Listen)
	if err != nil {
		return nil, err
	}
	s := &Server{machine: cfg.Machine, root: cfg.Root, routes: http.NewServeMux(), freezing: make(chan struct{}, 1)}
	s.identity = identity.NewStore(filepath.Join(cfg.Root, "etc"))
	s.conns.open = map[*hostConn]struct{}{}
	s.listener = hostListener{TCPListener: l.(*net.TCPListener), host: cfg.Host, conns: &s.conns}
	s.http.Handler, s.http.ConnContext = http.HandlerFunc(s.dispatch), connContext
	s.addRoutes(cfg)
	return s, nil
}

// Addr is the address that s listens on.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// Serve answers requests until Close.
func (s *Server) Serve() error { return s.http.Serve(s.listener) }

// Close drops the port and the connections that are being served. Commands run on.
func (s *Server) Close() error { return s.http.Close() }

func (s *Server) dispatch(w http.ResponseWriter, r *http.Request) {
	if control := s.control(r); control != nil {
		control(w, r)
		return
	}
	preflight := allowOrigin(w, r)
	switch {
	case strings.HasPrefix(r.URL.Path, "/aenv/"):
		notFound(w, r)
	case preflight:
		w.WriteHeader(http.StatusNoContent)
	case r.URL.Path == "/health" && (r.Method == http.MethodGet || r.Method == http.MethodHead):
		w.Header().Set("Cache-Control", "no-store")
		w.WriteHeader(http.StatusNoContent)
	default:
		s.withRoot(s.routes.ServeHTTP)(w, r)
	}
}

func notFound(w http.ResponseWriter, r *http.Request) {
	wire.Refuse(w, http.StatusNotFound, "no route for "+r.Method+" "+r.URL.Path)
}

// allowOrigin lets any web page call envd, and reports whether r is a preflight.
// That is safe because no credential is sent implicitly.
func allowOrigin(w http.ResponseWriter, r *http.Request) (preflight bool) {
	if r.Header.Get("Origin") == "" {
		return false
	}
	h := w.Header()
	h.Set("Access-Control-Allow-Origin", "*")
	if r.Method != http.MethodOptions || r.Header.Get("Access-Control-Request-Method") == "" {
		h.Set("Access-Control-Expose-Headers", "*")
		return false
	}
	h.Set("Access-Control-Allow-Methods", "GET, HEAD, POST")
	// A wildcard would not cover Authorization.
	h["Access-Control-Allow-Headers"] = r.Header.Values("Access-Control-Request-Headers")
	h.Set("Access-Control-Max-Age", "7200")
	h.Set("Vary", "Access-Control-Request-Headers")
	return true
}
