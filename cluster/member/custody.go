package member

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/valyala/fasthttp"
	"golang.org/x/sync/errgroup"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/link"
	"agentenv/internal/sleep"
	"agentenv/sandbox"
	"agentenv/vmm"
)

// These calls outlive Stop, since the pauses of a shutdown are offered too. The directory bounds each.
var always = context.Background()

// NewID implements sandbox.Cluster.
func (m *Member) NewID() string { return cluster.NewID(m.id) }

// Offer implements sandbox.Cluster.
func (m *Member) Offer(record sandbox.Record, needs vmm.Needs) (takenBy string, err error) {
	data, err := record.Encode()
	if err != nil {
		return "", fmt.Errorf("%w: %w", sandbox.ErrNotOffered, err)
	}
	if takenBy, err = m.etcd.Offer(always, record.ID, needs, data); errors.Is(err, directory.ErrNotAsked) {
		err = fmt.Errorf("%w: %w", sandbox.ErrNotOffered, err)
	}
	return takenBy, m.laterIf(err, record.ID)
}

// Withdraw implements sandbox.Cluster.
func (m *Member) Withdraw(id string) (takenBy string, err error) {
	takenBy, err = m.etcd.Withdraw(always, id)
	return takenBy, m.laterIf(err, id)
}

// Standing implements sandbox.Cluster.
func (m *Member) Standing(id string) (offered bool, takenBy string, err error) {
	offered, takenBy, err = m.etcd.Standing(always, id)
	return offered, takenBy, m.laterIf(err, id)
}

// List implements sandbox.Cluster.
func (m *Member) List(id string) error { return m.laterIf(m.etcd.List(always, id), id) }

// Forget implements sandbox.Cluster.
func (m *Member) Forget(id string) error { return m.laterIf(m.etcd.Forget(always, id), id) }

// Killed implements sandbox.Cluster.
func (m *Member) Killed(id string) {
	if m.etcd.Away(id) {
		m.backlog.add(id)
	}
}

func (m *Member) laterIf(err error, id string) error {
	if err != nil {
		m.backlog.add(id)
	}
	return err
}

// backlog is the sandboxes that are to be reconciled.
type backlog struct {
	mu   sync.Mutex
	ids  map[string]bool
	more chan struct{}
}

func (b *backlog) add(ids ...string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ids == nil {
		b.ids = map[string]bool{}
	}
	for _, id := range ids {
		b.ids[id] = true
	}
	select {
	case b.more <- struct{}{}:
	default:
	}
}

func (b *backlog) take() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	defer clear(b.ids)
	return slices.Collect(maps.Keys(b.ids))
}

// compare finds the sandboxes about which etcd and this node may differ.
func (m *Member) compare(ctx context.Context) error {
	mentions, err := m.etcd.Mentions(ctx)
	if err != nil {
		return err
	}
	for _, info := range m.Sandboxes.List() {
		said := mentions[info.ID]
		if said.Taken || said.Away != m.etcd.Away(info.ID) || !m.Sandboxes.Agrees(info.ID, said.Offered) {
			m.backlog.add(info.ID)
		}
		delete(mentions, info.ID)
	}
	m.backlog.add(slices.Collect(maps.Keys(mentions))...)
	return nil
}

func (m *Member) reconcile() {
	for {
		select {
		case <-m.backlog.more:
		case <-m.life.Done():
			return
		}
		if m.etcd.Ready() != nil {
			m.backlog.add()
			sleep.For(m.life, retryAfter)
			continue
		}
		var all errgroup.Group
		all.SetLimit(16)
		for _, id := range m.backlog.take() {
			all.Go(func() error {
				if m.life.Err() != nil {
					return nil //nolint:nilerr // the next start compares them all
				}
				return m.laterIf(m.Sandboxes.Reconcile(id), id)
			})
		}
		if err := all.Wait(); err != nil {
			slog.Warn("some sandboxes could not be squared with etcd, and will be tried again", "error", err)
			sleep.For(m.life, 4*retryAfter)
		}
	}
}

func (m *Member) take(_ *fasthttp.RequestCtx, request cluster.TakeRequest) (none struct{}, err error) {
	defer m.mayAdd()()
	if m.draining() {
		return none, errDraining
	}
	where, err := m.etcd.Locate(m.life, request.From, request.Sandbox)
	switch {
	case err != nil || where.TakenBy == m.id:
		return none, err
	case where.Offer == nil || request.From == m.id:
		return none, &link.Failure{Code: fasthttp.StatusConflict, Message: directory.ErrWithdrawn.Error()}
	}
	data, err := m.etcd.Record(where.Offer)
	if err != nil {
		return none, err
	}
	record, err := sandbox.DecodeRecord(data)
	if err != nil {
		return none, fmt.Errorf("cannot read the record of sandbox %s: %w", request.Sandbox, err)
	}
	// A node that is in service gives up a paused sandbox only for it to be resumed.
	if from, _ := m.etcd.View().Node(request.From); (record.Suspended || from.Accepts()) && m.Room(record.Shape) == 0 {
		return none, errShort
	}
	record.Moves++
	if data, err = record.Encode(); err != nil {
		return none, err
	}
	err = m.Sandboxes.Take(record, func() error { return m.etcd.Take(always, where.Offer, data) })
	if info, _ := m.Sandboxes.Get(record.ID); info.Suspended { // it is waiting for memory
		m.backlog.add(record.ID)
	}
	return none, err
}
