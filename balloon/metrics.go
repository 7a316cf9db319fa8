package balloon

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// The values of the label step.
const (
	stepDisk  = "trim_disk"
	stepGuest = "reclaim"
	stepRest  = "rest"
	stepFile  = "trim_memory"
)

var (
	steps = promauto.NewCounterVec(prometheus.CounterOpts{
		Name: "aenv_reclaim_steps_total", Help: "Steps taken to get memory back from guests.",
	}, []string{"step", "result"})
	droppedBytes = promauto.NewCounter(prometheus.CounterOpts{
		Name: "aenv_reclaim_dropped_bytes_total", Help: "Caches that guests say they have dropped.",
	})
	squeezes = promauto.NewCounter(prometheus.CounterOpts{
		Name: "aenv_reclaim_squeezes_total", Help: "Times that a shortage of memory had every guest reclaimed at once.",
	})
)
