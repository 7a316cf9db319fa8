package machine

import (
	"maps"
	"slices"
	"sync"
)

// roster is the machines that are in use: restored, handed to a caller, and not stopped.
type roster struct {
	mu       sync.Mutex
	machines map[*Machine]struct{}
	joined   []chan<- struct{}
}

// Machines lists the machines that are in use, and none that waits in a pool.
func (r *Runtime) Machines() []*Machine {
	r.inUse.mu.Lock()
	defer r.inUse.mu.Unlock()
	return slices.Collect(maps.Keys(r.inUse.machines))
}

// Joined returns a channel that has a value whenever Machines has grown since the last was taken.
func (r *Runtime) Joined() <-chan struct{} {
	r.inUse.mu.Lock()
	defer r.inUse.mu.Unlock()
	c := make(chan struct{}, 1)
	r.inUse.joined = append(r.inUse.joined, c)
	return c
}

func (r *roster) add(m *Machine) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.machines == nil {
		r.machines = map[*Machine]struct{}{}
	}
	r.machines[m] = struct{}{}
	for _, c := range r.joined {
		select {
		case c <- struct{}{}:
		default:
		}
	}
}

func (r *roster) remove(m *Machine) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.machines, m)
}
