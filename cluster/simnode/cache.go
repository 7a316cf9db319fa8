package simnode

import (
	"math"
	"slices"

	"agentenv/cluster"
)

// The least and the most that a template's first start on a node fetches.
const (
	SmallestTemplate = 64 << 20
	LargestTemplate  = 2 << 30
)

// SizeOf follows from the name alone. Sizes are spread evenly over a logarithmic scale.
func SizeOf(template string) int64 {
	share := float64(cluster.SourceOf("", template)) / math.MaxUint64
	return int64(SmallestTemplate * math.Pow(LargestTemplate/SmallestTemplate, share))
}

// Cache holds whole templates, and drops the one that was started longest ago. It is not safe for concurrent use.
type Cache struct {
	// FetchedBytes is the sum of all its misses.
	FetchedBytes int64

	free    int64
	entries []entry // the latest last
}

type entry struct {
	template string
	source   cluster.Source
	size     int64
}

// NewCache returns an empty one.
func NewCache(bytes int64) *Cache { return &Cache{free: bytes} }

// Use counts a start, and reports whether it had to fetch. The source is what reports will call the template.
func (c *Cache) Use(template string, source cluster.Source) (missed bool) {
	for i, e := range slices.Backward(c.entries) {
		if e.template == template {
			c.entries = append(slices.Delete(c.entries, i, i+1), e)
			return false
		}
	}
	size := SizeOf(template)
	c.entries, c.free, c.FetchedBytes = append(c.entries, entry{template, source, size}), c.free-size, c.FetchedBytes+size
	for c.free < 0 {
		c.free, c.entries = c.free+c.entries[0].size, c.entries[1:]
	}
	return true
}

func (c *Cache) latest(most int) []cluster.Source {
	sources := make([]cluster.Source, 0, min(len(c.entries), most))
	for _, e := range c.entries[len(c.entries)-cap(sources):] {
		sources = append(sources, e.source)
	}
	return sources
}
