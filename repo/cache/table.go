package cache

import (
	"crypto/sha256"
	"encoding/binary"
	"sync"
	"sync/atomic"
)

var le = binary.LittleEndian

// key names a chunk. It has a digest since a name may be written twice, after a crash.
type key struct {
	name uint64
	part
}

type part struct {
	digest uint64 // of the chunk if it has a sum, or else of its object
	number uint32
}

func hashOf(text string) uint64 {
	sum := sha256.Sum256([]byte(text))
	return le.Uint64(sum[:])
}

// A slot's state is one word, which readers use without a lock.
const (
	pageSize  = 4096
	pagesMask = 1<<(chunkSize/pageSize) - 1 // the pages that have been read
	// reused says that a page has been read twice. A scan does not set it, however small its reads.
	reused     = pagesMask + 1
	trusted    = reused << 1            // it is not just what an earlier process left
	epochShift = chunkSize/pageSize + 2 // the epoch in which it was last verified, or 0 for never
	maxEpoch   = 1<<(32-epochShift) - 1
	genShift   = 32 // the generation
)

// generations is shared by all tables, so that a ref into one is never good in another.
var generations atomic.Uint32

// ref is a slot's number under the generation at which it held some chunk.
type ref uint64

func (r ref) slot() uint32            { return uint32(r) }
func (r ref) at() int64               { return int64(r.slot()) * chunkSize }
func (r ref) holds(state uint64) bool { return state>>genShift == uint64(r)>>genShift }

func epochOf(state uint64) uint32 { return uint32(state) >> epochShift }

// entry is what a slot holds.
type entry struct {
	key
	length, crc uint32
}

type class uint8

const (
	vacant    class = iota // free, or being written
	probation              // evicted when the hand next comes by, unless it has been reused
	protected
)

// table knows what the slots hold, and chooses what to evict. A hand sweeps them
// in order, so that chunks which are fetched together mostly lie together.
type table struct {
	states []atomic.Uint64

	mu        sync.Mutex
	entries   []entry // of the slots that have been used
	classes   []class
	names     map[uint64]map[part]uint32
	free      []uint32
	hand      int
	protected int
	ghosts    []uint32         // marks of chunks evicted lately, which come back protected
	once      map[uint32]uint8 // slots to drop from the page cache, and how many tries are left
	lent      lending
}

func newTable(slots int64) *table {
	return &table{
		states: make([]atomic.Uint64, slots), ghosts: make([]uint32, slots),
		names: map[uint64]map[part]uint32{}, once: map[uint32]uint8{}, lent: lending{slots: map[uint32]bool{}},
	}
}

func (t *table) find(k key) (ref, entry, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	slot, ok := t.names[k.name][k.part]
	if !ok {
		return 0, entry{}, false
	}
	return t.refTo(slot), t.entries[slot], true
}

// count is how many slots a name has.
func (t *table) count(name uint64) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.names[name])
}

// stateOf returns the state of r's slot, if that still holds r's chunk.
func (t *table) stateOf(r ref) (uint64, bool) {
	if r == 0 || int(r.slot()) >= len(t.states) {
		return 0, false
	}
	state := t.states[r.slot()].Load()
	return state, r.holds(state)
}

func (t *table) refTo(slot uint32) ref {
	return ref(t.states[slot].Load()>>genShift<<genShift) | ref(slot)
}

// touch records a read of n bytes at off in a chunk and, unless it is 0, the epoch of its verification.
func (t *table) touch(r ref, off, n int64, epoch uint32) {
	// A page counts for the read that has its first byte.
	pages := uint64(1)<<((off+n+pageSize-1)/pageSize) - 1<<((off+pageSize-1)/pageSize)
	for state := &t.states[r.slot()]; ; {
		old := state.Load()
		next := old | pages
		if old&pages != 0 {
			next |= reused
		}
		if epoch != 0 {
			next = next&^(maxEpoch<<epochShift) | uint64(epoch)<<epochShift | trusted
		}
		if next == old || !r.holds(old) || state.CompareAndSwap(old, next) {
			return
		}
	}
}

// claim takes up to n slots for the caller to fill, and then to publish or give back.
func (t *table) claim(n int) (slots []uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(slots) < n {
		slot, ok := t.take()
		if !ok {
			break
		}
		slots = append(slots, slot)
	}
	return slots
}

