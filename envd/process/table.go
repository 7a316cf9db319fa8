package process

import (
	"slices"
	"sync"

	"connectrpc.com/connect"

	"agentenv/envd/proto/processpb"
	"agentenv/envd/wire"
)

// A late Connect finds the latest recentExits processes that are over, and
// unheardExits older ones whose end has reached no reader.
const (
	recentExits  = 256
	unheardExits = 1024
)

// exit is what is remembered of a process that is over.
type exit struct {
	info    *processpb.ProcessInfo // the pid and tag alone
	backlog *backlog
}

// table finds processes. The lists are oldest first, and the newest match
// wins, because pids and tags are used again.
type table struct {
	mu              sync.Mutex
	running         []*process
	recent, unheard []exit
}

func (t *table) add(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = append(t.running, p)
}

func (t *table) retire(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = slices.DeleteFunc(t.running, func(o *process) bool { return o == p })
	t.recent = append(t.recent, exit{&processpb.ProcessInfo{Pid: p.info.Pid, Tag: p.info.Tag}, p.backlog})
	if len(t.recent) <= recentExits {
		return
	}
	old := t.recent[0]
	t.recent = slices.Delete(t.recent, 0, 1)
	// Or an older one would come to stand for its pid or its tag.
	t.unheard = slices.DeleteFunc(t.unheard, func(e exit) bool {
		if old.info.Tag != nil && e.info.GetTag() == *old.info.Tag {
			e.info.Tag = nil
		}
		if e.info.Pid == old.info.Pid {
			e.backlog.forget()
		}
		return e.info.Pid == old.info.Pid
	})
	if old.backlog.wasEndHeard() {
		old.backlog.forget()
	} else if t.unheard = append(t.unheard, old); len(t.unheard) > unheardExits {
		t.unheard[0].backlog.forget()
		t.unheard = slices.Delete(t.unheard, 0, 1)
	}
}

// forget drops the processes that are over, and the output so far of the others.
func (t *table) forget() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range t.running {
		p.backlog.forget()
	}
	for _, e := range slices.Concat(t.recent, t.unheard) {
		e.backlog.forget()
	}
	t.recent, t.unheard = nil, nil
}

func (t *table) alive() []*processpb.ProcessInfo {
	t.mu.Lock()
	defer t.mu.Unlock()
	var infos []*processpb.ProcessInfo
	for _, p := range t.running {
		if p.child.alive() {
			infos = append(infos, p.info)
		}
	}
	return infos
}

// find returns the selected process, if it is not yet over.
func (t *table) find(sel *processpb.ProcessSelector) (*process, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.findLocked(sel)
}

func (t *table) findLocked(sel *processpb.ProcessSelector) (*process, error) {
	for _, p := range slices.Backward(t.running) {
		if matches(sel, p.info) {
			return p, nil
		}
	}
	switch s := sel.GetSelector().(type) {
	case *processpb.ProcessSelector_Pid:
		return nil, wire.Errorf(connect.CodeNotFound, "process with pid %d not found", s.Pid)
	case *processpb.ProcessSelector_Tag:
		return nil, wire.Errorf(connect.CodeNotFound, "process with tag %q not found", s.Tag)
	}
	return nil, wire.Errorf(connect.CodeInvalidArgument, "select a process by pid or tag")
}

// attach adds a reader to the selected process, which may be over.
func (t *table) attach(sel *processpb.ProcessSelector) (*reader, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p, err := t.findLocked(sel)
	if err == nil {
		return p.backlog.attach(p.info.Pid), nil
	}
	for _, exits := range [][]exit{t.recent, t.unheard} {
		for _, e := range slices.Backward(exits) {
			if matches(sel, e.info) {
				return e.backlog.attach(e.info.Pid), nil
			}
		}
	}
	return nil, err
}

func matches(sel *processpb.ProcessSelector, info *processpb.ProcessInfo) bool {
	switch s := sel.GetSelector().(type) {
	case *processpb.ProcessSelector_Pid:
		return info.Pid == s.Pid
	case *processpb.ProcessSelector_Tag:
		return info.Tag != nil && *info.Tag == s.Tag
	}
	return false
}
