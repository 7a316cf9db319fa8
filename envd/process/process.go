// Package process runs commands and terminals for the process.Process service.
//
// Invariants:
//   - One reaper waits for every child of this program, orphans included, and
//     hands a command its status. Nothing else may wait for a child.
//   - A signal never reaches a pid that has been reaped.
//   - A listener gets start, then every byte written since it attached, then end.
//     The listener of Start attaches before any output is read.
//   - A listener's queue is bounded. While it is full the process waits, but
//     not once the listener's request has ended. With no listener, output is dropped.
//   - A process outlives its request. Only its own timeout or a signal ends it.
//
// No lock is held while another is taken, except that the input turn of a
// process is held across a write.
package process

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"agentenv/envd/proto/processpb"
)

// queueLength is how many chunks of output wait for one listener.
const queueLength = 8

// process is a command, from its start until its last output has been read.
type process struct {
	info  *processpb.ProcessInfo // never changes
	child *child
	stdio *stdio
	// endsAlone is set if children that hold the output are not waited for.
	endsAlone bool
	// signalled is closed once somebody has asked the process to end.
	signalled     chan struct{}
	markSignalled func()

	audience struct {
		sync.Mutex
		listeners []*listener // replaced, never changed in place
		end       *processpb.ProcessEvent
	}
}

// listener is one stream's view of a process.
type listener struct {
	// events is closed after the end event is set.
	events chan *processpb.ProcessEvent
	gone   <-chan struct{}
}

func newProcess(info *processpb.ProcessInfo, c *child, s *stdio) *process {
	p := &process{info: info, child: c, stdio: s, signalled: make(chan struct{})}
	p.markSignalled = sync.OnceFunc(func() { close(p.signalled) })
	return p
}

// listen attaches a listener for as long as ctx lasts.
func (p *process) listen(ctx context.Context) *listener {
	l := &listener{events: make(chan *processpb.ProcessEvent, queueLength), gone: ctx.Done()}
	p.audience.Lock()
	defer p.audience.Unlock()
	if p.audience.end != nil {
		close(l.events)
		return l
	}
	p.audience.listeners = append(slices.Clip(p.audience.listeners), l)
	context.AfterFunc(ctx, func() {
		p.audience.Lock()
		defer p.audience.Unlock()
		p.audience.listeners = slices.DeleteFunc(slices.Clone(p.audience.listeners), func(o *listener) bool { return o == l })
	})
	return l
}

func (p *process) publish(event *processpb.ProcessEvent) {
	p.audience.Lock()
	listeners := p.audience.listeners
	p.audience.Unlock()
	for _, l := range listeners {
		select {
		case l.events <- event:
		case <-l.gone:
		}
	}
}

// endEvent is nil until the process is over.
func (p *process) endEvent() *processpb.ProcessEvent {
	p.audience.Lock()
	defer p.audience.Unlock()
	return p.audience.end
}

func (p *process) signal(sig syscall.Signal) error {
	p.markSignalled()
	return p.child.signal(sig)
}

// run carries the process to its end, and calls retire before any listener
// learns of that. It returns when the last holder of the output has closed it.
func (p *process) run(deadline time.Time, retire func(end *processpb.ProcessEvent)) {
	if !deadline.IsZero() {
		defer time.AfterFunc(time.Until(deadline), func() {
			_ = p.signal(syscall.SIGKILL) // root may kill any child that it has not reaped
		}).Stop()
	}
	p.relayOutput()
	p.stdio.closeStdin()
	end := describeExit(p.child.status)
	retire(end)

	p.audience.Lock()
	p.audience.end = end
	for _, l := range p.audience.listeners {
		close(l.events)
	}
	p.audience.listeners = nil
	p.audience.Unlock()

	p.stdio.discardRest()
}

// relayOutput returns once the process has exited and its output is published.
// Children that hold its pipes are waited for, since `cmd > >(tee log)` writes
// after the shell has gone, but not if it was signalled or ends alone.
func (p *process) relayOutput() {
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		var pumps sync.WaitGroup
		for _, out := range p.stdio.outputs {
			pumps.Go(func() { out.pump(p.publish) })
		}
		pumps.Wait()
	}()
	<-p.child.exited
	if !p.endsAlone {
		select {
		case <-drained:
			return
		case <-p.signalled:
		}
	}
	for _, out := range p.stdio.outputs {
		out.cut()
	}
	<-drained
}

// describeExit words a status as Go's os package does, which clients match on.
func describeExit(status syscall.WaitStatus) *processpb.ProcessEvent {
	end := &processpb.ProcessEvent_EndEvent{ExitCode: int32(status.ExitStatus()), Exited: status.Exited()}
	switch {
	case status.Exited():
		end.Status = fmt.Sprintf("exit status %d", status.ExitStatus())
	case status.CoreDump():
		end.Status = fmt.Sprintf("signal: %v (core dumped)", status.Signal())
	default:
		end.Status = fmt.Sprintf("signal: %v", status.Signal())
	}
	if end.ExitCode != 0 {
		end.Error = new(end.Status)
	}
	return &processpb.ProcessEvent{Event: &processpb.ProcessEvent_End{End: end}}
}

func startEvent(pid uint32) *processpb.ProcessEvent {
	return &processpb.ProcessEvent{Event: &processpb.ProcessEvent_Start{Start: &processpb.ProcessEvent_StartEvent{Pid: pid}}}
}

// stream sends l's events until the process or ctx ends.
func (p *process) stream(ctx context.Context, l *listener, interval time.Duration, send func(*processpb.ProcessEvent) error) error {
	keepalive := time.NewTimer(interval)
	defer keepalive.Stop()
	for event := startEvent(p.info.Pid); ; {
		if err := send(event); err != nil || event.GetEnd() != nil {
			return err
		}
		keepalive.Reset(interval)
		select {
		case event = <-l.events:
			if event == nil {
				event = p.endEvent()
			}
		case <-keepalive.C:
			event = &processpb.ProcessEvent{Event: &processpb.ProcessEvent_Keepalive{Keepalive: &processpb.Keepalive{}}}
		case <-ctx.Done():
		}
		// Output may have been skipped since ctx ended, so nothing more is sent.
		if err := expired(ctx); err != nil {
			return err
		}
	}
}

// expired is ctx.Err, but does not wait for ctx's timer: the timer that kills
// the process is due at the same moment and may have run first.
func expired(ctx context.Context) error {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		return context.DeadlineExceeded
	}
	return ctx.Err()
}
