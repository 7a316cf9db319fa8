package proxy

import (
	"errors"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"agentenv/ebpf/steer"
)

var (
	streamsOpen = prometheus.NewDesc("aenv_proxy_streams",
		"Open tunnels, and replies that may take the fast path, by the path that carries them.", []string{"path"}, nil)
	fastPathOffers = prometheus.NewDesc("aenv_proxy_fast_path_offers_total",
		"Streams offered to the fast path, by result.", []string{"result"}, nil)
	fastPathBytes = prometheus.NewDesc("aenv_proxy_fast_path_bytes_total",
		"Bytes that the fast path has delivered, by receiver.", []string{"to"}, nil)
)

type counts struct {
	streams, steered        atomic.Int64 // open now; the first includes the second
	taken, busy, unsuitable atomic.Int64 // offers
}

func (c *counts) offered(err error) {
	switch {
	case err == nil:
		c.taken.Add(1)
	case errors.Is(err, steer.ErrBusy):
		c.busy.Add(1)
	default:
		c.unsuitable.Add(1)
	}
}

// Describe is part of prometheus.Collector.
func (s *Server) Describe(descs chan<- *prometheus.Desc) {
	descs <- streamsOpen
	descs <- fastPathOffers
	descs <- fastPathBytes
}

// Collect is part of prometheus.Collector.
func (s *Server) Collect(metrics chan<- prometheus.Metric) {
	c := &s.counts
	steered := c.steered.Load()
	for path, n := range map[string]int64{"fast": steered, "ordinary": max(c.streams.Load()-steered, 0)} {
		metrics <- prometheus.MustNewConstMetric(streamsOpen, prometheus.GaugeValue, float64(n), path)
	}
	if s.fastPath == nil {
		return
	}
	for result, n := range map[string]int64{"taken": c.taken.Load(), "busy": c.busy.Load(), "unsuitable": c.unsuitable.Load()} {
		metrics <- prometheus.MustNewConstMetric(fastPathOffers, prometheus.CounterValue, float64(n), result)
	}
	toGuests, toClients, err := s.fastPath.Bytes()
	if err != nil {
		metrics <- prometheus.NewInvalidMetric(fastPathBytes, err)
		return
	}
	metrics <- prometheus.MustNewConstMetric(fastPathBytes, prometheus.CounterValue, float64(toGuests), "guest")
	metrics <- prometheus.MustNewConstMetric(fastPathBytes, prometheus.CounterValue, float64(toClients), "client")
}
