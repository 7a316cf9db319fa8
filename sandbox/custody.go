package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"agentenv/vmm"
)

// In a cluster, a pause that is durable is put on offer, and any node may then take the sandbox.
// So this node withdraws the offer before it runs, changes or deletes it, and may find it gone.

// Errors of a Cluster.
var (
	// ErrUnconfirmed means that the cluster could not say whether a paused sandbox is still this node's.
	ErrUnconfirmed = errors.New("the paused sandbox cannot be changed for now")
	// ErrNotOffered means that an offer failed, and cannot have been made.
	ErrNotOffered = errors.New("the pause could not be offered to the cluster")
)

// Unknown stands for the node of a sandbox that was on its way here when the cluster lost its memory.
const Unknown = "?"

// Cluster is the rest of a cluster, as far as a Manager needs it. A method that
// fails sees that Reconcile is called later. takenBy is the node that has the sandbox now, if another does.
type Cluster interface {
	NewID() string
	Offer(Record, vmm.Needs) (takenBy string, err error)
	Withdraw(id string) (takenBy string, err error)
	// Standing is the outcome of all that has been asked about the sandbox so far.
	Standing(id string) (offered bool, takenBy string, err error)
	// Arrived notes a move where it outlasts the cluster's memory.
	Arrived(Record) error
	// List has requests for a sandbox led to this node, and Forget undoes all that was said of it.
	List(id string) error
	Forget(id string) error
	// Killed is told of each sandbox that is deleted, and does not wait.
	Killed(id string)

	// Room is how many sandboxes of a shape this node can start at once.
	Room(vmm.Shape) int
	// Spread starts up to brood.Count children on other nodes. It calls ready first, unless there is none.
	Spread(ctx context.Context, brood Brood, ready func() error) []Started
}

// standing is whether other nodes can take a sandbox.
type standing uint8

const (
	private standing = iota
	offered
	inherited // as the last server left it
	doubtful  // an offer or a withdrawal went unanswered
)

func (s *sandbox) stand(now standing) { s.set(func() { s.standing = now }) }

// offerSoon has a sandbox offered once the present operation is over, if it is then paused and durable.
func (m *Manager) offerSoon(s *sandbox) {
	if m.cluster == nil {
		return
	}
	m.offering.Go(func() {
		s.mu.Lock()
		pause := s.paused
		s.mu.Unlock()
		if pause != nil && pause.Durability.Wait(context.Background()) == nil { // every commit ends, at the latest with the server
			s.op.Lock()
			defer s.op.Unlock()
			_ = m.offer(s) // the cluster has it tried again
		}
	})
}

func (m *Manager) offer(s *sandbox) error {
	if s.removed || s.record.State != Paused || s.record.Arriving || s.standing == offered || !s.paused.Durability.Durable() {
		return nil
	}
	takenBy, err := m.cluster.Offer(s.record, s.paused.Needs())
	switch {
	case errors.Is(err, ErrNotOffered):
	case err != nil:
		s.stand(doubtful)
	case takenBy != "":
		return m.depart(s, takenBy)
	default:
		s.stand(offered)
	}
	return err
}

// withdraw returns nil if the sandbox is this node's alone until the operation is over.
func (m *Manager) withdraw(s *sandbox) error {
	if s.removed {
		return ErrNotFound
	}
	if s.standing == private {
		return nil
	}
	if s.record.Arriving {
		if err := m.confirm(s); err != nil {
			return err
		}
	}
	s.stand(doubtful)
	takenBy, err := m.cluster.Withdraw(s.record.ID)
	switch {
	case err != nil:
		return fmt.Errorf("%w: %w", ErrUnconfirmed, err)
	case takenBy != "":
		return m.depart(s, takenBy)
	}
	s.stand(private)
	m.offerSoon(s) // in case the operation leaves it paused
	return nil
}

