package server

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"agentenv/internal/version"
)

func init() {
	build := version.This()
	promauto.NewGaugeVec(prometheus.GaugeOpts{
		Name: "aenv_build_info", Help: "Always 1. The labels say which build is running.",
	}, []string{"version", "commit"}).WithLabelValues(build.Version, build.Commit).Set(1)
}
