// Package process runs commands and terminals for the process.Process service.
//
// Invariants:
//   - One reaper waits for every child of this program, orphans included, and
//     hands a command its status. Nothing else may wait for a child.
//   - A signal never reaches a pid that has been reaped.
//   - A reader gets start, then the output from where no reader has delivered it,
//     with no gap, then end. The reader of Start attaches before any output is read.
//   - Output is delivered once a peer's TCP has acknowledged the whole of its frame.
//     Until then the latest is kept, within bounds, even after the process has ended.
//     Only a build's is given up sooner, when its guest becomes a sandbox.
//   - A process waits for a reader that lags, but not once that one's request has
//     ended, or it has stalled and another is waiting. With no reader it never waits.
//   - A process outlives its request. Only its own timeout or a signal ends it.
//
// Lock order: table.mu, then backlogs.mu. Only the input turn of a process is held across I/O.
package process

import (
	"context"
	"fmt"
	"sync"
	"syscall"
	"time"

	"agentenv/envd/proto/processpb"
)

// process is a command, from its start until its last output has been read.
type process struct {
	info    *processpb.ProcessInfo // never changes
	child   *child
	stdio   *stdio
	backlog *backlog
	// endsAlone is set if children that hold the output are not waited for.
	endsAlone bool
	// signalled is closed once somebody has asked the process to end.
	signalled     chan struct{}
	markSignalled func()
}

func newProcess(info *processpb.ProcessInfo, c *child, s *stdio, b *backlog) *process {
	p := &process{info: info, child: c, stdio: s, backlog: b, signalled: make(chan struct{})}
	p.markSignalled = sync.OnceFunc(func() { close(p.signalled) })
	return p
}

func (p *process) signal(sig syscall.Signal) error {
	p.markSignalled()
	return p.child.signal(sig)
}

// run carries the process to its end, and calls retire before any reader
// learns of that. It returns when the last holder of the output has closed it.
func (p *process) run(deadline time.Time, retire func(end *processpb.ProcessEvent)) {
	spare := p.killAt(deadline)
	p.relayOutput()
	spare() // the jobs of a command that has ended live on
	p.stdio.closeStdin()
	end := describeExit(p.child.status)
	retire(end)
	p.backlog.finish(end)
	p.stdio.discardRest()
}

// killAt kills the process's session at deadline, if there is one. spare calls
// that off, or waits until it is done.
func (p *process) killAt(deadline time.Time) (spare func()) {
	if deadline.IsZero() {
		return func() {}
	}
	done := make(chan struct{})
	timer := time.AfterFunc(time.Until(deadline), func() {
		defer close(done)
		p.child.killSession()
		p.markSignalled()
	})
	return func() {
		if !timer.Stop() {
			<-done
		}
	}
}

// relayOutput returns once the process has exited and its output is in the backlog.
// Children that hold its pipes are waited for, since `cmd > >(tee log)` writes
// after the shell has gone, but not if it was signalled or ends alone.
func (p *process) relayOutput() {
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		var pumps sync.WaitGroup
		for _, out := range p.stdio.outputs {
			pumps.Go(func() { out.pump(p.backlog) })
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

// expired is ctx.Err, but does not wait for ctx's timer: the timer that kills
// the process is due at the same moment and may have run first.
func expired(ctx context.Context) error {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		return context.DeadlineExceeded
	}
	return ctx.Err()
}
