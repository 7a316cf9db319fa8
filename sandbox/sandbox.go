// Package sandbox is the lifecycle of sandboxes.
//
//	create, fork ──▶ running ──pause, expiry──▶ paused
//	                  │  ▲                       │ │
//	                  │  └────connect, request───┘ │
//	     its VM dies  ▼                            │ its capture did not
//	                 lost ◀────────────────────────┘ survive a power cut
//
// Kill removes a sandbox in any state, and so does the end of its retention.
// Rollback makes one in any state run again, from a snapshot.
//
// Invariants:
//   - One operation runs on a sandbox at a time, and one that fails leaves it as it was.
//   - A change is on disk before it is acknowledged.
//   - A sandbox is taken out of service before its VM stops, so a client whose
//     stream breaks is already told that it is not running.
//   - Storing its record is what makes an operation count. After a crash, the machine that a
//     running sandbox's record names is adopted, and every other is ended.
//   - A sandbox never goes back to an older capture in silence: it is lost, and says why.
//   - In a cluster, a sandbox that another node could take is not run, changed or deleted. See custody.go.
//
// Lock order: sandbox.op, then sandbox.mu or Manager.mu. Of these, only op is held across I/O.
package sandbox

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"agentenv/ebpf"
	"agentenv/sandbox/lineage"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/vmm"
)

// State is where a sandbox is in its life.
type State string

// The states.
const (
	Running State = "running"
	Paused  State = "paused"
	Lost    State = "lost"
)

// States is every state.
var States = []State{Running, Paused, Lost}

// Part is how much of a sandbox is captured, or restored.
type Part bool

// A sandbox that starts from its disk alone has its files and none of its processes.
const (
	Whole    Part = false
	DiskOnly Part = true
)

// Errors that callers tell apart.
var (
	ErrNotFound = errors.New("the sandbox was not found")
	ErrPaused   = errors.New("the sandbox is paused")
	ErrLost     = errors.New("the sandbox was lost")
	ErrClosed   = errors.New("the server is shutting down")
)

// Options are what a user chooses at create. Forks inherit them.
type Options struct {
	// Team is whose it is. That never changes.
	Team       string            `json:"team,omitempty"`
	TemplateID string            `json:"templateID"`
	Alias      string            `json:"alias,omitempty"`
	Metadata   map[string]string `json:"metadata,omitempty"`
	AutoPause  bool              `json:"autoPause"`
	AutoResume bool              `json:"autoResume"`
	// Env is laid over the variables of what it is created from, or rolled back to.
	Env map[string]string `json:"env,omitempty"`
	// Private makes every port but envd's ask for the traffic token.
	Private bool `json:"private"`
	// HideLoopback keeps services that listen only on the guest's loopback from the proxy.
	HideLoopback bool `json:"hideLoopback"`
	// MaskHost, if set, replaces the Host of requests to any port but envd's. ${PORT} in it is the port.
	MaskHost string `json:"maskHost,omitempty"`
	// HTTPSPorts are the guest's ports that speak TLS.
	HTTPSPorts []uint16 `json:"httpsPorts,omitempty"`
	// Egress is what it may reach.
	Egress Egress `json:"egress,omitzero"`
	// AutoPauseDiskOnly makes the pause at its deadline keep only the disk.
	AutoPauseDiskOnly bool `json:"autoPauseDiskOnly,omitempty"`
	// Retention is how long it may stay paused before it is deleted. Zero is for ever.
	Retention time.Duration `json:"retentionNanos,omitempty"`
	// Request is the call that made it, if that had a key. A fork has its own.
	Request Request `json:"request,omitzero"`
}

