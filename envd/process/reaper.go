package process

import (
	"errors"
	"os"
	"os/signal"
	"sync"
	"syscall"
)

// reaper waits for children. There is one, as a process has one set of them.
type reaper struct {
	// mu is held across fork, wait and kill, so a pid is in children exactly
	// while it belongs to a command.
	mu       sync.Mutex
	children map[int]*child
}

// theReaper starts the reaper, which runs for as long as the program does.
var theReaper = sync.OnceValue(func() *reaper {
	r := &reaper{children: map[int]*child{}}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	go func() {
		for {
			for r.reapOne() {
			}
			<-exits
		}
	}()
	return r
})

// child is a process that the reaper started.
type child struct {
	reaper *reaper
	pid    int
	// exited is closed after status is set.
	exited chan struct{}
	status syscall.WaitStatus
}

func (r *reaper) start(path string, argv []string, attr *syscall.ProcAttr) (*child, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	pid, err := syscall.ForkExec(path, argv, attr)
	if err != nil {
		return nil, err
	}
	c := &child{reaper: r, pid: pid, exited: make(chan struct{})}
	r.children[pid] = c
	return c, nil
}

// reapOne reports whether there may be more to reap.
func (r *reaper) reapOne() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	var status syscall.WaitStatus
	pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
	// A child that has asked its parent to trace it reports its stops too.
	if c := r.children[pid]; c != nil && !status.Stopped() {
		delete(r.children, pid)
		c.status = status
		close(c.exited)
	}
	return pid > 0 || errors.Is(err, syscall.EINTR)
}

func (c *child) alive() bool {
	select {
	case <-c.exited:
		return false
	default:
		return true
	}
}

// signal does nothing once c has exited.
func (c *child) signal(sig syscall.Signal) error {
	c.reaper.mu.Lock()
	defer c.reaper.mu.Unlock()
	if !c.alive() {
		return nil
	}
	return os.NewSyscallError("kill", syscall.Kill(c.pid, sig))
}
