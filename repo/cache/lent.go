package cache

// lentShare is the part of the cache, as one in so many, that may hold what only peers have wanted.
const lentShare = 4

// lending is the slots that were filled for peers. One becomes the node's own when it is read here.
type lending struct {
	slots map[uint32]bool
	queue []ref // oldest first, with some that have since changed hands
}

func (t *table) onlyLent(slot uint32) bool {
	return t.lent.slots[slot] && t.states[slot].Load()&pagesMask == 0
}

// makeRoomToLend gives up the oldest chunks that only peers have wanted, so that n more take none of the node's own.
func (t *table) makeRoomToLend(n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for ; len(t.lent.queue) > 0 && len(t.lent.queue)+n > len(t.states)/lentShare; t.lent.queue = t.lent.queue[1:] {
		switch r := t.lent.queue[0]; {
		case t.refTo(r.slot()) != r:
		case t.onlyLent(r.slot()):
			t.remove(r.slot())
			t.free = append(t.free, r.slot())
		default:
			delete(t.lent.slots, r.slot())
		}
	}
}

// hasOwn reports whether a name has a slot that is not just lent.
func (t *table) hasOwn(name uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, slot := range t.names[name] {
		if !t.onlyLent(slot) {
			return true
		}
	}
	return false
}
