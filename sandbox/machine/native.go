package machine

import (
	"sync"

	"agentenv/ebpf"
	"agentenv/vmm"
)

// Native returns a machine for measurements, whose guest is whatever listens
// behind slot. It has no VM, and can only be dialled. stop ends its connections as Stop does.
func Native(slot *ebpf.Slot) (m *Machine, stop func()) {
	vm := noVM{done: make(chan struct{})}
	m = &Machine{slot: slot, vm: vm}
	return m, sync.OnceFunc(func() {
		close(vm.done)
		m.conns.closeAll()
	})
}

type noVM struct {
	vmm.VM
	done chan struct{}
}

func (v noVM) Done() <-chan struct{} { return v.done }
