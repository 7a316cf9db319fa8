package driver

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"unsafe"

	"golang.org/x/sys/unix"

	"agentenv/internal/undo"
	"agentenv/ublk/internal/uring"
)

// Channel is the server's end of a device.
type Channel struct {
	fd      int
	release undo.Stack
}

// OpenChannel opens a device for serving. It fails with EBUSY while anyone else has.
func OpenChannel(id uint32) (*Channel, error) {
	path := fmt.Sprintf("/dev/ublkc%d", id)
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("open %s (a container needs the host's /dev): %w", path, err)
	} else if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	c := &Channel{fd: fd}
	c.release.Push(func() error { return unix.Close(fd) })
	return c, nil
}

// Close closes the channel. Its slots must no longer be in use.
func (c *Channel) Close() error { return c.release.Run() }

// Slots returns the slots of one queue.
func (c *Channel) Slots(queue, depth int) ([]Slot, error) {
	size := (depth*descriptorSize + pageSize - 1) &^ (pageSize - 1)
	m, err := unix.Mmap(c.fd, int64(queue)*descriptorStride, size, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map queue %d: %w", queue, err)
	}
	c.release.Push(func() error { return unix.Munmap(m) })
	slots := make([]Slot, depth)
	for tag := range slots {
		slots[tag] = Slot{int32(c.fd), uint16(queue), uint16(tag), (*[descriptorSize]byte)(m[tag*descriptorSize:])}
	}
	return slots, nil
}

// Slot is one tag of a queue, which carries one request at a time. All fetches
// and commits of a queue must come from one thread.
type Slot struct {
	fd         int32
	queue, tag uint16
	descriptor *[descriptorSize]byte // struct ublksrv_io_desc
}

// Request is what the kernel wants done, in bytes.
type Request struct {
	Op             Op
	Offset, Length int64
}

// Fetch asks for the slot's first request. It completes with 0 when there is one,
// and with an error when there will be no more.
func (s Slot) Fetch() uring.SQE { return s.command(cmdFetch, 0) }

// Commit answers the slot's request, with the bytes moved or a negated errno, and
// fetches the next.
func (s Slot) Commit(result int32) uring.SQE { return s.command(cmdCommitAndFetch, result) }

// command is struct ublksrv_io_cmd.
func (s Slot) command(op uint32, result int32) uring.SQE {
	return uring.Command(int(s.fd), op, uint64(s.queue)|uint64(s.tag)<<16|uint64(uint32(result))<<32)
}

// Request returns the request that was last fetched and is not yet answered.
func (s Slot) Request() Request {
	return Request{
		Op:     Op(s.descriptor[0]),
		Length: int64(binary.LittleEndian.Uint32(s.descriptor[4:])) * SectorSize,
		Offset: int64(binary.LittleEndian.Uint64(s.descriptor[8:])) * SectorSize,
	}
}

// Take copies the data of a write into p.
func (s Slot) Take(p []byte) error {
	return s.transfer(unix.SYS_PREAD64, unsafe.Pointer(unsafe.SliceData(p)), len(p), len(p))
}

// Give supplies p as the data of a read.
func (s Slot) Give(p []byte) error {
	return s.transfer(unix.SYS_PWRITE64, unsafe.Pointer(unsafe.SliceData(p)), len(p), len(p))
}

// GivePieces is Give for data that is not in one place. No piece may be empty.
func (s Slot) GivePieces(pieces [][]byte) error {
	if len(pieces) == 1 {
		return s.Give(pieces[0])
	}
	vectors, size := make([]unix.Iovec, 0, 64), 0
	for _, p := range pieces {
		vectors, size = append(vectors, unix.Iovec{Base: &p[0], Len: uint64(len(p))}), size+len(p)
	}
	return s.transfer(unix.SYS_PWRITEV, unsafe.Pointer(unsafe.SliceData(vectors)), len(vectors), size)
}

// transfer only copies memory, so the runtime need not be told. The kernel does not keep data.
func (s Slot) transfer(call uintptr, data unsafe.Pointer, count, size int) error {
	off := dataBase + uintptr(s.queue)<<dataQueueShift + uintptr(s.tag)<<dataTagShift
	n, _, errno := unix.RawSyscall6(call, uintptr(s.fd), uintptr(data), uintptr(count), off, 0, 0)
	switch {
	case errno != 0:
		return errno
	case int(n) != size:
		return io.ErrUnexpectedEOF
	}
	return nil
}

// SuppressPartitionScans must run on a thread before it fetches. Drivers with no
// flag for it leave a disk's partition table unread if the thread that serves it
// lacks CAP_SYS_ADMIN, so the thread gives that up.
func SuppressPartitionScans() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	if err := unix.Capget(&header, &caps[0]); err != nil {
		return fmt.Errorf("read capabilities: %w", err)
	}
	caps[0].Effective &^= 1 << unix.CAP_SYS_ADMIN
	if err := unix.Capset(&header, &caps[0]); err != nil {
		return fmt.Errorf("drop CAP_SYS_ADMIN: %w", err)
	}
	return nil
}
