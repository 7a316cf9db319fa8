// Package driver speaks to the kernel's ublk driver, and owns its ABI
// (include/uapi/linux/ublk_cmd.h). It hides the differences between kernels from
// 6.8 on. Devices are always in user-copy mode: data moves by pread and pwrite,
// so a device has no buffers of its own. It takes no locks.
package driver

// SectorSize is the unit of offsets and lengths.
const SectorSize = 1 << sectorShift

const (
	sectorShift = 9
	pageShift   = 12
	pageSize    = 1 << pageShift
)

// Commands are encoded as ioctl numbers: direction, payload size, 'u', number.
const (
	controlRead  = 2<<30 | 32<<16 | 'u'<<8
	controlWrite = 3<<30 | 32<<16 | 'u'<<8
	queueWrite   = 3<<30 | 16<<16 | 'u'<<8

	cmdGetInfo     = controlRead | 0x02
	cmdAdd         = controlWrite | 0x04
	cmdDelete      = controlWrite | 0x05
	cmdStart       = controlWrite | 0x06
	cmdStop        = controlWrite | 0x07
	cmdSetParams   = controlWrite | 0x08
	cmdGetFeatures = controlRead | 0x13
	cmdDeleteAsync = controlRead | 0x14

	cmdFetch          = queueWrite | 0x20
	cmdCommitAndFetch = queueWrite | 0x21
)

const (
	featureIoctlEncode     = 1 << 6
	featureUserCopy        = 1 << 7
	featureNoPartitionScan = 1 << 18

	paramBasic   = 1 << 0
	paramDiscard = 1 << 1

	attrVolatileCache = 1 << 2

	anyDevice = 1<<32 - 1
	noQueue   = 1<<16 - 1

	// Each queue's descriptors have room for the greatest depth, 4096.
	descriptorSize   = 24
	descriptorStride = 4096 * descriptorSize

	// A request's data is at a file offset made of its queue and tag.
	dataBase       = 0x80000000
	dataTagShift   = 25
	dataQueueShift = 41
)

// Op is what a request asks for.
type Op uint8

// The operations of a disk without zones.
const (
	OpRead        Op = 0
	OpWrite       Op = 1
	OpFlush       Op = 2
	OpDiscard     Op = 3
	OpWriteZeroes Op = 5
)

// deviceInfo is struct ublksrv_ctrl_dev_info.
type deviceInfo struct {
	queues, depth uint16
	_             uint32
	maxTransfer   uint32
	id            uint32
	_             uint64
	features      uint64
	owner         uint64 // ublksrv_flags, which the driver only stores
	_             [3]uint64
}

// params is struct ublk_params as far as its discard member.
type params struct {
	length, types uint32

	attrs                                               uint32
	logicalShift, physicalShift, optimalShift, minShift uint8
	maxSectors                                          uint32
	_                                                   uint32
	sectors                                             uint64
	_                                                   uint64

	_                  uint32
	discardGranularity uint32
	maxDiscardSectors  uint32
	maxZeroSectors     uint32
	maxDiscardSegments uint16
	_                  uint16
}
