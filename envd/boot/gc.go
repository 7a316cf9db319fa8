package boot

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// minGarbage is how far a small heap may grow between collections.
const minGarbage = 4 << 20

// QuietCollector makes the garbage collector run only when the heap has grown.
// By default it also runs every two minutes, which wakes an idle guest and turns
// pages that it shares with its snapshot into private ones. That timer is off
// when GOGC is, so a memory limit that follows the live heap does GOGC's work.
func QuietCollector() {
	debug.SetGCPercent(-1)
	followHeap(struct{}{})
}

// followHeap sets the limit, and arranges to run again after the next collection.
func followHeap(struct{}) {
	samples := []metrics.Sample{
		{Name: "/memory/classes/total:bytes"},
		{Name: "/memory/classes/heap/released:bytes"},
		{Name: "/memory/classes/heap/free:bytes"},
		{Name: "/memory/classes/heap/objects:bytes"},
		{Name: "/gc/heap/live:bytes"},
	}
	metrics.Read(samples)
	size := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	overhead, live := size(0)-size(1)-size(2)-size(3), size(4)
	debug.SetMemoryLimit(overhead + live + max(live, minGarbage))
	// The object holds a pointer, so it shares its block with nothing that lives longer.
	runtime.AddCleanup(new(*byte), followHeap, struct{}{})
}
