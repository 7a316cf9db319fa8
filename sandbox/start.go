package sandbox

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"agentenv/ebpf"
	"agentenv/envd/api"
	"agentenv/internal/ident"
	"agentenv/sandbox/lineage"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/vmm"
)

// wakeTimeout is the least lifetime that a sandbox woken by a request is given.
const wakeTimeout = 5 * time.Minute

// Started is the outcome of starting one of several sandboxes.
type Started struct {
	Info
	// Node is set if that is another.
	Node string
	Err  error
}

// Create starts a sandbox from a snapshot, whose lineage is ancestors. It gives up if ctx ends.
func (m *Manager) Create(ctx context.Context, from *snapshot.Snapshot, ancestors lineage.Path, options Options, timeout time.Duration) (Info, error) {
	if err := m.begin(); err != nil {
		return Info{}, err
	}
	defer m.operations.Done()
	if err := m.reserveNew(options.Team, from.Shape, 1); err != nil {
		return Info{}, err
	}
	started := m.spawn(ctx, from, ancestors, lineage.Created, options, nil, timeout, 1)[0]
	return started.Info, started.Err
}

// spawn restores from count times, in room that has been reserved. Lifetimes start together, when all are up.
func (m *Manager) spawn(ctx context.Context, from *snapshot.Snapshot, ancestors lineage.Path, kind lineage.Kind, options Options, resolved []ebpf.Resolved, timeout time.Duration, count int) []Started {
	env, popular := options.Env, true
	if kind == lineage.Fork { // its capture has the variables, and is not restored again
		env, popular = nil, false
	}
	results, machines := make([]Started, count), make([]*machine.Machine, count)
	var restores sync.WaitGroup
	for i := range results {
		r := &results[i]
		r.Record = Record{
			ID: m.newID(), Options: options, Shape: from.Shape, DiskMB: from.DiskMB, Envd: cmp.Or(from.Envd, api.Version),
			AccessToken: ident.Secret(), TrafficToken: ident.Secret(),
		}
		restores.Go(func() {
			machines[i], r.Err = m.restore(ctx, from, &r.Record, env, resolved, popular)
		})
	}
	restores.Wait()

	var records []Record
	for i := range results {
		if r := &results[i]; r.Err == nil {
			r.VM = machines[i].ID()
			r.run(timeout)
			r.Lineage = ancestors.Then(lineage.Step{Node: r.ID, Kind: kind, ID: r.ID, CreatedAt: r.StartedAt})
			records = append(records, r.Record)
		}
	}
	err := m.records.put(records...)
	for i := range results {
		switch r := &results[i]; {
		case r.Err != nil:
		case err != nil:
			r.Err = err
			machines[i].Stop()
		default:
			r.Info = m.admit(r.Record, machines[i], from)
			continue
		}
		m.refund(options.Team, from.Shape, 1)
	}
	return results
}

func (m *Manager) newID() string {
	if m.cluster == nil {
		return ident.New()
	}
	return m.cluster.NewID()
}

// restore starts a machine with r's identity and policy. It blames ctx, rather than the guest, for a start that it cut short.
func (m *Manager) restore(ctx context.Context, from *snapshot.Snapshot, r *Record, env map[string]string, resolved []ebpf.Resolved, popular bool) (*machine.Machine, error) {
	policy, err := r.Egress.policy(resolved)
	if err != nil {
		return nil, err
	}
	identity := api.Init{SandboxID: r.ID, TemplateID: r.TemplateID, AccessToken: r.AccessToken, EnvVars: env}
	vm, err := m.runtime.Restore(ctx, from, machine.Owner{Identity: identity, Policy: &policy}, popular)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return vm, err
}

func (r *Record) run(timeout time.Duration) {
	now := time.Now().UTC()
	r.State, r.StartedAt, r.EndAt, r.Timeout, r.Suspended = Running, now, now.Add(timeout), timeout, false
	if r.Owed.After(r.EndAt) {
		r.EndAt = r.Owed
	}
	r.Owed = time.Time{}
}

