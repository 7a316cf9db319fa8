package server

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"agentenv/internal/version"
)

// buildInfo is in the default registry, which is a node's.
var buildInfo = func() prometheus.Gauge {
	build := version.This()
	gauge := promauto.NewGauge(prometheus.GaugeOpts{
		Name: "aenv_build_info", Help: "Always 1. The labels say which build is running.",
		ConstLabels: prometheus.Labels{"version": build.Version, "commit": build.Commit},
	})
	gauge.Set(1)
	return gauge
}()
