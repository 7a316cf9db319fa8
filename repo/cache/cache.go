// Package cache keeps decoded chunks of layers on a node's own disk, within a
// size limit, and fetches the rest on demand.
//
// All chunks are in the equal slots of one file. A second file says what each slot
// holds. Neither is ever synced, and either may be damaged or deleted.
//
// Invariants:
//   - A chunk is verified before it is kept, and again before a use if that was over a
//     minute ago, so what a crash or the disk did to it meanwhile is a miss.
//   - A slot's generation changes before its bytes do, and a reader checks it after copying.
//   - A fault of the cache's disk is never a reader's error.
//   - Layers share nothing that one of them can hold while it waits for a store.
//   - What a peer sends is checked against the reader's own seal before it is kept or used.
//   - What a peer asks for waits for no other peer.
//
// Lock order: chunks.mu or supplies.mu, then table.mu. None is held across I/O. Cache.mu is
// held while the files are replaced, and no reader waits for it.
package cache

import (
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/layer"
)

const (
	chunkSize = layer.ChunkSize

	// MinLimit and MaxLimit bound Config.Limit.
	MinLimit = 1 << 20
	MaxLimit = 16 << 40
	// maxDefault holds the table in memory to about 200 MiB.
	maxDefault = 64 << 30

	epochLength = 10 * time.Second
	// trustEpochs is how long a check holds. It costs a random reader eight times what it asked for.
	trustEpochs = 6
)

// Config describes a cache.
type Config struct {
	Dir string
	// Limit bounds the bytes on disk. Zero means a tenth of the filesystem, up to 64 GiB.
	Limit int64
}

// Stats describes a cache, and counts what it has done since New.
type Stats struct {
	Limit, Used int64 // bytes on disk
	// Hits and Misses count the chunks that reads found, and that they waited for.
	Hits, Misses int64
	// FetchedBytes and Requests count what was fetched from a store, indexes included.
	FetchedBytes, Requests int64
}

// Cache is safe for concurrent use.
type Cache struct {
	cfg   Config
	slab  atomic.Pointer[slab] // nil while there are no files
	epoch atomic.Uint32
	// resting says that the disk has failed, and is left alone for the rest of the epoch.
	resting    atomic.Bool
	complained atomic.Int64 // when that was last logged

	peers    atomic.Pointer[Peers]
	supplies supplies

	mu     sync.Mutex
	closed bool

	stop    chan struct{}
	running sync.WaitGroup

	hits                      [16]paddedCount // by slot, to keep processors apart
	misses, fetched, requests atomic.Int64
}

type paddedCount struct {
	atomic.Int64
	_ [56]byte
}

// New opens a cache with what an earlier one left in cfg.Dir. If the directory
// will not do, that is logged, and reads go uncached until it will.
func New(cfg Config) *Cache {
	if cfg.Limit == 0 {
		cfg.Limit = defaultLimit(cfg.Dir)
	}
	cfg.Limit = min(max(cfg.Limit, MinLimit), MaxLimit)
	c := &Cache{cfg: cfg, supplies: supplies{flights: map[key]*flight{}}, stop: make(chan struct{})}
	c.epoch.Store(1)
	c.writable()
	c.running.Go(func() {
		ticker := time.NewTicker(epochLength)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				c.nextEpoch()
			case <-c.stop:
				return
			}
		}
	})
	return c
}

func defaultLimit(dir string) int64 {
	var st unix.Statfs_t
	if os.MkdirAll(dir, 0o700) != nil || unix.Statfs(dir, &st) != nil {
		return 1 << 30
	}
	return min(int64(st.Blocks)*st.Bsize/10, maxDefault)
}

func (c *Cache) nextEpoch() {
	ended := c.epoch.Load()
	c.epoch.Store(ended%maxEpoch + 1)
	c.resting.Store(false)
	if s := c.intact(); s != nil {
		s.mapped.nextEpoch(ended%trustEpochs == 0)
		s.release(ended, c.epoch.Load())
	}
}

// intact returns the slab, unless someone has deleted or cut its files.
func (c *Cache) intact() *slab {
	s := c.slab.Load()
	if s == nil || s.intact() {
		return s
	}
	if c.mu.TryLock() {
		defer c.mu.Unlock()
		if c.slab.CompareAndSwap(s, nil) {
			s.abandon()
		}
	}
	return nil
}

// writable returns the slab, which it opens if need be, or nil if nothing can be kept just now.
func (c *Cache) writable() *slab {
	if c.resting.Load() {
		return nil
	}
	if s := c.intact(); s != nil || !c.mu.TryLock() {
		return s
	}
	defer c.mu.Unlock()
	if c.slab.Load() == nil && !c.closed {
		s, err := openSlab(c.cfg)
		if err != nil {
			c.rest(err)
		}
		c.slab.Store(s)
	}
	return c.slab.Load()
}

// purpose is why chunks are kept.
type purpose uint8

const (
	forSelf  purpose = iota
	forLater         // so they are not left in the page cache
	forPeer          // likewise, and within lentShare
)

// keep stores chunks, which lie one after another in data, if it can.
func (c *Cache) keep(keys []key, data []byte, why purpose) {
	if s := c.writable(); s != nil {
		if err := s.put(keys, data, why); err != nil && c.slab.Load() == s {
			c.rest(err)
		}
	}
}

func (c *Cache) rest(cause error) {
	c.resting.Store(true)
	if now := time.Now().Unix(); now-c.complained.Load() >= 600 {
		c.complained.Store(now)
		slog.Warn("the cache cannot be written, so layers are fetched each time they are read", "dir", c.cfg.Dir, "error", cause)
	}
}

// Evict frees all that is kept under a name.
func (c *Cache) Evict(name string) {
	if s := c.slab.Load(); s != nil {
		s.evict(hashOf(name))
	}
}

// Has reports whether anything is kept under a name, other than for peers.
func (c *Cache) Has(name string) bool {
	s := c.intact()
	return s != nil && s.hasOwn(hashOf(name))
}

// Kept gives the bytes of the slots that each name has, and leaves out those with none.
func (c *Cache) Kept(names []string) map[string]int64 {
	kept := map[string]int64{}
	if s := c.intact(); s != nil {
		for _, name := range names {
			if n := s.count(hashOf(name)); n > 0 {
				kept[name] = int64(n) * chunkSize
			}
		}
	}
	return kept
}

// Stats may be called at any time.
func (c *Cache) Stats() Stats {
	st := Stats{Limit: c.cfg.Limit, Misses: c.misses.Load(), FetchedBytes: c.fetched.Load(), Requests: c.requests.Load()}
	for i := range c.hits {
		st.Hits += c.hits[i].Load()
	}
	if s := c.intact(); s != nil {
		st.Used = s.used()
	}
	return st
}

// Close leaves the files for the next cache. No read may be under way.
func (c *Cache) Close() error {
	c.mu.Lock()
	again, s := c.closed, c.slab.Swap(nil)
	c.closed = true
	c.mu.Unlock()
	if again {
		return nil
	}
	close(c.stop)
	c.running.Wait()
	if s == nil {
		return nil
	}
	return s.close()
}