// confirm learns a sandbox's standing. Its error is ErrNotFound if that is not this node's.
func (m *Manager) confirm(s *sandbox) error {
	onOffer, takenBy, err := m.cluster.Standing(s.record.ID)
	if err == nil && onOffer && s.record.Arriving {
		if err = m.cluster.Arrived(s.record); err == nil { // in time, if the cluster still remembers
			onOffer, takenBy, err = m.cluster.Standing(s.record.ID)
		}
	}
	switch {
	case err != nil:
		return fmt.Errorf("%w: %w", ErrUnconfirmed, err)
	case s.record.State == Running && (onOffer || takenBy != ""): // only an etcd that has gone back in time says so
		return m.cluster.Forget(s.record.ID)
	case takenBy != "" || s.record.Arriving && !onOffer:
		return m.depart(s, takenBy)
	}
	if record := s.record; record.Arriving && s.release == nil { // one that is set aside keeps its record as it is
		record.Arriving = false
		if err := m.records.put(record); err != nil {
			return err
		}
		s.set(func() { s.record = record })
		m.enter(s)
		m.departures.note(record.ID, "")
		m.journal.reopen(record.ID)
		m.announce(record.ID, slog.LevelInfo, "sandbox arrived", "snapshot", record.Snapshot)
	}
	s.stand(map[bool]standing{true: offered, false: private}[onOffer])
	return nil
}

// depart lets go of a sandbox that is another node's. It returns ErrNotFound once that is done.
func (m *Manager) depart(s *sandbox, to string) error {
	if to == Unknown { // this may be its only record, or one of two
		s.set(func() { s.record.Arriving = false })
		m.lose(s, "etcd lost its data while the sandbox was moving, so another node may have it")
		return errors.Join(s.check(), m.cluster.Forget(s.record.ID))
	}
	if s.paused != nil {
		s.paused.Share()
	}
	if err := m.records.delete(s.record.ID); err != nil {
		s.stand(doubtful)
		return err
	}
	if to != "" {
		m.departures.note(s.record.ID, to)
		m.announce(s.record.ID, slog.LevelInfo, "sandbox moved", "node", to)
	}
	m.drop(s)
	return ErrNotFound
}

// Reconcile makes a sandbox, or the lack of one, and what the cluster has of it agree.
func (m *Manager) Reconcile(id string) error {
	defer m.doors.enter(id)()
	err := m.exclusively(id, func(s *sandbox) error {
		err := m.confirm(s)
		if err == nil {
			err = m.cluster.List(id)
		}
		switch {
		case err != nil:
			return err
		case s.record.State == Lost:
			return m.withdraw(s)
		}
		return errors.Join(m.resumeSuspended(s), m.offer(s))
	})
	if errors.Is(err, ErrNotFound) {
		return m.cluster.Forget(id)
	}
	return err
}

// Agrees reports whether a sandbox needs no Reconcile, given whether it was on offer since this server started.
func (m *Manager) Agrees(id string, onOffer bool) bool {
	s, err := m.find(id)
	if err != nil || !s.op.TryLock() {
		return false
	}
	defer s.op.Unlock()
	if s.record.State != Paused {
		return !onOffer && s.standing == private
	}
	if !onOffer || s.record.Arriving || s.record.Suspended {
		return false
	}
	if s.standing == inherited {
		s.stand(offered)
	}
	return s.standing == offered
}

// awaitOffer returns once a sandbox is on offer, or is no longer paused.
func (s *sandbox) awaitOffer(ctx context.Context) error {
	for {
		s.mu.Lock()
		if s.restood == nil {
			s.restood = make(chan struct{})
		}
		awaited, changed := s.awaitsOfferLocked(), s.restood
		s.mu.Unlock()
		if !awaited {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *sandbox) awaitsOfferLocked() bool {
	return s.clustered && !s.removed && s.record.State == Paused && s.standing != offered
}

// AwaitOffers returns once each pause so far has been offered, or has failed to be. It follows Close.
func (m *Manager) AwaitOffers() { m.offering.Wait() }
