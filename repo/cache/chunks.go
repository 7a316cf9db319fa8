package cache

import (
	"context"
	"sync"
	"sync/atomic"

	"agentenv/layer"
)

// format says how chunks are made from an object's bytes. A layer.Index is one.
type format interface {
	Length() int64
	Stored(first, end int64) layer.Range
	Decode(dst []byte, chunk int64, stored []byte, at int64) error
	Sum(chunk int64) []byte
	Matches(chunk int64, data []byte) bool
}

// chunks is a layer.Source: what a format makes of an object, through the cache.
type chunks struct {
	cache        *Cache
	ctx          context.Context // ends when the layer is closed
	object       Object
	name, digest uint64
	format       format
	length       int64
	maxRun       int64           // the most chunks in one request
	refs         []atomic.Uint64 // where each chunk was last found

	mu      sync.Mutex
	flights map[int64]*flight
	streams streams
}

func (c *Cache) newChunks(ctx context.Context, o Object, digest string, f format, maxRun int64) *chunks {
	return &chunks{
		cache: c, ctx: ctx, object: o, name: hashOf(o.Name), digest: hashOf(digest), format: f, length: f.Length(), maxRun: maxRun,
		refs: make([]atomic.Uint64, chunksIn(f.Length())), flights: map[int64]*flight{},
	}
}

func chunksIn(length int64) int64 { return (length + chunkSize - 1) / chunkSize }

func (f *chunks) key(n int64) key {
	if sum := f.format.Sum(n); sum != nil {
		return key{f.name, part{le.Uint64(sum), uint32(n)}}
	}
	return key{f.name, part{f.digest, uint32(n)}}
}

func (f *chunks) lengthOf(n int64) int64 { return min(chunkSize, f.length-n*chunkSize) }

// Read is a layer.Source's.
func (f *chunks) Read(p []byte, off int64, a layer.Access) error {
	end := chunksIn(off + int64(len(p)))
	// A read that fails half-way is made again, and its first half would pass for hot.
	if all := (span{off / chunkSize, end}); a.Reach != layer.ReachStore && end > all.first+1 && !f.allKept(all) {
		return layer.ErrOutOfReach
	}
	var held flightSet // so that what is fetched is used even if it cannot be kept
	for len(p) > 0 {
		done := f.readVerified(p, off, a)
		if done == 0 {
			within := off % chunkSize
			done = min(int64(len(p)), chunkSize-within)
			if err := f.readAfresh(off/chunkSize, end, p[:done], within, a, &held); err != nil {
				return err
			}
		}
		p, off = p[done:], off+done
	}
	return nil
}

func (f *chunks) allKept(all span) bool {
	s := f.cache.slab.Load()
	if s == nil {
		return false
	}
	for n := all.first; n < all.end; n++ {
		if _, ok := s.stateOf(ref(f.refs[n].Load())); ok {
			continue
		}
		if _, _, ok := s.find(f.key(n)); !ok {
			return false
		}
	}
	return true
}

// verifiedLately is stricter with a reader that keeps what it gets, since slab.release goes by that epoch.
func verifiedLately(state uint64, epoch uint32, once bool) bool {
	verified := epochOf(state)
	return verified == epoch || !once && verified != 0 && epoch-verified < trustEpochs
}

