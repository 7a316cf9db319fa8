package uring

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Constants and layouts of include/uapi/linux/io_uring.h.
const (
	setupCQSize       = 1 << 3
	setupSubmitAll    = 1 << 7
	setupSQE128       = 1 << 10
	setupSingleIssuer = 1 << 12
	setupDeferTaskrun = 1 << 13

	enterGetEvents = 1 << 0
	enterExtArg    = 1 << 3

	registerMaxWorkers = 19

	offsetRings = 0
	offsetSQEs  = 0x10000000

	opAsyncCancel = 14
	opRead        = 22
	opCommand     = 46

	flagAsync = 1 << 4
)

// SQE is a request to the kernel, in the 128-byte form.
type SQE struct {
	opcode   uint8
	flags    uint8
	_        uint16
	fd       int32
	offset   uint64 // a command's operation is in the low half
	addr     uint64
	length   uint32
	_        uint32
	userData uint64
	_        uint64
	payload  [10]uint64
}

type cqe struct {
	userData uint64
	result   int32
	_        uint32
}

// waitArg is struct io_uring_getevents_arg.
type waitArg struct {
	_       [2]uint64
	timeout *unix.Timespec
}

type setupParams struct {
	sqEntries, cqEntries, flags uint32
	_                           [7]uint32
	sq                          struct {
		head, tail, _, _, _, _, array, _ uint32
		_                                uint64
	}
	cq struct {
		head, tail, _, _, _, cqes, _, _ uint32
		_                               uint64
	}
}

// Command asks the driver behind fd for an operation of its own. The payload,
// at most 80 bytes, is given as little-endian words.
func Command(fd int, op uint32, payload ...uint64) SQE {
	e := SQE{opcode: opCommand, fd: int32(fd), offset: uint64(op)}
	copy(e.payload[:len(payload)], payload)
	return e
}

// OnWorker makes the request run on a kernel worker thread, where it may block.
func (e SQE) OnWorker() SQE {
	e.flags |= flagAsync
	return e
}

// read fills p from fd. The request holds only p's address, so p must be on the
// heap, which does not move, and stay reachable until the request completes.
func read(fd int, p []byte) SQE {
	return SQE{opcode: opRead, fd: int32(fd), addr: uint64(uintptr(unsafe.Pointer(&p[0]))), length: uint32(len(p))}
}

func cancel(userData uint64) SQE {
	return SQE{opcode: opAsyncCancel, addr: userData}
}
