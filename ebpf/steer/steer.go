// Package steer takes user space out of a relayed TCP stream. Two tcx programs
// pass each peer's packets straight to the other, rewritten so that each still
// sees the connection that it had with the node.
//
// Invariants:
//   - Once a stream is steered the node acknowledges nothing and holds no byte.
//     The peers' own TCPs do the flow control, the retransmission and the close.
//   - A stream is steered only if all that its sockets have acknowledged has
//     been acknowledged in turn by the other peer. They are silenced first, so
//     that this cannot change while it is checked.
//   - A packet goes only to the other connection of its own stream.
//   - An attempt that fails leaves the relay working, and has lost nothing.
//
// Lock order: Steerer.links, which is held while a program is attached, then Steerer.flows.
package steer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"
	"unsafe"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"

	"agentenv/internal/undo"
)

//go:generate go tool bpf2go -target bpfel -type state -type side -type end bpf bpf/steer.c -- -Wall -Werror -mcpu=v3 -I/usr/include/x86_64-linux-gnu

// The reasons that a stream stays with its relay.
var (
	// ErrBusy may pass: a peer is slow to read or to answer, or the table is full.
	ErrBusy = errors.New("the stream did not come to rest")
	// ErrUnsuitable will not.
	ErrUnsuitable = errors.New("the stream cannot be steered")
)

func unsuitable(why string) error { return fmt.Errorf("%w: %s", ErrUnsuitable, why) }

// Steerer steers streams of the caller's network namespace. It is safe for concurrent use.
type Steerer struct {
	// These never change after Open.
	objects  bpfObjects
	table    []bpfFlow // shared with the programs
	pins     string
	teardown undo.Stack

	links links
	flows struct {
		sync.Mutex
		free []uint32 // oldest first
		open map[uint32]*Flow
		lull *time.Timer // runs from the end of the last
	}
}

// Open loads the programs. It attaches them to a link when a stream first
// crosses it. If pins is set, it makes that directory in a bpffs and pins all there.
func Open(pins string) (_ *Steerer, err error) {
	s := &Steerer{pins: pins}
	defer s.teardown.OnError(&err)
	if err := loadBpfObjects(&s.objects, nil); err != nil {
		return nil, fmt.Errorf("load the eBPF programs: %w", err)
	}
	s.teardown.Push(s.objects.Close)
	if err := s.pin(); err != nil {
		return nil, fmt.Errorf("pin the eBPF programs: %w", err)
	}
	s.teardown.Push(s.detachIfIdle)
	if err := s.mapTable(); err != nil {
		return nil, fmt.Errorf("map the table of streams: %w", err)
	}
	s.flows.lull = time.AfterFunc(linkLinger, func() { _ = s.detachIfIdle() }) // what stays attached only passes packets on
	s.teardown.Do(func() { s.flows.lull.Stop() })
	endings, err := ringbuf.NewReader(s.objects.AenvEndings)
	if err != nil {
		return nil, err
	}
	var reading sync.WaitGroup
	reading.Go(func() { s.announce(endings) })
	s.teardown.Do(reading.Wait)
	s.teardown.Push(endings.Close)
	return s, nil
}

// Close detaches the programs from clients' links. Every Flow must have ended.
func (s *Steerer) Close() error { return s.teardown.Run() }

func (s *Steerer) pin() error {
	if s.pins == "" {
		return nil
	}
	s.teardown.Push(func() error { return os.RemoveAll(s.pins) })
	if err := errors.Join(os.RemoveAll(s.pins), os.Mkdir(s.pins, 0o700)); err != nil {
		return err
	}
	o := &s.objects
	for name, object := range map[string]interface{ Pin(string) error }{
		"aenv_steer_in": o.AenvSteerIn, "aenv_steer_out": o.AenvSteerOut,
		"aenv_tuples": o.AenvTuples, "aenv_streams": o.AenvStreams, "aenv_steered": o.AenvSteered, "aenv_endings": o.AenvEndings,
	} {
		if err := object.Pin(filepath.Join(s.pins, name)); err != nil {
			return err
		}
	}
	return nil
}

func (s *Steerer) mapTable() error {
	streams := s.objects.AenvStreams
	count := streams.MaxEntries()
	memory, err := unix.Mmap(streams.FD(), 0, int(count*streams.ValueSize()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	s.teardown.Push(func() error { return unix.Munmap(memory) })
	// bpfFlow is generated from the map's value, whose size is a multiple of 8, so the array has no padding.
	s.table = unsafe.Slice((*bpfFlow)(unsafe.Pointer(unsafe.SliceData(memory))), count)
	s.flows.open = map[uint32]*Flow{}
	for i := range count {
		s.flows.free = append(s.flows.free, i)
	}
	return nil
}

// announce wakes the flows that the programs have seen end.
func (s *Steerer) announce(endings *ringbuf.Reader) {
	var record ringbuf.Record
	for endings.ReadInto(&record) == nil {
		s.flows.Lock()
		if f := s.flows.open[binary.NativeEndian.Uint32(record.RawSample)]; f != nil {
			select {
			case f.ended <- struct{}{}:
			default:
			}
		}
		s.flows.Unlock()
	}
}

// Bytes returns how much steered streams have delivered so far.
func (s *Steerer) Bytes() (toGuests, toClients uint64, err error) {
	if toGuests, err = sum(s.objects.AenvSteered, bpfSideCLIENT); err == nil {
		toClients, err = sum(s.objects.AenvSteered, bpfSideGUEST)
	}
	return toGuests, toClients, err
}

func sum(counters *cilium.Map, sender bpfSide) (total uint64, err error) {
	var perCPU []uint64
	err = counters.Lookup(uint32(sender), &perCPU)
	for _, n := range perCPU {
		total += n
	}
	return total, err
}