// readVerified is the fast path, and takes no lock. It reads as far as the chunks
// have been verified lately and lie in a row, and returns how much that is.
func (f *chunks) readVerified(p []byte, off int64, a layer.Access) int64 {
	c := f.cache
	s, epoch := c.slab.Load(), c.epoch.Load()
	if s == nil {
		return 0
	}
	var buf [32]ref
	run, first, within := buf[:0], off/chunkSize, off%chunkSize
	for i := range min(chunksIn(within+int64(len(p))), int64(len(buf))) {
		r := ref(f.refs[first+i].Load())
		if state, ok := s.stateOf(r); !ok || !verifiedLately(state, epoch, a.Once) || i > 0 && r.slot() != run[i-1].slot()+1 {
			break
		}
		run = append(run, r)
	}
	if len(run) == 0 {
		return 0
	}
	length := min(int64(len(p)), int64(len(run))*chunkSize-within)
	p, at := p[:length], run[0].at()+within
	if a.Loan != nil && length >= layer.MinLoan && s.mapped.usable() {
		a.Loan.Lend(p, s.mapped.bytes[at:at+length])
		for _, r := range run {
			a.Loan.Require(s, uint64(r))
		}
	} else if ok := !a.Once && s.mapped.read(p, at) || s.read(p, at, a.Reach); !ok || c.slab.Load() != s {
		return 0
	}
	for i, r := range run {
		state, ok := s.stateOf(r)
		if !ok {
			return 0
		}
		if start := int64(i) * chunkSize; state&reused == 0 {
			from := max(within, start)
			s.touch(r, from-start, min(within+length, start+chunkSize)-from, 0)
		}
	}
	c.hits[run[0].slot()%uint32(len(c.hits))].Add(int64(len(run)))
	return length
}

// readAfresh reads part of chunk n, for a read that goes on up to the chunk end.
func (f *chunks) readAfresh(n, end int64, p []byte, within int64, a layer.Access, held *flightSet) error {
	f.follow(n)
	for {
		fl := (*held)[n]
		if fl == nil && f.readKept(n, p, within, a) {
			return nil
		}
		if a.Reach != layer.ReachStore {
			return layer.ErrOutOfReach
		}
		if fl == nil {
			*held = f.fetch(span{n, end}.all(), false)
			continue
		}
		f.cache.misses.Add(1)
		data, err := f.await(fl, n, a.Abort)
		if err == nil {
			copy(p, data[within:])
			f.noteFetched(n, within, int64(len(p)), a.Once)
			return nil
		}
		// A guess may have begun long before this read, and used up its time while the store was away.
		if !fl.guess || !fl.ended() || f.ctx.Err() != nil {
			return err
		}
		*held = nil
	}
}

var chunkBuffers = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// readKept reads a whole chunk from its slot and verifies it.
func (f *chunks) readKept(n int64, p []byte, within int64, a layer.Access) bool {
	c := f.cache
	s := c.slab.Load()
	if s == nil {
		return false
	}
	r, e, ok := s.find(f.key(n))
	if !ok {
		return false
	}
	data := p
	if length := f.lengthOf(n); int64(len(p)) < length {
		buf := chunkBuffers.Get().(*[chunkSize]byte)
		defer chunkBuffers.Put(buf)
		data = buf[:length]
	}
	if !f.readSlot(s, r, e, n, data, a.Reach) {
		return false
	}
	if len(p) < len(data) {
		copy(p, data[within:])
	}
	s.touch(r, within, int64(len(p)), c.epoch.Load())
	f.refs[n].Store(uint64(r))
	if a.Once {
		s.readOnce(r)
	}
	c.hits[r.slot()%uint32(len(c.hits))].Add(1)
	return true
}

// readSlot fills data with chunk n, and frees the slot if it does not have that.
func (f *chunks) readSlot(s *slab, r ref, e entry, n int64, data []byte, reach layer.Reach) bool {
	ok := s.read(data, r.at(), reach)
	if !ok && reach == layer.ReachMemory {
		return false
	}
	// The CRC is enough for what this process has written, or has compared with the sum.
	state := s.states[r.slot()].Load()
	if !ok || !r.holds(state) || checksum(data) != e.crc || state&trusted == 0 && !f.format.Matches(n, data) {
		s.discard(r)
		return false
	}
	return true
}

// noteFetched counts a read that was served from a flight as a use of the chunk's slot.
func (f *chunks) noteFetched(n, within, length int64, once bool) {
	if s := f.cache.slab.Load(); s != nil {
		if r, _, ok := s.find(f.key(n)); ok {
			if s.touch(r, within, length, 0); once {
				s.readOnce(r)
			}
		}
	}
}