// Record is what is known of a sandbox, and what is stored.
type Record struct {
	ID string `json:"id"`
	Options
	vmm.Shape
	DiskMB       int    `json:"diskMB"`
	Envd         string `json:"envd"`
	AccessToken  string `json:"accessToken"`
	TrafficToken string `json:"trafficToken"`
	// Lineage is where its present state came from.
	Lineage lineage.Path `json:"lineage,omitempty"`

	// VM is the machine that it runs on, or last did.
	VM string `json:"vm,omitempty"`

	State     State     `json:"state"`
	StartedAt time.Time `json:"startedAt"`
	// EndAt is a running sandbox's deadline, and otherwise when it stopped running.
	EndAt time.Time `json:"endAt"`
	// Timeout is the lifetime that it was last started with.
	Timeout time.Duration `json:"timeoutNanos"`

	// RetainedAt is when its retention was last changed.
	RetainedAt time.Time `json:"retainedAt,omitzero"`

	// Owed is the deadline that it had when it was paused for memory. Its resume ends no sooner.
	Owed time.Time `json:"owed,omitzero"`

	// Pointer is to its latest pause, unless it has had none or a rollback has abandoned it.
	snapshot.Pointer
	// DiskOnly says that its latest pause kept no memory.
	DiskOnly bool `json:"diskOnly,omitempty"`
	// Resolved is what its allowed domains had opened when it last stopped running.
	Resolved []ebpf.Resolved `json:"resolved,omitempty"`
	// Suspended marks a pause made by the server's shutdown or for a move, which the next
	// start or the next owner undoes. EndAt is then still the deadline.
	Suspended bool `json:"suspended,omitempty"`
	// Arriving marks a paused sandbox that this node has asked to take from another, and may not have got.
	Arriving bool `json:"arriving,omitempty"`
	// Moves is how often it has changed its node.
	Moves int `json:"moves,omitempty"`
	// Cause is why it was lost.
	Cause string `json:"cause,omitempty"`
}

// Info is a sandbox as it is now.
type Info struct {
	Record
	// Durable says that every capture of it so far is safe against power loss. In a cluster, a paused one has also been offered.
	Durable bool
}

type sandbox struct {
	op sync.Mutex // held for the whole of an operation

	clustered bool // never changes

	// These ask the guest, and no operation waits for them.
	meter   meter
	hearing singleflight.Group

	// Guarded by op.
	timer      *time.Timer
	release    func() // of what is kept for it while it is set aside
	pauseAsked bool   // its latest pause was a user's, who is likely to resume it

	// Written under both op and Manager.mu.
	entered *Record // as its team's ledger has it
	charged load

	// Written under both op and mu, so read under either.
	mu       sync.Mutex
	record   Record
	machine  *machine.Machine   // nil while out of service
	paused   *snapshot.Snapshot // its latest pause, or the one before if that was lost
	captures []*snapshot.Durability
	removed  bool
	standing standing
	slot     *ebpf.Slot // its latest machine's, even if that has stopped
	earlier  ebpf.Trace // of the slots before that

	restood chan struct{} // guarded by mu; closed, if anyone waits, at the next change
}

// check returns why the sandbox can serve no operation but kill. It needs op or mu.
func (s *sandbox) check() error {
	switch {
	case s.removed:
		return ErrNotFound
	case s.record.State != Lost:
		return nil
	case s.paused != nil:
		return fmt.Errorf("%w: %s. Its pause at %s is kept as the template %q",
			ErrLost, s.record.Cause, s.paused.CreatedAt.Format(time.RFC3339), s.paused.ID)
	default:
		return fmt.Errorf("%w: %s", ErrLost, s.record.Cause)
	}
}

func (s *sandbox) set(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if change(); s.restood != nil {
		close(s.restood)
		s.restood = nil
	}
}

func (s *sandbox) info() (Info, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Info{Record: s.record, Durable: s.durableLocked()}, s.check()
}

func (s *sandbox) durable() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.durableLocked()
}

func (s *sandbox) durableLocked() bool {
	return !s.awaitsOfferLocked() && !slices.ContainsFunc(s.captures, func(d *snapshot.Durability) bool { return !d.Durable() })
}

// follow counts snap among the captures that Info.Durable speaks of.
func (s *sandbox) follow(snap *snapshot.Snapshot) {
	s.set(func() {
		s.captures = append(slices.DeleteFunc(s.captures, (*snapshot.Durability).Durable), snap.Durability)
	})
}
