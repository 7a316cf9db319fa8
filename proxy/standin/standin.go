// Package standin gives the proxy sandboxes whose guests are native servers, for
// tests and measurements. Each has a real network slot, and a namespace where its VM would be.
package standin

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"agentenv/ebpf"
	"agentenv/internal/ident"
	"agentenv/internal/osthread"
	"agentenv/sandbox"
	"agentenv/sandbox/machine"
)

// Node is a proxy.Sandboxes. It is safe for concurrent use.
type Node struct {
	network *ebpf.Network

	mu        sync.Mutex
	sandboxes map[string]*Sandbox
}

// Sandbox is a running stand-in.
type Sandbox struct {
	sandbox.Record
	Slot *ebpf.Slot

	node    *Node
	guest   *os.File
	machine *machine.Machine
	stop    func()
}

// NewNode returns a node with no sandboxes.
func NewNode(network *ebpf.Network) *Node {
	return &Node{network: network, sandboxes: map[string]*Sandbox{}}
}

// Create makes a sandbox in which nothing listens yet.
func (n *Node) Create(options sandbox.Options) (_ *Sandbox, err error) {
	s := &Sandbox{node: n, Record: sandbox.Record{
		ID: ident.New(), Options: options, State: sandbox.Running, AccessToken: ident.New(), TrafficToken: ident.New(),
	}}
	if s.Slot, s.guest, err = n.network.AttachNative(); err != nil {
		return nil, err
	}
	s.machine, s.stop = machine.Native(s.Slot)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sandboxes[s.ID] = s
	return s, nil
}

// Host is the name by which the proxy knows a port.
func (s *Sandbox) Host(port uint16) string { return fmt.Sprintf("%d-%s.localhost", port, s.ID) }

// Listen listens on a port of the guest.
func (s *Sandbox) Listen(port uint16) (l *net.TCPListener, err error) {
	err = osthread.Run(func() error {
		if err := unix.Setns(int(s.guest.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		l, err = net.ListenTCP("tcp4", &net.TCPAddr{Port: int(port)})
		return err
	})
	return l, err
}

// Kill does what killing or pausing a sandbox does, in the same order. It may be called again.
func (s *Sandbox) Kill() error {
	s.node.mu.Lock()
	delete(s.node.sandboxes, s.ID)
	s.node.mu.Unlock()
	s.stop()
	return s.Slot.Close()
}

func (n *Node) find(id string) (*Sandbox, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if s := n.sandboxes[id]; s != nil {
		return s, nil
	}
	return nil, sandbox.ErrNotFound
}

// Get describes a sandbox.
func (n *Node) Get(id string) (sandbox.Info, error) {
	s, err := n.find(id)
	if err != nil {
		return sandbox.Info{}, err
	}
	return sandbox.Info{Record: s.Record}, nil
}

// List describes every sandbox.
func (n *Node) List() (infos []sandbox.Info) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range n.sandboxes {
		infos = append(infos, sandbox.Info{Record: s.Record})
	}
	return infos
}

// Serving returns a sandbox's machine.
func (n *Node) Serving(id string) (*machine.Machine, error) {
	s, err := n.find(id)
	if err != nil {
		return nil, err
	}
	return s.machine, nil
}

// ServingNow is Serving, with nil for an error.
func (n *Node) ServingNow(id string) *machine.Machine {
	vm, _ := n.Serving(id)
	return vm
}

// Wake fails, since a stand-in is never paused.
func (n *Node) Wake(string) (*machine.Machine, error) { return nil, errors.ErrUnsupported }
