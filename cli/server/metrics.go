package server

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"

	"agentenv/sandbox"
)

var (
	sandboxesDesc    = prometheus.NewDesc("aenv_sandboxes", "Every team's sandboxes on this node.", []string{"state"}, nil)
	stagedDesc       = prometheus.NewDesc("aenv_staged_bytes", "Memory that captures hold until they are durable.", nil, nil)
	cacheUsedDesc    = prometheus.NewDesc("aenv_cache_used_bytes", "Disk that the cache of layers takes.", nil, nil)
	cacheLimitDesc   = prometheus.NewDesc("aenv_cache_limit_bytes", "The most that it may take.", nil, nil)
	cacheReadsDesc   = prometheus.NewDesc("aenv_cache_reads_total", "Chunks that reads found in the cache, or waited for.", []string{"result"}, nil)
	cacheFetchedDesc = prometheus.NewDesc("aenv_cache_fetched_bytes_total", "What the cache has fetched.", nil, nil)
)

// holdings is a prometheus.Collector of what a node has now, which it counts only when it is asked.
type holdings struct{ n *node }

func (n *node) exportHoldings(context.Context) error {
	if err := prometheus.Register(holdings{n}); err != nil {
		return err
	}
	n.teardown.Do(func() { prometheus.Unregister(holdings{n}) })
	return nil
}

func (holdings) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{sandboxesDesc, stagedDesc, cacheUsedDesc, cacheLimitDesc, cacheReadsDesc, cacheFetchedDesc} {
		descs <- desc
	}
}

func (h holdings) Collect(metrics chan<- prometheus.Metric) {
	send := func(desc *prometheus.Desc, kind prometheus.ValueType, value int64, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, kind, float64(value), labels...)
	}
	counts := h.n.sandboxes.Count()
	for _, state := range sandbox.States {
		send(sandboxesDesc, prometheus.GaugeValue, int64(counts[state]), string(state))
	}
	send(stagedDesc, prometheus.GaugeValue, h.n.storage.StagedBytes())
	if !h.n.storage.Alive() { // a call would wait for its successor, and the scrape with it
		return
	}
	if cache, err := h.n.storage.CacheStats(); err == nil {
		send(cacheUsedDesc, prometheus.GaugeValue, cache.Used)
		send(cacheLimitDesc, prometheus.GaugeValue, cache.Limit)
		send(cacheReadsDesc, prometheus.CounterValue, cache.Hits, "hit")
		send(cacheReadsDesc, prometheus.CounterValue, cache.Misses, "miss")
		send(cacheFetchedDesc, prometheus.CounterValue, cache.FetchedBytes)
	}
}
