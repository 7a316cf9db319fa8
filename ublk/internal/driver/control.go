package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/internal/undo"
	"agentenv/ublk/internal/uring"
)

// ControlPath exists where the driver is loaded.
const ControlPath = "/dev/ublk-control"

const (
	classDir = "/sys/class/ublk-char"

	// Bytes in one discard or write of zeros. Older kernels count them in 32 bits.
	maxZero = 1 << 30

	// How soon a delete is interrupted, on kernels where it waits.
	deletePatience = 5 * time.Millisecond

	// ENOTSUPP, the kernel's internal code, which older drivers let out.
	errNotSupported = unix.Errno(524)
)

// Control creates and removes devices. Its methods may run at once, and one that
// blocks does not hold up the others.
type Control struct {
	fd       int
	loop     *uring.Loop
	features uint64
	release  undo.Stack
}

// Open opens the driver.
func Open() (_ *Control, err error) {
	c := &Control{}
	defer c.release.OnError(&err)
	c.fd, err = unix.Open(ControlPath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("this kernel has no ublk, or its module is not loaded (modprobe ublk_drv): %s: %w", ControlPath, err)
	} else if err != nil {
		return nil, fmt.Errorf("open %s: %w", ControlPath, err)
	}
	c.release.Push(func() error { return unix.Close(c.fd) })
	if c.loop, err = uring.Start(); err != nil {
		return nil, err
	}
	c.release.Push(c.loop.Close)
	if err := exchange(c, cmdGetFeatures, anyDevice, &c.features); err != nil {
		return nil, fmt.Errorf("ask for ublk's features (Linux 6.8 or later is needed): %w", err)
	}
	if c.features&featureUserCopy == 0 {
		return nil, errors.New("this kernel's ublk has no user-copy mode (Linux 6.8 or later is needed)")
	}
	return c, nil
}

// Close closes the driver. It leaves devices as they are.
func (c *Control) Close() error { return c.release.Run() }

// command is struct ublksrv_ctrl_cmd. It goes straight to a worker: the driver
// sends it there anyway, and some kernels copy it safely only when told at once.
func (c *Control) command(op, id uint32, addr, size uintptr, data uint64) uring.SQE {
	return uring.Command(c.fd, op, uint64(id)|noQueue<<32|uint64(size)<<48, uint64(addr), data).OnWorker()
}

