package admission

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

var (
	queued = promauto.NewGaugeVec(prometheus.GaugeOpts{
		Name: "aenv_admission_queued", Help: "Starts and captures that are waiting for memory.",
	}, []string{"kind"})
	waits = promauto.NewHistogramVec(prometheus.HistogramOpts{
		Name: "aenv_admission_wait_seconds", Help: "How long those that had to wait for memory did.",
		Buckets: []float64{0.1, 0.5, 1, 2.5, 5, 10, 30, 60},
	}, []string{"kind"})
	refusals = promauto.NewCounterVec(prometheus.CounterOpts{
		Name: "aenv_admission_refused_total", Help: "Starts and captures that were refused for want of memory.",
	}, []string{"kind"})
	actions = promauto.NewCounterVec(prometheus.CounterOpts{
		Name: "aenv_admission_actions_total", Help: "What the node has done for want of memory: reclaim, pause, hold or kill.",
	}, []string{"action"})
)

func init() { // so that the first of each shows as an increase
	for _, kind := range []string{"start", "capture"} {
		queued.WithLabelValues(kind)
		refusals.WithLabelValues(kind)
	}
	for _, action := range []string{"reclaim", "pause", "hold", "kill"} {
		actions.WithLabelValues(action)
	}
}

var (
	totalDesc      = prometheus.NewDesc("aenv_memory_total_bytes", "The host's memory, or the limit of the server's cgroup.", nil, nil)
	availableDesc  = prometheus.NewDesc("aenv_memory_available_bytes", "Memory that is free, or cache that is neither mapped nor dirty.", nil, nil)
	obtainableDesc = prometheus.NewDesc("aenv_memory_obtainable_bytes", "Available memory, and half of the other cache and of the free swap on disk.", nil, nil)
	reserveDesc    = prometheus.NewDesc("aenv_memory_reserve_bytes", "The unit of the levels of pressure.", nil, nil)
	levelDesc      = prometheus.NewDesc("aenv_memory_pressure_level", "0 none, 1 reclaiming, 2 queueing, 3 pausing, 4 critical.", nil, nil)
)

// Describe is for prometheus.Collector.
func (c *Controller) Describe(descs chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, descs) }

// Collect measures at each scrape, since an idle node takes no readings of its own.
func (c *Controller) Collect(metrics chan<- prometheus.Metric) {
	s := c.Status()
	for desc, value := range map[*prometheus.Desc]int64{
		totalDesc: s.Total, availableDesc: s.Available, obtainableDesc: s.Obtainable, reserveDesc: s.Reserve, levelDesc: int64(s.Level),
	} {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value))
	}
}
