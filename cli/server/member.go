package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"time"

	"github.com/spf13/pflag"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
	"agentenv/cluster/member"
	"agentenv/cluster/relay"
	"agentenv/internal/trust"
	"agentenv/proxy"
	"agentenv/sandbox"
)

// memberSettings are a node's own part of the cluster's.
type memberSettings struct {
	listen      string
	drainOnStop time.Duration
}

func (m *memberSettings) define(f *pflag.FlagSet) {
	f.StringVar(&m.listen, "cluster-listen", fmt.Sprint(":", cluster.NodePort), "`address` at which a node serves the rest of its cluster")
	f.DurationVar(&m.drainOnStop, "drain-on-stop", 0, "longest `time` that a node which is told to stop first spends moving its sandboxes to others")
}

func (m *memberSettings) check() error {
	if _, _, err := net.SplitHostPort(m.listen); err != nil {
		return fmt.Errorf("cluster-listen must be HOST:PORT, not %q", m.listen)
	}
	if m.drainOnStop < 0 {
		return fmt.Errorf("drain-on-stop must not be negative, and is %v", m.drainOnStop)
	}
	return nil
}

// checkShared is apart from the other checks, since `aenv env` is run with a gateway's settings too.
func (s *settings) checkShared() error {
	if s.cluster.enabled() && s.repository.backend != repoOSS && s.repository.dir == "" {
		return errors.New("a cluster's nodes share a repository: set repo to oss, or repo-dir to a directory that they all mount")
	}
	return nil
}

// membership is what a node has if it is in a cluster.
type membership struct {
	*member.Member
	secret    *trust.Secret
	directory *directory.Directory
	links     *link.Links
	listener  *net.TCPListener
	chunks    string // the address at which other nodes read its cache, if they do
}

// reachCluster comes before anything that takes long, since its settings may be wrong.
func (n *node) reachCluster(ctx context.Context) (err error) {
	if !n.cluster.enabled() {
		return nil
	}
	m := new(membership)
	if m.secret, m.directory, err = n.cluster.open(ctx); err != nil {
		return err
	}
	n.teardown.Do(m.directory.Close)
	m.links = link.New(m.secret)
	n.teardown.Do(m.links.Close)
	if m.listener, err = proxy.Listen(n.member.listen); err != nil {
		return fmt.Errorf("%w; --cluster-listen chooses another address", err)
	}
	n.teardown.Do(func() { m.listener.Close() })
	n.membership, n.key = m, m.secret.OperatorKey()
	return replaceKey(n.home, n.key)
}

// openMember comes before the sandboxes, so that at a stop it is there for the last of their pauses.
func (n *node) openMember(context.Context) (err error) {
	m := n.membership
	if m == nil {
		return nil
	}
	self := directory.Node{Peer: link.Peer{ID: n.records.Node()}, Chunks: m.chunks}
	self.Host, _ = os.Hostname() // it is only for people
	if self.Address, err = n.cluster.advertised(m.listener.Addr().String()); err != nil {
		return err
	}
	m.Member = member.New(m.directory, m.links, self, n.records, n.storage.Repo())
	n.unlessLeaving(func() error {
		if n.sandboxes != nil {
			n.sandboxes.AwaitOffers()
		}
		return nil
	})
	return nil
}

func (m *membership) forSandboxes() sandbox.Cluster {
	if m == nil {
		return nil
	}
	return m.Member
}

func (m *membership) unready() (why string) {
	if m == nil {
		return ""
	}
	return m.Unready()
}

// join lets the port's server answer for the cluster. It is to be stopped before that.
func (n *node) join(cfg *proxy.Config) error {
	m := n.membership
	cfg.API, cfg.Nodes = m.Handler(cfg.API), relay.Nodes{Links: m.links, Find: m.Find}
	return m.Start(member.Node{Sandboxes: n.sandboxes, Runtime: n.runtime, Admission: n.gate, Storage: n.storage, Teams: n.teams, Key: n.key, Shape: n.base, HasDomain: n.domain != ""})
}

// drainBeforeStop leaves whatever cannot be moved to be paused with the stop.
func (n *node) drainBeforeStop() {
	if n.membership == nil || n.member.drainOnStop == 0 {
		return
	}
	slog.Info("moving sandboxes to other nodes")
	ctx, cancel := context.WithTimeout(context.Background(), n.member.drainOnStop)
	defer cancel()
	if err := n.membership.Leave(ctx); err != nil {
		slog.Warn("some sandboxes could not be moved", "error", err)
	}
}
