package machine

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/hostmem"
)

// strain is what a node that is short of memory knows of a machine, and has done
// to it. Nothing here waits for the VMM or for an operation. The zero value is ready.
type strain struct {
	mu        sync.Mutex
	held      bool
	capturing bool
	dialled   time.Time
	withdrawn chan struct{} // if set, Dial waits until it is closed
	ended     error         // why End was called
}

// Footprint is what the VMM uses of the host. The guest is not asked.
func (m *Machine) Footprint() (hostmem.Process, error) {
	p, err := hostmem.OfProcess(m.PID())
	if m.exited() { // the id may have been another's
		return hostmem.Process{}, ErrStopped
	}
	return p, err
}

// Traffic is how many bytes the guest has sent and received.
func (m *Machine) Traffic() int64 {
	stats, _ := m.slot.Stats() // it fails only once the machine has stopped
	return int64(stats.Sent.Bytes + stats.Received.Bytes)
}

func (m *Machine) exited() bool {
	select {
	case <-m.Done():
		return true
	default:
		return false
	}
}

// Hold stops the VMM's process until LetGo or a capture, and reports whether it
// did. The guest's clock runs on.
func (m *Machine) Hold() bool {
	m.strain.mu.Lock()
	defer m.strain.mu.Unlock()
	if !m.strain.capturing && !m.strain.held && !m.exited() {
		m.strain.held = unix.Kill(m.PID(), unix.SIGSTOP) == nil
	}
	return m.strain.held
}

// Held reports whether Hold has it stopped. Its VMM then answers no call.
func (m *Machine) Held() bool {
	m.strain.mu.Lock()
	defer m.strain.mu.Unlock()
	return m.strain.held
}

// LetGo undoes Hold.
func (m *Machine) LetGo() {
	m.strain.mu.Lock()
	defer m.strain.mu.Unlock()
	if m.strain.held && !m.exited() {
		_ = unix.Kill(m.PID(), unix.SIGCONT) // fails only if it has exited
	}
	m.strain.held = false
}

// End kills the VMM, and frees its memory at once. From then on, Explain gives cause for whatever fails.
func (m *Machine) End(cause error) {
	m.strain.set(func() { m.strain.ended = cause })
	fd, err := unix.PidfdOpen(m.PID(), 0)
	m.vm.Kill()
	if err != nil {
		return
	}
	go func() { // a VMM that is waiting for its disk cannot exit, but its memory can go
		_, _, _ = unix.Syscall(unix.SYS_PROCESS_MRELEASE, uintptr(fd), 0, 0) // it takes only from the dying
		_ = unix.Close(fd)
	}()
}

// Ended is the cause that End was given, or nil.
func (m *Machine) Ended() (cause error) {
	m.strain.set(func() { cause = m.strain.ended })
	return cause
}

// InUse reports whether a connection to the guest is open, and when Dial was last called.
func (m *Machine) InUse() (open bool, dialled time.Time) {
	m.strain.set(func() { dialled = m.strain.dialled })
	m.conns.mu.Lock()
	defer m.conns.mu.Unlock()
	return len(m.conns.open) > len(m.conns.idle), dialled
}

// Withdraw makes Dial wait until restore is called, so that a pause breaks no
// request. It does nothing if a connection is open or Dial was called after since.
func (m *Machine) Withdraw(since time.Time) (restore func(), ok bool) {
	withdrawn := make(chan struct{})
	m.strain.set(func() { m.strain.withdrawn = withdrawn })
	restore = func() {
		m.strain.set(func() { m.strain.withdrawn = nil })
		close(withdrawn)
	}
	if open, dialled := m.InUse(); open || dialled.After(since) {
		restore()
		return nil, false
	}
	return restore, true
}

// noteDial comes first in Dial.
func (m *Machine) noteDial() {
	if withdrawn := m.markDialled(); withdrawn != nil {
		<-withdrawn
	}
}

// markDialled returns what noteDial waits for, if anything.
func (m *Machine) markDialled() (withdrawn chan struct{}) {
	m.strain.set(func() { m.strain.dialled, withdrawn = time.Now(), m.strain.withdrawn })
	return withdrawn
}

// CaptureBytes is about how much memory that a capture of a VMM with this footprint takes, if it has discarded none.
func CaptureBytes(p hostmem.Process) int64 { return p.Written + stateAllowance }

// captureBytes is about the most that a capture takes. Where memory is plentiful, no closer figure is worth its time.
func (m *Machine) captureBytes() int64 {
	most := m.memoryBytes + stateAllowance
	if m.rt.gate.CaptureFits(4 * most) {
		return most
	}
	// The capture will say so if the VMM has gone.
	p, _ := m.Footprint()
	zeros, _ := m.vm.MostZeros(m.memoryBytes)
	return min(CaptureBytes(p)+zeros, most)
}

// CaptureFits reports whether a capture would find memory without waiting.
func (m *Machine) CaptureFits() bool { return m.rt.gate.CaptureFits(m.captureBytes()) }

// admitCapture waits for memory to stage the guest's pages in, and keeps the
// VMM from being held until done is called.
func (m *Machine) admitCapture(ctx context.Context) (done func(), err error) {
	ctx, cancel := m.WhileAlive(ctx)
	defer cancel()
	copied, err := m.rt.gate.AdmitCapture(ctx, m.captureBytes())
	if err != nil {
		if m.exited() {
			err = m.Explain(ErrStopped)
		}
		return nil, err
	}
	m.strain.set(func() { m.strain.capturing = true })
	m.LetGo()
	return func() {
		m.strain.set(func() { m.strain.capturing = false })
		copied()
	}, nil
}

func (s *strain) set(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}
