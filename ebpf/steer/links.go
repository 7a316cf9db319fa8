package steer

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"sync"
	"time"

	cilium "github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// links are the network links that have the programs. Attaching and detaching
// wait for the kernel's readers, so they stay for a while after the last stream.
type links struct {
	sync.Mutex
	known map[int]bool
	held  []link.Link // on clients' links, which outlast the server
}

const linkLinger = 3 * time.Second

// maxKnown bounds what is remembered of guests' links, which go unannounced.
const maxKnown = 1 << 16

// linkTo returns the index of the link that leads to peer, with the programs on it.
func (s *Steerer) linkTo(peer netip.Addr, side bpfSide) (uint32, error) {
	routes, err := netlink.RouteGet(peer.AsSlice())
	if err != nil || len(routes) == 0 {
		return 0, unsuitable("there is no route to a peer")
	}
	index := routes[0].LinkIndex
	s.links.Lock()
	defer s.links.Unlock()
	if s.links.known[index] {
		return uint32(index), nil
	}
	if err := s.attach(index, side); err != nil {
		return 0, err
	}
	if s.links.known == nil || len(s.links.known) >= maxKnown {
		s.links.known = map[int]bool{}
	}
	s.links.known[index] = true
	return uint32(index), nil
}

func (s *Steerer) attach(index int, side bpfSide) error {
	device, err := netlink.LinkByIndex(index)
	if err != nil {
		return err
	}
	if kind := device.Attrs().EncapType; kind != "ether" && kind != "loopback" {
		return unsuitable("a peer's link is not Ethernet")
	}
	for _, hook := range []struct {
		name    string
		at      cilium.AttachType
		program *cilium.Program
	}{{"in", cilium.AttachTCXIngress, s.objects.AenvSteerIn}, {"out", cilium.AttachTCXEgress, s.objects.AenvSteerOut}} {
		if side == bpfSideGUEST {
			err = install(link.RawAttachProgramOptions{Target: index, Program: hook.program, Attach: hook.at}, "aenv_steer_"+hook.name)
		} else {
			err = s.hold(link.TCXOptions{Interface: index, Program: hook.program, Attach: hook.at}, fmt.Sprintf("link_%d_%s", index, hook.name))
		}
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("attach a tcx program to %s: %w", device.Attrs().Name, err)
		}
	}
	return nil
}

// install attaches a program to a guest's link, where it stays until the link
// goes. It takes the place of the one of that name that an earlier server left.
func install(options link.RawAttachProgramOptions, name string) error {
	attached, err := link.QueryPrograms(link.QueryOptions{Target: options.Target, Attach: options.Attach})
	if err != nil {
		return err
	}
	for _, found := range attached.Programs {
		program, err := cilium.NewProgramFromID(found.ID)
		if err != nil {
			return err
		}
		defer program.Close()
		if info, err := program.Info(); err == nil && info.Name == name {
			options.Anchor = link.ReplaceProgram(program)
		}
	}
	return link.RawAttachProgram(options)
}

// hold attaches a program to a client's link. With a pin it outlasts a crash, and
// so the resets of the dying sockets still reach the peers.
func (s *Steerer) hold(options link.TCXOptions, name string) error {
	s.links.held = slices.DeleteFunc(s.links.held, func(l link.Link) bool {
		info, err := l.Info()
		return err == nil && info.TCX() != nil && info.TCX().Ifindex == 0 && release(l) == nil // its device has gone
	})
	l, err := link.AttachTCX(options)
	if err != nil {
		return err
	}
	s.links.held = append(s.links.held, l)
	if s.pins == "" {
		return nil
	}
	return l.Pin(filepath.Join(s.pins, name))
}

func release(l link.Link) error { return errors.Join(l.Unpin(), l.Close()) }

// detachIfIdle takes the programs off clients' links, unless a flow is open.
func (s *Steerer) detachIfIdle() (err error) {
	s.links.Lock()
	defer s.links.Unlock()
	s.flows.Lock()
	open := len(s.flows.open)
	s.flows.Unlock()
	if open > 0 {
		return nil
	}
	for _, held := range s.links.held {
		err = errors.Join(err, release(held))
	}
	s.links.held, s.links.known = nil, nil
	return err
}
