package gateway

import (
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/valyala/fasthttp/fasthttpadaptor"

	"agentenv/internal/stage"
)

// metrics have a registry of their own, since the default one has a node's.
type metrics struct {
	registry                     *prometheus.Registry
	requests                     *prometheus.HistogramVec
	accepted, refused, unreached prometheus.Counter
	notSent, noReply             prometheus.Counter
	moved, notOffered, unmoved   prometheus.Counter
}

func newMetrics(g *Gateway) *metrics {
	m := &metrics{registry: prometheus.NewRegistry()}
	m.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(m.registry)
	m.requests = with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "aenv_gateway_request_seconds", Help: "Time taken to answer requests to the API.", Buckets: stage.Buckets,
	}, []string{"method", "route", "status"})
	byResult := func(name, help string) func(...string) prometheus.Counter {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"result"}).WithLabelValues
	}
	tries := byResult("aenv_gateway_create_tries_total", "Creates that were put to a node.")
	m.accepted, m.refused, m.unreached = tries("answered"), tries("refused"), tries("unreachable")
	failures := byResult("aenv_gateway_unanswered_total", "Requests that a node or a scheduler did not answer.")
	m.notSent, m.noReply = failures("not_sent"), failures("no_reply")
	rehomings := byResult("aenv_gateway_rehomings_total", "Attempts to have another node take a sandbox whose own does not answer.")
	m.moved, m.notOffered, m.unmoved = rehomings("ok"), rehomings("not_offered"), rehomings("failed")
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "aenv_gateway_moved_sandboxes", Help: "Sandboxes that are not on the node that made them."}, func() float64 {
		n, _ := g.owners.Len()
		return float64(n)
	})
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "aenv_gateway_etcd_up", Help: "Whether etcd answered when it was last asked."}, func() float64 {
		if g.cfg.Directory.Ready() != nil {
			return 0
		}
		return 1
	})
	return m
}

// observer makes each of a route's series at its first use.
func (m *metrics) observer(r route) func(status int, took time.Duration) {
	var byClass [6]func() prometheus.Observer
	for class := range byClass {
		byClass[class] = sync.OnceValue(func() prometheus.Observer {
			return m.requests.WithLabelValues(r.method, r.path, strconv.Itoa(class)+"xx")
		})
	}
	return func(status int, took time.Duration) {
		byClass[min(status/100, len(byClass)-1)]().Observe(took.Seconds())
	}
}

func (m *metrics) scrape() handler {
	gather := fasthttpadaptor.NewFastHTTPHandler(promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}))
	return func(c *call) error {
		gather(c.RequestCtx)
		return nil
	}
}
