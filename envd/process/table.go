package process

import (
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"

	"agentenv/envd/proto/processpb"
	"agentenv/envd/wire"
)

// exitMemory is how long a late Connect still learns how a process ended.
const exitMemory = 30 * time.Second

// exit is what is remembered of a process that is over.
type exit struct {
	info *processpb.ProcessInfo // the pid and tag alone
	end  *processpb.ProcessEvent
	at   time.Time
}

// table finds processes. Both lists are oldest first, and the newest match
// wins, because pids and tags are used again.
type table struct {
	mu      sync.Mutex
	running []*process
	exits   []exit
}

func (t *table) add(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = append(t.running, p)
}

func (t *table) retire(p *process, end *processpb.ProcessEvent) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.running = slices.DeleteFunc(t.running, func(o *process) bool { return o == p })
	t.forget()
	t.exits = append(t.exits, exit{&processpb.ProcessInfo{Pid: p.info.Pid, Tag: p.info.Tag}, end, time.Now()})
}

// forget drops old exits. It runs on use, so that an idle table needs no timer.
func (t *table) forget() {
	for len(t.exits) > 0 && time.Since(t.exits[0].at) > exitMemory {
		t.exits = t.exits[1:]
	}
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

func (t *table) findExit(sel *processpb.ProcessSelector) (exit, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forget()
	for _, e := range slices.Backward(t.exits) {
		if matches(sel, e.info) {
			return e, true
		}
	}
	return exit{}, false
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
