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
	// kills counts the processes, of any command, that have been killed for memory since it started.
	kills func() int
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
	timedOut := spare() // the jobs of a command that has ended live on
	p.stdio.closeStdin()
	end := describeExit(p.child.status, p.cause(timedOut))
	retire(end)
	p.backlog.finish(end)
	p.stdio.discardRest()
}

// killAt kills the process's session at deadline, if there is one. spare calls
// that off, or waits until it is done and reports that it came too late.
func (p *process) killAt(deadline time.Time) (spare func() (late bool)) {
	if deadline.IsZero() {
		return func() bool { return false }
	}
	done := make(chan struct{})
	timer := time.AfterFunc(time.Until(deadline), func() {
		defer close(done)
		p.child.killSession()
		p.markSignalled()
	})
	return func() bool {
		if timer.Stop() {
			return false
		}
		<-done
		return true
	}
}

// causeMark comes between a failed command's status and its cause. Users match on the causes.
const causeMark = "; "

// cause is what the guest knows of why the process failed, beyond its status.
func (p *process) cause(timedOut bool) string {
	status := p.child.status
	if status.Exited() && status.ExitStatus() == 0 {
		return ""
	}
	if timedOut && status.Signal() == syscall.SIGKILL {
		return "the command reached its timeout"
	}
	if kills := p.kills(); kills > 0 {
		return fmt.Sprintf("the guest ran out of memory while the command ran, and killed %d of its processes", kills)
	}
	return ""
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
func describeExit(status syscall.WaitStatus, cause string) *processpb.ProcessEvent {
	end := &processpb.ProcessEvent_EndEvent{ExitCode: int32(status.ExitStatus()), Exited: status.Exited()}
	switch {
	case status.Exited():
		end.Status = fmt.Sprintf("exit status %d", status.ExitStatus())
	case status.CoreDump():
		end.Status = fmt.Sprintf("signal: %v (core dumped)", status.Signal())
	default:
		end.Status = fmt.Sprintf("signal: %v", status.Signal())
	}
	if cause != "" {
		end.Error = new(end.Status + causeMark + cause)
	} else if end.ExitCode != 0 {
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
