package httpapi

import (
	"math"
	"slices"
	"sync"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox"
)

const maxMetricIDs = 100

type metricView struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      uint16    `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       int64     `json:"memUsed"`
	MemTotal      int64     `json:"memTotal"`
	MemCache      int64     `json:"memCache"`
	DiskUsed      int64     `json:"diskUsed"`
	DiskTotal     int64     `json:"diskTotal"`

	NetSentBytes     uint64 `json:"netSentBytes"`
	NetReceivedBytes uint64 `json:"netReceivedBytes"`
	NetSentDrops     uint64 `json:"netSentDrops"`
	NetReceivedDrops uint64 `json:"netReceivedDrops"`
}

func viewMetric(s sandbox.Sample) metricView {
	return metricView{
		Timestamp: s.Time.Truncate(time.Second), TimestampUnix: s.Time.Unix(),
		CPUCount: s.CPUCount, CPUUsedPct: s.CPUUsedPct,
		MemUsed: s.MemUsed, MemTotal: s.MemTotal, MemCache: s.MemCache,
		DiskUsed: s.DiskUsed, DiskTotal: s.DiskTotal,
		NetSentBytes: s.Net.SentBytes, NetReceivedBytes: s.Net.ReceivedBytes, NetSentDrops: s.Net.SentDrops, NetReceivedDrops: s.Net.ReceivedDrops,
	}
}

func (s *server) metrics(c *fasthttp.RequestCtx) error {
	start, err := queryInt(c, "start", 0, math.MaxInt, 0)
	if err != nil {
		return err
	}
	end, err := queryInt(c, "end", 0, math.MaxInt, math.MaxInt)
	if err != nil {
		return err
	}
	if start > end {
		return invalid("start, %d, is after end, %d", start, end)
	}
	samples, err := s.Sandboxes.Metrics(pathID(c))
	if err != nil {
		return err
	}
	return replyEach(c, slices.DeleteFunc(samples, func(sample sandbox.Sample) bool {
		at := int(sample.Time.Unix())
		return at < start || at > end
	}), viewMetric)
}

// latestMetrics gives the last sample of each running sandbox among those named.
func (s *server) latestMetrics(c *fasthttp.RequestCtx) error {
	ids := queryList(c, "sandbox_ids")
	if len(ids) == 0 || len(ids) > maxMetricIDs {
		return invalid("sandbox_ids must have from 1 to %d ids, joined by commas, not %d", maxMetricIDs, len(ids))
	}
	var (
		asking sync.WaitGroup // all at once, so that silent guests cost one wait between them
		mu     sync.Mutex
		latest = map[string]metricView{}
	)
	for _, id := range ids {
		if info, err := s.Sandboxes.Get(id); err != nil || info.State != sandbox.Running {
			continue
		}
		asking.Go(func() {
			if samples, _ := s.Sandboxes.Metrics(id); len(samples) > 0 { // one that has just gone is left out
				mu.Lock()
				defer mu.Unlock()
				latest[id] = viewMetric(samples[len(samples)-1])
			}
		})
	}
	asking.Wait()
	return reply(c, fasthttp.StatusOK, map[string]any{"sandboxes": latest})
}
