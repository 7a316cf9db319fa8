package member

import (
	"maps"
	"math"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"github.com/valyala/fasthttp"

	"agentenv/cluster"
	"agentenv/sandbox"
	"agentenv/sandbox/admission"
	"agentenv/snapshot"
)

const (
	// freshFor is how long a measurement serves, however many schedulers ask.
	freshFor   = 500 * time.Millisecond
	maxSources = 256
)

func (m *Member) report(_ *fasthttp.RequestCtx, request cluster.ReportRequest) (cluster.Report, error) {
	if request.Elsewhere != nil {
		m.Sandboxes.SetUsedElsewhere(request.Elsewhere)
	}
	r := cluster.Report{
		Draining: m.draining(), FreeBytes: m.Admission.Free(math.MaxInt64), MemoryBytes: m.Admission.Status().Total,
		StartBytes: admission.Allowance(m.Shape), CPUs: runtime.NumCPU(), Used: m.Sandboxes.UsedHere(),
	}
	r.IdleCPUs = m.gauge.idle() * float64(r.CPUs)
	if r.Draining {
		r.Running = int(m.starting.Load())
	}
	counts := m.Sandboxes.Count()
	r.Running, r.Paused, r.Lost = r.Running+counts[sandbox.Running], counts[sandbox.Paused], counts[sandbox.Lost]
	if stuck := m.stuck.Load(); stuck != nil {
		r.Stuck = *stuck
	}
	if h := m.holdings.current(&m.Node); h.Generation != request.Known {
		r.Holdings = h
	}
	return r, nil
}

// gauge measures the share of the host's CPU time that was idle between two looks.
type gauge struct {
	mu          sync.Mutex
	at          time.Time
	spare, busy float64 // seconds
	share       float64
}

func (g *gauge) idle() float64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	if time.Since(g.at) < freshFor {
		return g.share
	}
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return g.share
	}
	stat, err := fs.Stat()
	t := stat.CPUTotal
	spare, busy := t.Idle+t.Iowait, t.User+t.Nice+t.System+t.IRQ+t.SoftIRQ+t.Steal
	if passed := spare - g.spare + busy - g.busy; err == nil && passed > 0 {
		g.share = min(max((spare-g.spare)/passed, 0), 1)
		g.at, g.spare, g.busy = time.Now(), spare, busy
	}
	return g.share
}

// holdings is the sources that this node has lately started, and which of those it still has near.
type holdings struct {
	mu      sync.Mutex
	sources map[cluster.Source]*source

	measuring sync.Mutex
	measured  time.Time
	latest    *cluster.Holdings
}

type source struct {
	snapshot.Manifest
	used time.Time // guarded by holdings.mu
	most int64     // of its bytes that the cache has held; guarded by holdings.measuring
}

func (h *holdings) started(key cluster.Source, from *snapshot.Manifest) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.sources[key]; s != nil && slices.Equal(s.Disk, from.Disk) && slices.Equal(s.Memory, from.Memory) {
		s.used = time.Now()
		return
	}
	if h.sources == nil {
		h.sources = map[cluster.Source]*source{}
	}
	if h.sources[key] = (&source{Manifest: *from, used: time.Now()}); len(h.sources) > maxSources {
		delete(h.sources, slices.MinFunc(slices.Collect(maps.Keys(h.sources)), func(a, b cluster.Source) int { return h.sources[a].used.Compare(h.sources[b].used) }))
	}
}

// current counts a source as cached until half of the most that the cache has had of it is gone.
func (h *holdings) current(n *Node) *cluster.Holdings {
	h.measuring.Lock()
	defer h.measuring.Unlock()
	if time.Since(h.measured) < freshFor {
		return h.latest
	}
	h.mu.Lock()
	sources := maps.Clone(h.sources)
	h.mu.Unlock()
	var layers []string
	for _, s := range sources {
		layers = slices.Concat(layers, s.Disk, s.Memory)
	}
	cached, _ := n.Storage.CachedBytes(layers) // a storage process that does not answer has nothing
	next := &cluster.Holdings{Abilities: n.Runtime.Abilities()}
	for _, key := range slices.Sorted(maps.Keys(sources)) {
		s, bytes := sources[key], int64(0)
		for _, layer := range slices.Concat(s.Disk, s.Memory) {
			bytes += cached[layer]
		}
		if s.most = max(s.most, bytes); 2*bytes >= s.most {
			next.Cached = append(next.Cached, key)
			if n.Runtime.IsWarm(s.Manifest) {
				next.Warm = append(next.Warm, key)
			}
		}
	}
	if h.measured = time.Now(); h.latest != nil {
		next.Generation = h.latest.Generation
	}
	if !reflect.DeepEqual(next, h.latest) {
		next.Generation, h.latest = uint64(h.measured.UnixNano()), next // which no earlier server has used
	}
	return h.latest
}
