package storage

import (
	"errors"
	"sync/atomic"

	"agentenv/layer"
	"agentenv/ublk"
)

var errNoVolume = errors.New("the device has no disk yet")

// lateVolume lets a block device be made before its disk is known. Until then all
// I/O fails: the kernel could keep any bytes that it was given, and show them to the guest.
type lateVolume struct {
	size   int64
	volume atomic.Pointer[layer.Volume]
}

var _ ublk.CachedReader = (*lateVolume)(nil)

func (l *lateVolume) Size() int64 { return l.size }

func (l *lateVolume) ReadAt(p []byte, off int64) (int, error) {
	if v := l.volume.Load(); v != nil {
		return v.ReadAt(p, off)
	}
	return 0, errNoVolume
}

func (l *lateVolume) PassCached(buf []byte, off int64, give func([][]byte) error) bool {
	v := l.volume.Load()
	return v != nil && v.PassCached(buf, off, give)
}

func (l *lateVolume) WriteAt(p []byte, off int64) (int, error) {
	if v := l.volume.Load(); v != nil {
		return v.WriteAt(p, off)
	}
	return 0, errNoVolume
}

func (l *lateVolume) Zero(off, n int64) error {
	if v := l.volume.Load(); v != nil {
		return v.Zero(off, n)
	}
	return errNoVolume
}

func (l *lateVolume) Err() error {
	if v := l.volume.Load(); v != nil {
		return v.Err()
	}
	return nil
}

// device is a block device that waits for a VM.
type device struct {
	*ublk.Device
	backend lateVolume
}

// DeviceArgs asks for a VM's block device.
type DeviceArgs struct {
	VM   string
	Size int64
}

// AddDevice makes the device that a later Attach gives a disk. Detach removes it.
func (c *caller) AddDevice(args DeviceArgs, path *string) error {
	return c.serving(func() (err error) {
		d := &device{backend: lateVolume{size: args.Size}}
		if d.Device, err = c.ublk.Add(&d.backend); err != nil {
			return err
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.devices[args.VM], *path = d, d.Path()
		return nil
	})
}

func (s *service) takeDevice(vm string) *device {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.devices[vm]
	delete(s.devices, vm)
	return d
}
