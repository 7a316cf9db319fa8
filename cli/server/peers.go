package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"agentenv/cluster/directory"
	"agentenv/repo/peer"
	"agentenv/storage"
)

// peerSettings say whether and how a cluster's nodes read each other's caches.
type peerSettings struct {
	enabled  bool
	listen   string
	timeout  time.Duration
	sendMbps uint32
}

func (p *peerSettings) define(f *pflag.FlagSet) {
	f.BoolVar(&p.enabled, "p2p", false, "fetch layers from the cluster's other nodes before the repository, and serve them in turn")
	f.StringVar(&p.listen, "p2p-listen", ":8002", "`address` at which they are served")
	f.DurationVar(&p.timeout, "p2p-timeout", 500*time.Millisecond, "`time` for which another node may be silent before it is passed over for the repository")
	f.Uint32Var(&p.sendMbps, "p2p-limit-mbps", 4000, "`megabits` a second that this node may send to the others; 0 is no limit")
}

func (p *peerSettings) check(c clusterSettings) error {
	if _, _, err := net.SplitHostPort(p.listen); err != nil {
		return fmt.Errorf("p2p-listen must be HOST:PORT, not %q", p.listen)
	}
	switch {
	case p.timeout < 10*time.Millisecond || p.timeout > time.Minute:
		return fmt.Errorf("p2p-timeout must be from 10ms to 1m, not %v", p.timeout)
	case p.enabled && !c.enabled():
		return errors.New("p2p is for a cluster's nodes: set etcd and cluster-secret-file")
	}
	return nil
}

// sharePeers leaves the storage process sharing its cache when the server stops, for the guests that may run on.
func (n *node) sharePeers(context.Context) error {
	if !n.peers.enabled {
		_, err := n.storage.Share(nil) // it may be an earlier server's
		return err
	}
	m := n.membership
	listening, err := n.storage.Share(&peer.Config{
		Self: n.records.Node(), Listen: n.peers.listen, Secret: m.secret, Timeout: n.peers.timeout, SendRate: int64(n.peers.sendMbps) * 1e6 / 8,
	})
	if err != nil {
		return fmt.Errorf("%w; --p2p-listen chooses another address", err)
	}
	if listening == "" {
		slog.Warn("the storage process is of a release without p2p, which is off until the server is next stopped with SIGTERM")
		return nil
	}
	if m.chunks, err = n.cluster.advertised(listening); err != nil {
		return err
	}
	metrics := peerMetrics{n.storage}
	if err := prometheus.Register(metrics); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	var following sync.WaitGroup
	following.Go(func() { followPeers(ctx, m.directory, n.storage) })
	n.teardown.Do(func() {
		stop()
		following.Wait()
		prometheus.Unregister(metrics)
	})
	slog.Info("the cache is shared with other nodes", "address", m.chunks)
	return nil
}

// followPeers keeps the storage process told of the live nodes that serve chunks. One that is draining still does.
func followPeers(ctx context.Context, d *directory.Directory, to *storage.Client) {
	var told []peer.Member
	for stale := true; ctx.Err() == nil; {
		view := d.View()
		var members []peer.Member
		for _, n := range view.Nodes {
			if n.Chunks != "" && n.Alive() && !n.Dead {
				members = append(members, peer.Member{ID: n.ID, Address: n.Chunks})
			}
		}
		if view.Loaded && (stale || !slices.Equal(members, told)) {
			err := to.SetPeers(members)
			if told, stale = members, err != nil; stale {
				slog.Warn("could not tell the storage process of its peers", "error", err)
			}
		}
		select {
		case <-view.Superseded():
		case <-ctx.Done():
		}
	}
}

var (
	peersDesc      = prometheus.NewDesc("aenv_p2p_peers", "The other nodes that serve chunks.", []string{"state"}, nil)
	peerBytesDesc  = prometheus.NewDesc("aenv_p2p_bytes_total", "Bytes of chunks from other nodes, and to them.", []string{"direction"}, nil)
	passedOverDesc = prometheus.NewDesc("aenv_p2p_passed_over_total", "Requests to another node that the repository answered instead.", []string{"reason"}, nil)
	refusedDesc    = prometheus.NewDesc("aenv_p2p_refused_total", "Other nodes' requests that this one was too busy for.", nil, nil)
)

// peerMetrics is a prometheus.Collector of what the storage process counts.
type peerMetrics struct{ storage *storage.Client }

func (peerMetrics) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{peersDesc, peerBytesDesc, passedOverDesc, refusedDesc} {
		descs <- desc
	}
}

func (m peerMetrics) Collect(metrics chan<- prometheus.Metric) {
	st, err := m.storage.PeerStats()
	if err != nil { // it has died, which must not cost the scrape its other metrics
		return
	}
	metrics <- prometheus.MustNewConstMetric(peersDesc, prometheus.GaugeValue, float64(st.Usable), "usable")
	metrics <- prometheus.MustNewConstMetric(peersDesc, prometheus.GaugeValue, float64(st.Shunned), "shunned")
	metrics <- prometheus.MustNewConstMetric(peerBytesDesc, prometheus.CounterValue, float64(st.Received), "received")
	metrics <- prometheus.MustNewConstMetric(peerBytesDesc, prometheus.CounterValue, float64(st.Sent), "sent")
	metrics <- prometheus.MustNewConstMetric(refusedDesc, prometheus.CounterValue, float64(st.Refused))
	for _, why := range peer.Reasons {
		metrics <- prometheus.MustNewConstMetric(passedOverDesc, prometheus.CounterValue, float64(st.PassedOver[why]), string(why))
	}
}
