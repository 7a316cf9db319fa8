// Package stage times the stages of operations, as Prometheus histograms. A clock's
// stages never overlap, so they add up to its operation.
package stage

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	dto "github.com/prometheus/client_model/go"
)

// The stages whose time is not aenv's own.
const (
	VMM   = "vmm"   // calls to the VMM, with its start and its copying of pages
	Guest = "guest" // waiting for envd
)

// Buckets run from a tenth of a millisecond to nearly a minute.
var Buckets = prometheus.ExponentialBuckets(100e-6, 2, 20)

var seconds = promauto.NewHistogramVec(prometheus.HistogramOpts{
	Name: "aenv_stage_seconds", Help: "Time spent in each stage of an operation.", Buckets: Buckets,
}, []string{"operation", "stage"})

// Clock shares out the time of one operation among its stages. It is for one goroutine.
type Clock struct {
	operation string
	last      time.Time
	spent     map[string]time.Duration
}

// Start begins an operation, which Stop ends.
func Start(operation string) *Clock {
	return &Clock{operation: operation, last: time.Now(), spent: map[string]time.Duration{}}
}

// Lap gives the time since the last lap to a stage, which may have had some before.
func (c *Clock) Lap(stage string) { c.LapAt(stage, time.Now()) }

// LapAt is Lap for a stage that ended earlier. It reports false, and does nothing, if that was before the last lap.
func (c *Clock) LapAt(stage string, end time.Time) bool {
	if end.Before(c.last) {
		return false
	}
	c.spent[stage] += end.Sub(c.last)
	c.last = end
	return true
}

// Stop records the laps.
func (c *Clock) Stop() {
	for stage, spent := range c.spent {
		seconds.WithLabelValues(c.operation, stage).Observe(spent.Seconds())
	}
}

// Totals gives the time so far in each stage of some operations, by "operation/stage".
func Totals(operations ...string) map[string]time.Duration {
	all := make(chan prometheus.Metric)
	go func() {
		defer close(all)
		seconds.Collect(all)
	}()
	totals := map[string]time.Duration{}
	for metric := range all {
		var m dto.Metric
		if metric.Write(&m) == nil && slices.Contains(operations, m.GetLabel()[0].GetValue()) {
			name := m.GetLabel()[0].GetValue() + "/" + m.GetLabel()[1].GetValue()
			totals[name] = time.Duration(m.GetHistogram().GetSampleSum() * float64(time.Second))
		}
	}
	return totals
}

// Time is for an operation's stage that stands alone: defer what it returns.
func Time(operation, stage string) (stop func()) {
	start := time.Now()
	return func() { seconds.WithLabelValues(operation, stage).Observe(time.Since(start).Seconds()) }
}
