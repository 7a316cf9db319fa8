package boot

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log"
	"os"
	"strconv"
	"sync"
	"time"

	"agentenv/envd/api"
	"agentenv/internal/sleep"
)

const (
	// usualOrder has the kernel report blocks of 2 MiB and more, which a busy guest does not miss.
	usualOrder = 9
	orderPath  = "/sys/module/page_reporting/parameters/page_reporting_order"

	// The kernel makes a pass over its free lists every passTime, and reports a sixteenth of each.
	passTime = 2 * time.Second
	passes   = 18

	// worthDropping is the least that the caches must have grown by. Up to then they are
	// the template's, which cost the host nothing and make commands fast.
	worthDropping = 4 << 20

	// strayBlocks may stay unreported: the halves of a split block are, until another is freed.
	strayBlocks = 4
)

// memory is what Reclaim remembers.
type memory struct {
	sync.Mutex
	cached     int64 // in the template, or after the last drop
	ranges     int   // that the VMM can still discard
	order      int
	passesLeft int // of reporting below usualOrder
}

// Reclaim frees clean caches and has small pieces of free memory reported for a
// while. It does not compact: a page that is moved is no longer shared with the snapshot.
func (m *Machine) Reclaim(want api.Reclaim) (api.Reclaimed, error) {
	m.memory.Lock()
	defer m.memory.Unlock()
	before, err := readCaches()
	if err != nil {
		return api.Reclaimed{}, err
	}
	after := before
	if before.size >= m.memory.cached+worthDropping {
		if err := m.DropCaches(); err != nil {
			return api.Reclaimed{}, err
		}
		if after, err = readCaches(); err != nil {
			return api.Reclaimed{}, err
		}
		m.memory.cached = after.size - after.dirty
	}
	return api.Reclaimed{Dropped: max(0, before.size-after.size), Dirty: after.dirty}, m.reportFinely(want.Ranges)
}

func (m *Machine) reportFinely(ranges int) error {
	// Only a page that is freed under the new order starts the passes, so that comes first.
	if err := setOrder(0); err != nil {
		return err
	}
	if m.memory.passesLeft == 0 {
		go m.endFineReporting()
	}
	m.memory.passesLeft = passes
	drainErr := drainCPUs()
	free, err := readFreeBlocks()
	if err != nil {
		return errors.Join(err, setOrder(usualOrder))
	}
	m.memory.ranges, m.memory.order = ranges, free.finestOrder(ranges)
	return errors.Join(drainErr, setOrder(m.memory.order))
}

// keepToRanges raises the order if so much has since been freed in small pieces that the VMM would die of them.
func (m *memory) keepToRanges() error {
	free, err := readFreeBlocks()
	if order := free.finestOrder(m.ranges); err == nil && order > m.order {
		m.order, err = order, setOrder(order)
	}
	return err
}

// endFineReporting waits for the passes, or for the guest to go back to work.
func (m *Machine) endFineReporting() {
	for worked, over := readUserTime(), false; !over; {
		time.Sleep(passTime)
		earlier := worked
		worked = readUserTime()
		m.memory.Lock()
		m.memory.passesLeft--
		if over = m.memory.passesLeft == 0 || worked-earlier > passTime/4 || m.memory.keepToRanges() != nil; over {
			m.memory.passesLeft = 0
			if err := setOrder(usualOrder); err != nil {
				log.Printf("end the reporting of small blocks: %v", err)
			}
		}
		m.memory.Unlock()
	}
}

func setOrder(order int) error { return os.WriteFile(orderPath, []byte(strconv.Itoa(order)), 0) }

// drainCPUs has each CPU give up the free pages that it keeps at hand, which may be tens of
// MiB and are never reported. A refresh of the statistics takes it an eighth nearer its limit.
func drainCPUs() error {
	const limit = "vm/percpu_pagelist_high_fraction"
	was, err := os.ReadFile("/proc/sys/" + limit)
	if err != nil {
		return err
	}
	refresh, err := os.OpenFile("/proc/sys/vm/stat_refresh", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer refresh.Close()
	err = sysctl(limit, "1000000000")
	for i := 0; i < 40 && err == nil; i++ {
		_, err = refresh.WriteAt([]byte("1"), 0)
	}
	return cmp.Or(err, sysctl(limit, string(was)))
}

// Settle waits for the kernel to report its large free blocks, so that no guest restored
// from this one has that to do. What is cached by then is not worth dropping.
func (m *Machine) Settle(ctx context.Context) error {
	least, gained := -1, time.Now()
	for time.Since(gained) < 3*passTime {
		left, err := unreportedBlocks()
		if err != nil {
			return err
		}
		if left <= strayBlocks {
			break
		}
		if least < 0 || left < least {
			least, gained = left, time.Now()
		}
		if !sleep.For(ctx, passTime/8) {
			return ctx.Err()
		}
	}
	caches, err := readCaches()
	m.memory.Lock()
	defer m.memory.Unlock()
	m.memory.cached = caches.size
	return err
}

// unreportedBlocks counts those of usualOrder and above. The kernel marks the
// first page of a reported block with the flag that elsewhere means up to date.
func unreportedBlocks() (int, error) {
	const reported = 1<<10 | 1<<3 // KPF_BUDDY and KPF_UPTODATE
	free, err := readFreeBlocks()
	if err != nil {
		return 0, err
	}
	flags, err := os.Open("/proc/kpageflags")
	if err != nil {
		return 0, err
	}
	defer flags.Close()
	left, entry := free.from(usualOrder), make([]byte, 8)
	for page := int64(0); ; page += 1 << usualOrder {
		if _, err := flags.ReadAt(entry, 8*page); errors.Is(err, io.EOF) {
			return left, nil
		} else if err != nil {
			return 0, err
		}
		if binary.NativeEndian.Uint64(entry)&reported == reported {
			left--
		}
	}
}
