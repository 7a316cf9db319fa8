package steer

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	cilium "github.com/cilium/ebpf"

	"agentenv/internal/undo"
)

const (
	// An attempt gives up when the stream has been stuck for patience and four round trips, or after maxAttempt.
	patience   = 250 * time.Millisecond
	maxAttempt = 2 * time.Second

	// A client that is silent is probed, and given up after maxProbes without an answer.
	maxProbes = 5
)

var probeInterval = 30 * time.Second

// Stream is two connections between which a relay is passing bytes unchanged.
type Stream struct {
	// Client and Guest must have a linger of zero, so that the server's death does not look like the stream's end.
	Client, Guest *net.TCPConn
	// OneWay lets no data pass from the client.
	OneWay bool
	// Relay can be locked only while the relay holds no byte, and keeps it from both sockets.
	Relay interface {
		TryLock() bool
		Unlock()
	}
}

// Flow is a steered stream. Its owner must call Wait.
type Flow struct {
	stream   Stream
	sockets  [2]socket // by side
	shared   *bpfFlow
	patience time.Duration
	ended    chan struct{}
	teardown undo.Stack
}

// Steer takes a stream from its relay, which goes on working meanwhile. On
// success Relay is left locked, and the relay must not use the sockets again.
func (s *Steerer) Steer(ctx context.Context, stream Stream) (_ *Flow, err error) {
	f := &Flow{stream: stream, sockets: [2]socket{{stream.Client}, {stream.Guest}}, ended: make(chan struct{}, 1)}
	defer f.teardown.OnError(&err)
	index, ok := s.take(f) // first, since an open flow keeps the programs on their links
	if !ok {
		return nil, ErrBusy
	}
	f.teardown.Do(func() { s.giveBack(index) })
	ends, err := s.describe(f)
	if err != nil {
		return nil, err
	}
	if err := s.enter(f, index, ends); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, maxAttempt)
	defer cancel()
	if err := f.confirm(ctx); err != nil {
		return nil, err
	}
	if err := f.takeOver(ctx); err != nil {
		return nil, err
	}
	return f, nil
}

// describe checks that the peers could have made these connections with each other.
func (s *Steerer) describe(f *Flow) (ends [2]bpfEnd, err error) {
	var both [2]terms
	for side, socket := range f.sockets {
		if both[side], err = socket.terms(); err != nil {
			return ends, err
		}
	}
	client, guest := both[bpfSideCLIENT], both[bpfSideGUEST]
	switch {
	case client.options != guest.options:
		return ends, unsuitable("only one peer uses timestamps or SACK")
	case guest.gets > client.takes, client.gets > guest.takes && !f.stream.OneWay:
		return ends, unsuitable("one peer's segments are too large for the other")
	}
	f.patience = patience + 4*time.Duration(max(client.rttMicros, guest.rttMicros))*time.Microsecond
	for side, t := range both {
		link, err := s.linkTo(t.peer.Addr(), bpfSide(side))
		if err != nil {
			return ends, err
		}
		ends[side] = bpfEnd{Tuple: t.tuple(link), PeerScale: t.peerScale, NodeScale: t.nodeScale}
	}
	if f.stream.OneWay {
		ends[bpfSideCLIENT].Sealed = 1
	}
	return ends, nil
}

// enter fills in f's place in the table, and has the programs watch it.
func (s *Steerer) enter(f *Flow, index uint32, ends [2]bpfEnd) error {
	f.shared = &s.table[index]
	f.shared.Ends = ends
	f.set(bpfStateWATCHED)
	f.teardown.Do(func() { f.set(bpfStateIDLE) })
	for side, end := range ends {
		if err := s.objects.AenvTuples.Update(end.Tuple, bpfPlace{Flow: index, Side: bpfSide(side)}, cilium.UpdateNoExist); err != nil {
			return err
		}
		f.teardown.Push(func() error { return s.objects.AenvTuples.Delete(end.Tuple) })
	}
	return nil
}

func (s *Steerer) take(f *Flow) (index uint32, ok bool) {
	s.flows.Lock()
	defer s.flows.Unlock()
	if len(s.flows.free) == 0 {
		return 0, false
	}
	index, s.flows.free = s.flows.free[0], s.flows.free[1:]
	s.flows.open[index] = f
	return index, true
}

func (s *Steerer) giveBack(index uint32) {
	s.flows.Lock()
	defer s.flows.Unlock()
	delete(s.flows.open, index)
	s.flows.free = append(s.flows.free, index)
	if len(s.flows.open) == 0 {
		s.flows.lull.Reset(linkLinger)
	}
}