// do repeats a command that was interrupted, which happens only before it has
// had any effect.
func (c *Control) do(e uring.SQE) error {
	for {
		if _, err := c.loop.Do(e, 0); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// exchange runs a command that reads or writes *arg.
func exchange[T any](c *Control, op, id uint32, arg *T) error {
	// Pinned, arg keeps its address until the kernel has finished with it.
	var pin runtime.Pinner
	pin.Pin(arg)
	defer pin.Unpin()
	return c.do(c.command(op, id, uintptr(unsafe.Pointer(arg)), unsafe.Sizeof(*arg), 0))
}

// Shape is how a device takes requests.
type Shape struct {
	Queues      int
	Depth       int // requests in flight on each queue
	MaxTransfer int // bytes in one read or write
}

// Add makes a device that has no disk yet. It may get fewer queues than it asks for.
func (c *Control) Add(owner uint64, want Shape) (id uint32, got Shape, err error) {
	info := deviceInfo{
		queues:      uint16(want.Queues),
		depth:       uint16(want.Depth),
		maxTransfer: uint32(want.MaxTransfer),
		id:          anyDevice,
		features:    featureIoctlEncode | featureUserCopy | c.features&featureNoPartitionScan,
		owner:       owner,
	}
	err = exchange(c, cmdAdd, anyDevice, &info)
	// Linux 6.8 holds even root to ublks_max, which starts at 64. Later kernels hold only
	// other users to it, so it is left alone unless it is in the way.
	if errors.Is(err, unix.EACCES) && raiseLimit() == nil {
		err = exchange(c, cmdAdd, anyDevice, &info)
	}
	if err != nil {
		return 0, Shape{}, explainAdd(err)
	}
	return info.id, Shape{Queues: int(info.queues), Depth: int(info.depth), MaxTransfer: int(info.maxTransfer)}, nil
}

const (
	limitPath   = "/sys/module/ublk_drv/parameters/ublks_max"
	raisedLimit = "65536" // as many sandboxes as a node has addresses for
)

func raiseLimit() error { return os.WriteFile(limitPath, []byte(raisedLimit), 0) }

func explainAdd(err error) error {
	switch {
	case errors.Is(err, unix.EACCES):
		return fmt.Errorf("the kernel's limit on devices is reached; raise %s: %w", limitPath, err)
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("this needs CAP_SYS_ADMIN: %w", err)
	}
	return err
}

// Start gives a device its disk, of size bytes. Every tag must have been fetched.
func (c *Control) Start(id uint32, shape Shape, size int64) error {
	p := params{
		length:             uint32(unsafe.Sizeof(params{})),
		types:              paramBasic | paramDiscard,
		attrs:              attrVolatileCache, // or the kernel answers flushes itself
		logicalShift:       sectorShift,
		physicalShift:      pageShift,
		optimalShift:       pageShift,
		minShift:           pageShift,
		maxSectors:         uint32(shape.MaxTransfer / SectorSize),
		sectors:            uint64(size / SectorSize),
		discardGranularity: pageSize,
		maxDiscardSectors:  maxZero / SectorSize,
		maxZeroSectors:     maxZero / SectorSize,
		maxDiscardSegments: 1,
	}
	if err := exchange(c, cmdSetParams, id, &p); err != nil {
		return fmt.Errorf("set parameters: %w", err)
	}
	return c.do(c.command(cmdStart, id, 0, 0, uint64(os.Getpid())))
}

// Stop writes back and removes a device's disk, if it has one, and then fails
// every fetch. Requests must be answered until it returns.
func (c *Control) Stop(id uint32) error { return c.do(c.command(cmdStop, id, 0, 0, 0)) }

// Delete removes a device; the kernel frees it when its last user closes it. Stop
// it first, or that slow step is done under a lock that all devices share.
func (c *Control) Delete(id uint32) error {
	err := c.do(c.command(cmdDeleteAsync, id, 0, 0, 0))
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, errNotSupported) {
		return c.deleteAndInterrupt(id)
	}
	return err
}

// deleteAndInterrupt uses the only delete that 6.8 has, which goes on to wait for
// the device's last user. EINTR comes from that wait, so it means success; a
// second try could hit a new device with the same number.
func (c *Control) deleteAndInterrupt(id uint32) error {
	for {
		_, err := c.loop.Do(c.command(cmdDelete, id, 0, 0, 0), deletePatience)
		if errors.Is(err, unix.EINTR) {
			return nil
		} else if !errors.Is(err, unix.ECANCELED) {
			return err
		}
	}
}

// Owner returns the tag a device was added with, or ENODEV.
func (c *Control) Owner(id uint32) (uint64, error) {
	var info deviceInfo
	err := exchange(c, cmdGetInfo, id, &info)
	return info.owner, err
}

// List returns every device on the machine.
func List() ([]uint32, error) {
	entries, err := os.ReadDir(classDir)
	if err != nil {
		return nil, err
	}
	var ids []uint32
	for _, e := range entries {
		if id, err := strconv.ParseUint(strings.TrimPrefix(e.Name(), "ublkc"), 10, 32); err == nil {
			ids = append(ids, uint32(id))
		}
	}
	return ids, nil
}

// Exists reports whether List would return id.
func Exists(id uint32) bool {
	return unix.Access(fmt.Sprintf("%s/ublkc%d", classDir, id), unix.F_OK) == nil
}

// DiskPath names the block device of a started device.
func DiskPath(id uint32) string { return fmt.Sprintf("/dev/ublkb%d", id) }
