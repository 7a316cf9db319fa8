package layer

import (
	"slices"
	"sync"
)

// rangeLock lets disjoint ranges be held at once. There are only as many as
// there are writers, so a list is enough.
type rangeLock struct {
	mu       sync.Mutex
	released sync.Cond
	held     []span
}

func newRangeLock() *rangeLock {
	l := new(rangeLock)
	l.released.L = &l.mu
	return l
}

func (l *rangeLock) lock(s span) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for slices.ContainsFunc(l.held, func(h span) bool { return h.off < s.end && s.off < h.end }) {
		l.released.Wait()
	}
	l.held = append(l.held, s)
}

func (l *rangeLock) unlock(s span) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.held, s)
	l.held = slices.Delete(l.held, i, i+1)
	l.released.Broadcast()
}
