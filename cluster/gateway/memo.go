package gateway

import (
	"sync"
	"time"
)

// memoSize bounds each of a memo's two generations.
const memoSize = 16 << 10

// memo keeps the latest entries, each for no longer than its life. It is safe for concurrent use.
type memo[K comparable, V any] struct {
	life time.Duration

	mu         sync.RWMutex
	young, old map[K]dated[V]
}

type dated[V any] struct {
	value V
	at    time.Time
}

func newMemo[K comparable, V any](life time.Duration) *memo[K, V] {
	return &memo[K, V]{life: life, young: map[K]dated[V]{}}
}

func (m *memo[K, V]) get(key K) (value V, ok bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	entry, ok := m.young[key]
	if !ok {
		entry, ok = m.old[key]
	}
	if !ok || time.Since(entry.at) > m.life {
		return value, false
	}
	return entry.value, true
}

func (m *memo[K, V]) put(key K, value V) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.young) >= memoSize {
		m.young, m.old = map[K]dated[V]{}, m.young
	}
	m.young[key] = dated[V]{value, time.Now()}
}

func (m *memo[K, V]) clear() {
	m.mu.Lock()
	defer m.mu.Unlock()
	clear(m.young)
	clear(m.old)
}