func (m *Manager) admit(record Record, vm *machine.Machine, from *snapshot.Snapshot) Info {
	s := &sandbox{record: record, charged: record.load(), clustered: m.cluster != nil}
	s.op.Lock()
	defer s.op.Unlock()
	s.follow(from)
	m.serve(s, vm)
	m.enter(s)
	m.schedule(s) // last, since the timer finds it by id
	m.announce(record.ID, slog.LevelInfo, "sandbox created", "template", record.TemplateID, "snapshot", from.ID, "deadline", record.deadline())
	info, _ := s.info() // it is running
	return info
}

// serve puts vm in service, and sees that its death is noticed.
func (m *Manager) serve(s *sandbox, vm *machine.Machine) {
	s.useSlot(vm.Slot())
	s.set(func() { s.machine = vm })
	m.watchers.Go(func() {
		<-vm.Done()
		s.op.Lock()
		defer s.op.Unlock()
		if s.machine == vm {
			m.lose(s, vm.Explain(errors.New("its VM stopped by itself")).Error())
		}
	})
}

// Connect resumes a paused sandbox for timeout, or sees that a running one has
// at least that long left.
func (m *Manager) Connect(id string, part Part, timeout time.Duration) (info Info, resumed bool, err error) {
	err = m.exclusively(id, func(s *sandbox) error {
		err := s.check()
		switch resumed = s.record.State == Paused; {
		case err != nil:
		case resumed:
			err = m.resume(s, part, func(r *Record) { r.run(timeout) })
		default:
			err = m.extend(s, timeout)
		}
		info, _ = s.info()
		return err
	})
	return info, resumed, err
}

// Wake resumes a paused sandbox that allows it, for a request that is waiting.
func (m *Manager) Wake(id string) (vm *machine.Machine, err error) {
	err = m.exclusively(id, func(s *sandbox) error {
		err := s.check()
		switch {
		case err != nil || s.record.State == Running:
		case s.record.AutoResume && !s.record.DiskOnly: // what the request is for would be gone
			err = m.resume(s, Whole, func(r *Record) { r.run(max(r.Timeout, wakeTimeout)) })
		default:
			err = ErrPaused
		}
		vm = s.machine
		return err
	})
	return vm, err
}

// resume restores a paused sandbox. running makes its record that of a running one.
func (m *Manager) resume(s *sandbox, part Part, running func(*Record)) error {
	return m.withRoom(s, runningLoad(s.record.Shape), func() error { return m.restorePause(s, part, running) })
}

func (m *Manager) restorePause(s *sandbox, part Part, running func(*Record)) error {
	if err := m.withdraw(s); err != nil {
		return err
	}
	from, err := m.partOfPause(s, part)
	if err != nil {
		return err
	}
	defer from.Release()
	vm, err := m.restore(context.Background(), from, &s.record, nil, s.resolved(), false)
	if err != nil {
		return err
	}
	if err := m.update(s, func(r *Record) {
		r.VM, r.Envd = vm.ID(), cmp.Or(from.Envd, api.Version)
		running(r)
	}); err != nil {
		vm.Stop()
		return err
	}
	m.serve(s, vm)
	m.announce(s.record.ID, slog.LevelInfo, "sandbox resumed", "deadline", s.record.deadline())
	return nil
}

// partOfPause holds what a paused sandbox is to be resumed from. Asking for the
// disk alone is how a hung guest is rescued, so one that cannot write out its
// files is given its disk as a power cut would have left it.
func (m *Manager) partOfPause(s *sandbox, part Part) (*snapshot.Snapshot, error) {
	if part == Whole {
		return s.paused.Compacted(), nil
	}
	disk, err := m.runtime.DiskOf(context.Background(), s.paused)
	if !errors.Is(err, machine.ErrNotFrozen) && !errors.Is(err, vmm.ErrCannotRestore) {
		return disk, err
	}
	m.announce(s.record.ID, slog.LevelWarn, "starting from a disk that may lack the last writes", "error", err.Error())
	return s.paused.Vary(func(*snapshot.Manifest) {}), nil
}