func (f *Flow) set(state bpfState) { atomic.StoreUint32((*uint32)(&f.shared.State), uint32(state)) }
func (f *Flow) state() bpfState    { return bpfState(atomic.LoadUint32((*uint32)(&f.shared.State))) }

// until calls step until it has nothing left to do, or that stops shrinking.
func (f *Flow) until(ctx context.Context, step func() (left int, err error)) error {
	least, progress := -1, time.Now()
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		late := time.Since(progress) > f.patience // judged first, in case it is this process that is slow
		left, err := step()
		switch {
		case err != nil || left == 0:
			return err
		case ctx.Err() != nil:
			return ErrBusy
		case least < 0 || left < least:
			least, progress = left, time.Now()
		case late:
			return ErrBusy
		}
		time.Sleep(pause)
	}
}

// confirm waits until the programs have seen both connections' packets go both
// ways. They will not if a firewall translates them, or they come by another link.
func (f *Flow) confirm(ctx context.Context) error {
	var probed [2]bool
	return f.until(ctx, func() (unseen int, err error) {
		for side, socket := range f.sockets {
			end := &f.shared.Ends[side]
			if atomic.LoadUint32(&end.Heard) != 0 && atomic.LoadUint32(&end.Spoke) != 0 {
				continue
			}
			unseen++
			if !probed[side] && f.stream.Relay.TryLock() {
				probed[side], err = true, errors.Join(err, socket.probe())
				f.stream.Relay.Unlock()
			}
		}
		return unseen, err
	})
}

// takeOver shuts the peers' windows, lets the relay run dry, and steers.
func (f *Flow) takeOver(ctx context.Context) error {
	f.set(bpfStatePINCHED)
	// After a failure, the peers' own probes find the windows open.
	return f.until(ctx, func() (int, error) {
		if left, err := f.backlog(); left > 0 || err != nil {
			return left, err
		}
		if !f.stream.Relay.TryLock() {
			return 1, nil
		}
		left, err := f.steerIfDry()
		if left > 0 || err != nil {
			f.set(bpfStatePINCHED)
			f.stream.Relay.Unlock()
		}
		return left, err
	})
}

func (f *Flow) backlog() (total int, err error) {
	for _, socket := range f.sockets {
		n, socketErr := socket.backlog()
		total, err = total+n, errors.Join(err, socketErr)
	}
	return total, err
}

// steerIfDry needs Relay. Whatever reaches a socket after its cut is never
// acknowledged, so its sender repeats it.
func (f *Flow) steerIfDry() (left int, err error) {
	if left, err := f.backlog(); left > 0 || err != nil {
		return left, err
	}
	f.set(bpfStateMUTED)
	var cuts [2]cut
	for side, socket := range f.sockets {
		if cuts[side], err = socket.cut(); err != nil {
			return 0, err
		}
	}
	if left, err := f.backlog(); left > 0 || err != nil { // it came before a cut
		return left, err
	}
	for side, at := range cuts {
		end := &f.shared.Ends[side]
		if end.Odd != 0 {
			return 0, unsuitable("a peer sends unknown TCP options")
		}
		end.RecvNext, end.SendNext, end.ClockShift = at.recvNext, at.sendNext, cuts[1-side].clock-atomic.LoadUint32(&end.Clock)
	}
	f.set(bpfStateSTEERED)
	for _, socket := range f.sockets { // these fail only on a closed socket, which Wait finds
		_ = socket.SetKeepAlive(false) // it would hear no answer
		_ = socket.probe()             // opens the peer's window
	}
	return 0, nil
}

// Wait returns when the stream has ended, and frees the flow. If ctx ends
// first, or either socket is closed, or the client vanishes, both peers are reset.
// The caller still closes the sockets.
func (f *Flow) Wait(ctx context.Context) error {
	client := &f.shared.Ends[bpfSideCLIENT]
	ticks := time.NewTicker(probeInterval)
	defer ticks.Stop()
	for probes := 0; f.state() == bpfStateSTEERED && ctx.Err() == nil && probes <= maxProbes; {
		select {
		case <-f.ended:
		case <-ctx.Done():
		case <-ticks.C:
			if probes++; atomic.SwapUint32(&client.Heard, 0) != 0 {
				probes = 0
				continue
			}
			atomic.StoreUint32(&client.Probing, 1)
			_ = f.sockets[bpfSideCLIENT].probe() // one that is not sent is not answered
		}
	}
	for _, socket := range f.sockets { // the programs drop these if the stream has finished
		socket.reset()
	}
	return f.teardown.Run()
}
