package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
)

// ErrFull is returned by Attach when every address is in use.
var ErrFull = errors.New("no free sandbox address")

// scrubBatch is how many released addresses share one walk of the conntrack table.
const scrubBatch = 64

// addressPool hands out the address that has been free for longest. An address
// goes from in use to dirty, and is free again only once it has been scrubbed.
type addressPool struct {
	cidr netip.Prefix
	// scrub deletes the conntrack entries of the addresses that stale selects.
	scrub func(stale func(netip.Addr) bool) error

	scrubbing sync.Mutex // taken before mu, which is not held during a scrub
	mu        sync.Mutex
	free      []uint32
	dirty     []uint32
}

func newAddressPool(cidr netip.Prefix, scrub func(func(netip.Addr) bool) error) *addressPool {
	p := &addressPool{cidr: cidr, scrub: scrub}
	for addr := nodeAddr(cidr).Next(); cidr.Contains(addr.Next()); addr = addr.Next() {
		p.free = append(p.free, number(addr))
	}
	return p
}

// reserve marks addresses as in use.
func (p *addressPool) reserve(addrs []netip.Addr) {
	used := setOf(addrs)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = slices.DeleteFunc(p.free, func(n uint32) bool { return used[fromNumber(n)] })
}

func setOf(addrs []netip.Addr) map[netip.Addr]bool {
	set := make(map[netip.Addr]bool, len(addrs))
	for _, addr := range addrs {
		set[addr] = true
	}
	return set
}

func (p *addressPool) take() (netip.Addr, error) {
	if addr, ok := p.pop(); ok {
		return addr, nil
	}
	p.scrubbing.Lock()
	defer p.scrubbing.Unlock()
	for {
		scrubbed, err := p.scrubDirty()
		if err != nil {
			return netip.Addr{}, err
		}
		if addr, ok := p.pop(); ok {
			return addr, nil
		}
		if scrubbed == 0 {
			return netip.Addr{}, fmt.Errorf("%w in %s", ErrFull, p.cidr)
		}
	}
}

func (p *addressPool) pop() (netip.Addr, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.free) == 0 {
		return netip.Addr{}, false
	}
	addr := fromNumber(p.free[0])
	p.free = p.free[1:]
	return addr, true
}

// release takes back an address that nothing routes to any more.
func (p *addressPool) release(addr netip.Addr) error {
	p.mu.Lock()
	p.dirty = append(p.dirty, number(addr))
	due := len(p.dirty) >= scrubBatch
	p.mu.Unlock()
	if !due || !p.scrubbing.TryLock() {
		return nil
	}
	defer p.scrubbing.Unlock()
	_, err := p.scrubDirty()
	return err
}

// scrubDirty frees the dirty addresses and counts them. The caller holds p.scrubbing.
func (p *addressPool) scrubDirty() (int, error) {
	p.mu.Lock()
	batch := p.dirty // others only append
	p.mu.Unlock()
	if len(batch) == 0 {
		return 0, nil
	}
	stale := make(map[netip.Addr]bool, len(batch))
	for _, n := range batch {
		stale[fromNumber(n)] = true
	}
	if err := p.scrub(func(addr netip.Addr) bool { return stale[addr] }); err != nil {
		return 0, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free, p.dirty = append(p.free, batch...), p.dirty[len(batch):]
	return len(batch), nil
}

func number(addr netip.Addr) uint32 { return binary.BigEndian.Uint32(addr.AsSlice()) }

func fromNumber(n uint32) netip.Addr {
	return netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, n)))
}