func (t *table) take() (uint32, bool) {
	if n := len(t.free) - 1; n >= 0 {
		slot := t.free[n]
		t.free = t.free[:n]
		return slot, true
	}
	if len(t.entries) < len(t.states) {
		return t.grow(), true
	}
	// A slot is promoted, spared, demoted and evicted in four rounds, unless readers keep it.
	for range 4 * len(t.entries) {
		slot := uint32(t.hand)
		t.hand = (t.hand + 1) % len(t.entries)
		switch class := t.classes[slot]; {
		case class == vacant, class == protected && t.protected <= len(t.entries)*3/4:
		case t.states[slot].And(^uint64(reused))&reused != 0:
			t.classify(slot, protected)
		case class == protected:
			t.classify(slot, probation)
		default:
			at, mark := t.ghost(t.entries[slot].key)
			*at = mark
			t.remove(slot)
			return slot, true
		}
	}
	return 0, false
}

func (t *table) grow() uint32 {
	t.entries, t.classes = append(t.entries, entry{}), append(t.classes, vacant)
	return uint32(len(t.entries) - 1)
}

func (t *table) ghost(k key) (at *uint32, mark uint32) {
	h := (k.name ^ k.digest + uint64(k.number)) * 0x9e3779b97f4a7c15
	return &t.ghosts[h>>32*uint64(len(t.ghosts))>>32], uint32(h) | 1
}

func (t *table) classify(slot uint32, to class) {
	if t.classes[slot] == protected {
		t.protected--
	}
	if t.classes[slot] = to; to == protected {
		t.protected++
	}
}

func (t *table) renew(slot uint32) { t.states[slot].Store(uint64(generations.Add(1)) << genShift) }

// remove makes a slot vacant, and fails the reads of it that are under way.
func (t *table) remove(slot uint32) {
	k := t.entries[slot].key
	if delete(t.names[k.name], k.part); len(t.names[k.name]) == 0 {
		delete(t.names, k.name)
	}
	delete(t.once, slot)
	delete(t.lent.slots, slot)
	t.classify(slot, vacant)
	t.renew(slot)
}

// publish makes claimed slots hold entries.
func (t *table) publish(slots []uint32, entries []entry, why purpose) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, slot := range slots {
		if !t.insert(slot, entries[i]) {
			continue
		}
		if t.states[slot].Or(trusted); why != forSelf {
			t.once[slot] = dropTries
		}
		if why == forPeer {
			t.lent.slots[slot], t.lent.queue = true, append(t.lent.queue, t.refTo(slot))
		}
	}
}

// insert frees the slot instead if another has the chunk.
func (t *table) insert(slot uint32, e entry) bool {
	parts := t.names[e.name]
	if _, ok := parts[e.part]; ok {
		t.free = append(t.free, slot)
		return false
	}
	if parts == nil {
		parts = map[part]uint32{}
		t.names[e.name] = parts
	}
	parts[e.part], t.entries[slot] = slot, e
	t.classify(slot, probation)
	if at, mark := t.ghost(e.key); *at == mark {
		t.classify(slot, protected)
	}
	t.renew(slot)
	return true
}

// giveBack frees claimed slots, which are then taken in the order given.
func (t *table) giveBack(slots []uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range slots {
		t.free = append(t.free, slots[len(slots)-1-i])
	}
}

// discard frees a slot whose bytes are bad, unless it has changed hands.
func (t *table) discard(r ref) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.refTo(r.slot()) == r {
		t.remove(r.slot())
		t.free = append(t.free, r.slot())
	}
}

// claimName claims the slots of a name.
func (t *table) claimName(name uint64) (slots []uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, slot := range t.names[name] {
		slots = append(slots, slot)
		t.remove(slot)
	}
	return slots
}

// dropTries is two because the first try only starts the writing of dirty pages.
const dropTries = 2

func (t *table) readOnce(r ref) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.once[r.slot()] = dropTries
}

// cooled lists the slots to drop from the page cache that were read in neither epoch.
func (t *table) cooled(ended, begun uint32) (slots []uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for slot, tries := range t.once {
		if epoch := epochOf(t.states[slot].Load()); epoch == ended || epoch == begun {
			continue
		}
		if t.once[slot]--; tries == 1 {
			delete(t.once, slot)
		}
		slots = append(slots, slot)
	}
	return slots
}
