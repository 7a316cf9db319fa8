package machine

import (
	"context"
	"errors"

	"agentenv/vmm"
)

// ErrNoMemory means that the node had no memory for a start or a capture, for as long as that may wait.
var ErrNoMemory = errors.New("the node is short of memory")

// Gate decides when the node has memory for another guest.
type Gate interface {
	// Admit waits for room. started is called once the guest runs or has failed to.
	Admit(ctx context.Context, shape vmm.Shape) (started func(), err error)
	// Roomy reports whether there is memory to spare for guests that nobody has asked for yet.
	Roomy() bool

	// AdmitCapture waits for room to stage so many bytes. copied is called once that is done or has failed.
	AdmitCapture(ctx context.Context, bytes int64) (copied func(), err error)
	// CaptureFits reports whether AdmitCapture would have had room, at the last reading.
	CaptureFits(bytes int64) bool
}

// UseGate has every start pass g. No start may be under way.
func (r *Runtime) UseGate(g Gate) { r.gate = g }

type openGate struct{}

func (openGate) Admit(context.Context, vmm.Shape) (func(), error)    { return func() {}, nil }
func (openGate) AdmitCapture(context.Context, int64) (func(), error) { return func() {}, nil }
func (openGate) CaptureFits(int64) bool                              { return true }
func (openGate) Roomy() bool                                         { return true }
