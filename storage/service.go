package storage

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"agentenv/pagecache"
	"agentenv/repo/cache"
	"agentenv/ublk"
)

// service is the storage process's side of the RPC. Its exported methods, and caller's, are the calls.
type service struct {
	ctx    context.Context // ends when the process is to exit
	stop   context.CancelFunc
	dirs   Dirs
	status Status
	fs     *pagecache.FS
	ublk   *ublk.Control // nil when disks go through FUSE
	layers *layerTable
	views  *viewTable
	peers  exchange

	takeover struct {
		sync.RWMutex
		generation int
	}

	mu      sync.Mutex
	vms     map[string]*attachment
	devices map[string]*device // those that have no disk yet
}

func (s *service) Status(_ Empty, reply *Status) error {
	*reply = s.status
	return nil
}

func (c *caller) Attach(args AttachArgs, reply *Paths) error {
	return c.serving(func() error {
		a, err := c.attach(args)
		if err != nil {
			return err
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.vms[args.VM], *reply = a, a.paths
		return nil
	})
}

func (s *service) find(vm string) (*attachment, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if a := s.vms[vm]; a != nil {
		return a, nil
	}
	return nil, fmt.Errorf("VM %s has no disk", vm)
}

func (c *caller) Capture(args CaptureArgs, diskChanged *bool) error {
	return c.serving(func() error {
		a, err := c.find(args.VM)
		if err == nil {
			*diskChanged, err = a.capture(args)
		}
		return err
	})
}

// Failure gives why a VM can never be captured again, or nothing.
func (s *service) Failure(vm string, why *string) error {
	a, err := s.find(vm)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if failure := errors.Join(a.broken, a.volume.Err()); failure != nil {
		*why = failure.Error()
	}
	return nil
}

func (s *service) Abort(vm string, _ *Empty) error {
	a, err := s.find(vm)
	if err != nil {
		return err
	}
	return a.abort()
}

func (c *caller) Detach(vm string, _ *Empty) error {
	return c.serving(func() error { return c.detach(vm) })
}

func (s *service) detach(vm string) error {
	if d := s.takeDevice(vm); d != nil {
		return d.Close()
	}
	s.mu.Lock()
	a := s.vms[vm]
	delete(s.vms, vm)
	s.mu.Unlock()
	if a == nil {
		return nil
	}
	return a.close()
}

func (s *service) Commit(args CommitArgs, reply *Committed) (err error) {
	*reply, err = s.layers.commit(s.ctx, args)
	return err
}

func (s *service) Import(args ImportArgs, reply *Stored) (err error) {
	*reply, err = s.layers.importImage(s.ctx, args)
	return err
}

func (s *service) Drop(name string, _ *Empty) error {
	return errors.Join(s.views.forget(name), s.layers.drop(name))
}

func (s *service) Staged(_ Empty, names *[]string) (err error) {
	*names, err = s.layers.staged()
	return err
}

func (s *service) CacheStats(_ Empty, reply *cache.Stats) error {
	*reply = s.layers.packed.cache.Stats()
	return nil
}

func (s *service) CachedBytes(names []string, reply *map[string]int64) error {
	*reply = s.layers.packed.cache.Kept(names)
	return nil
}

// Exit's reply may be lost to the exit.
func (s *service) Exit(_ Empty, _ *Empty) error {
	s.stop()
	return nil
}

func (s *service) detachAll() error {
	s.mu.Lock()
	vms := s.vms
	s.vms = map[string]*attachment{}
	s.mu.Unlock()
	var errs []error
	for _, a := range vms {
		errs = append(errs, a.close())
	}
	return errors.Join(errs...)
}
