package bench

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"agentenv/ebpf"
	"agentenv/ebpf/nettest"
	"agentenv/internal/osthread"
	"agentenv/internal/undo"
)

// pathRig is a path through four namespaces of its own, joined by veths:
//
//	guest ── sandbox ── node ── internet
//
// The guest is native, so a veth stands for the tap.
type pathRig struct {
	node     *nettest.Host
	network  *ebpf.Network // nil where nftables does the work
	listener net.Listener  // on the internet
	inGuest  func(func() error) error
}

const rigPatience = 10 * time.Second

// newPathRig calls furnish in the node's namespace. That returns a way to run in the guest's.
func newPathRig(cleanup *undo.Stack, furnish func(*pathRig) (inGuest func(func() error) error, err error)) (*pathRig, error) {
	r := new(pathRig)
	err := osthread.Run(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		if r.node, err = addRigHost("203.0.113.2/24", cleanup); err != nil {
			return err
		}
		r.listener, err = net.Listen("tcp4", netip.AddrPortFrom(r.internet(), 0).String())
		return err
	})
	if err != nil {
		return nil, err
	}
	cleanup.Push(r.listener.Close)
	return r, r.node.Do(func() (err error) {
		r.inGuest, err = furnish(r)
		return err
	})
}

// pathEnds is a connection through a rig.
type pathEnds struct{ guest, remote net.Conn }

// connect makes a connection that fails after patience.
func (r *pathRig) connect(patience time.Duration, cleanup *undo.Stack) (e pathEnds, err error) {
	err = r.inGuest(func() (err error) {
		e.guest, err = net.DialTimeout("tcp4", r.listener.Addr().String(), patience)
		return err
	})
	if err != nil {
		return e, err
	}
	cleanup.Push(e.guest.Close)
	if e.remote, err = r.listener.Accept(); err != nil {
		return e, err
	}
	cleanup.Push(e.remote.Close)
	deadline := time.Now().Add(patience)
	return e, errors.Join(e.guest.SetDeadline(deadline), e.remote.SetDeadline(deadline))
}

func (r *pathRig) internet() netip.Addr { return r.node.NodeAddr() }

// addRigHost makes a namespace behind the calling thread's.
func addRigHost(addr string, cleanup *undo.Stack) (*nettest.Host, error) {
	host, err := nettest.NewHost(netip.MustParsePrefix(addr))
	if err == nil {
		cleanup.Push(host.Close)
	}
	return host, err
}

// newTCXRig is a node of ours with count sandboxes, each with an allow list. The middle one is the guest's.
func newTCXRig(ctx context.Context, count int, cleanup *undo.Stack) (*pathRig, error) {
	return newPathRig(cleanup, func(r *pathRig) (_ func(func() error) error, err error) {
		if r.network, err = ebpf.Open(ebpf.Config{Resolvers: []netip.AddrPort{netip.AddrPortFrom(r.internet(), 53)}}); err != nil {
			return nil, err
		}
		cleanup.Push(r.network.Close)
		policy := ebpf.Policy{Allow: []netip.Prefix{netip.PrefixFrom(r.internet(), 32)}, Deny: []netip.Prefix{ebpf.Internet}}
		var guest *os.File
		for i := range count {
			var slot *ebpf.Slot
			if i == count/2 {
				slot, guest, err = r.network.AttachNative()
			} else {
				slot, err = r.network.Attach(0)
			}
			if err != nil {
				return nil, err
			}
			if err := errors.Join(slot.SetPolicy(policy), ctx.Err()); err != nil {
				return nil, err
			}
		}
		return func(do func() error) error {
			return osthread.Run(func() error {
				if err := unix.Setns(int(guest.Fd()), unix.CLONE_NEWNET); err != nil {
					return os.NewSyscallError("setns", err)
				}
				return do()
			})
		}, nil
	})
}

// newNATRig gives a guest a fixed address the usual way: its sandbox's namespace routes and masquerades, as the node does.
func newNATRig(cleanup *undo.Stack) (*pathRig, error) {
	return newPathRig(cleanup, func(*pathRig) (func(func() error) error, error) {
		sandbox, err := addRigHost("10.117.0.2/30", cleanup)
		if err != nil {
			return nil, err
		}
		var guest *nettest.Host
		err = errors.Join(becomeNAT(), sandbox.Do(func() (err error) {
			if guest, err = addRigHost("169.254.0.22/30", cleanup); err != nil {
				return err
			}
			return becomeNAT()
		}))
		return guest.Do, err
	})
}

// becomeNAT gives the calling thread's namespace the cheapest firewall that has state: its first rule accepts all that is measured.
func becomeNAT() error {
	var conn nftables.Conn
	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "nat"})
	add := func(c nftables.Chain, exprs ...expr.Any) {
		c.Table = table
		conn.AddRule(&nftables.Rule{Table: table, Chain: conn.AddChain(&c), Exprs: exprs})
	}
	add(nftables.Chain{Name: "postrouting", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource},
		&expr.Masq{})
	none := make([]byte, 4)
	add(nftables.Chain{Name: "forward", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter},
		&expr.Ct{Register: 1, Key: expr.CtKeySTATE},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: binaryutil.NativeEndian.PutUint32(expr.CtStateBitESTABLISHED), Xor: none},
		&expr.Cmp{Register: 1, Op: expr.CmpOpNeq, Data: none},
		&expr.Verdict{Kind: expr.VerdictAccept})
	return errors.Join(conn.Flush(), os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
}
