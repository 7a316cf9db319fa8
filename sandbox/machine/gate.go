package machine

import (
	"context"
	"errors"

	"agentenv/vmm"
)

// ErrNoMemory means that the node had no memory for another guest, for as long as a start may wait.
var ErrNoMemory = errors.New("the node has no memory for another sandbox")

// Gate decides when the node has memory for another guest.
type Gate interface {
	// Admit waits for room. started is called once the guest runs or has failed to.
	Admit(ctx context.Context, shape vmm.Shape) (started func(), err error)
	// Roomy reports whether there is memory to spare for guests that nobody has asked for yet.
	Roomy() bool
}

// UseGate has every start pass g. No start may be under way.
func (r *Runtime) UseGate(g Gate) { r.gate = g }

type openGate struct{}

func (openGate) Admit(context.Context, vmm.Shape) (func(), error) { return func() {}, nil }
func (openGate) Roomy() bool                                      { return true }
