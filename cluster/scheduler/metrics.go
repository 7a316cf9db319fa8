package scheduler

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/valyala/fasthttp"
	"github.com/valyala/fasthttp/fasthttpadaptor"
)

// metrics have a registry of their own, since the default one has a node's.
type metrics struct {
	registry         *prometheus.Registry
	placements       [reasons]prometheus.Counter
	reported, missed prometheus.Counter
	moved, unmoved   prometheus.Counter
}

func newMetrics(s *Scheduler) *metrics {
	m := &metrics{registry: prometheus.NewRegistry()}
	m.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(m.registry)
	byResult := func(name, help string) func(...string) prometheus.Counter {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"result"}).WithLabelValues
	}
	placements := byResult("aenv_scheduler_placements_total", "Requests for a placement.")
	for why := range reasons {
		m.placements[why] = placements(why.String())
	}
	reports := byResult("aenv_scheduler_reports_total", "Requests to nodes for a report.")
	m.reported, m.missed = reports("ok"), reports("failed")
	failovers := byResult("aenv_scheduler_failovers_total", "Attempts to move a paused sandbox off a node that is gone.")
	m.moved, m.unmoved = failovers("ok"), failovers("failed")
	for _, status := range []string{ready, draining, unreachable, dead} {
		with.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "aenv_scheduler_nodes", Help: "Nodes in the cluster.", ConstLabels: prometheus.Labels{"status": status},
		}, func() (count float64) {
			s.mu.Lock()
			defer s.mu.Unlock()
			for _, n := range s.fleet.nodes {
				if n.status() == status {
					count++
				}
			}
			return count
		})
	}
	return m
}

// Metrics is the registry that /metrics serves.
func (s *Scheduler) Metrics() prometheus.Registerer { return s.metrics.registry }

func (m *metrics) handler() fasthttp.RequestHandler {
	return fasthttpadaptor.NewFastHTTPHandler(promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}))
}
