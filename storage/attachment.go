package storage

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"agentenv/internal/failpoint"
	"agentenv/internal/undo"
	"agentenv/layer"
)

// attachment is what the storage process holds for one VM.
type attachment struct {
	layers     *layerTable
	paths      Paths
	memory     *view
	memorySize int64
	volume     *layer.Volume
	abort      func() error // fails the disk's I/O from now on
	note       []byte

	mu     sync.Mutex
	broken error                  // why no further capture can be whole
	cuts   map[string]*layerEntry // those that the volume reads
	last   CaptureArgs
	undo   undo.Stack
}

func (s *service) attach(args AttachArgs) (_ *attachment, err error) {
	a := &attachment{layers: s.layers, memorySize: args.Memory.Size, note: args.Note, cuts: map[string]*layerEntry{}}
	defer a.undo.OnError(&err)
	views, err := s.views.acquireAll(args, &a.undo)
	if err != nil {
		return nil, err
	}
	memory, tools, disk := views[0], views[1], views[2]
	a.memory, a.paths.Memory, a.paths.Tools = memory, memory.path, tools.path
	a.undo.Do(func() {
		for _, e := range a.cuts {
			e.owner.Store(nil)
			a.layers.release(e)
		}
		clear(a.cuts)
	})
	if a.volume, err = layer.NewVolume(disk.stack, filepath.Join(s.dirs.heads(), args.VM), args.Quota); err != nil {
		return nil, err
	}
	a.undo.Push(a.volume.Close)
	if s.ublk != nil {
		return a, s.serveUblk(a, args.VM)
	}
	return a, s.serveFUSE(a, "disk-"+args.VM)
}

func (s *service) serveUblk(a *attachment, vm string) error {
	dev := s.takeDevice(vm)
	if dev == nil {
		return fmt.Errorf("VM %s has no device", vm)
	}
	dev.backend.volume.Store(a.volume)
	a.undo.Push(dev.Close)
	a.paths.Disk, a.paths.DiskIsDevice = dev.Path(), true
	a.abort = func() error { dev.Abort(); a.volume.Abort(); return nil }
	return nil
}

func (s *service) serveFUSE(a *attachment, name string) error {
	if err := s.fs.Disk(name, a.volume); err != nil {
		return err
	}
	a.paths.Disk = filepath.Join(s.dirs.fuse(), name)
	a.abort = sync.OnceValue(func() error {
		a.volume.Abort()
		return s.fs.Remove(name)
	})
	a.undo.Push(a.abort)
	return nil
}

// capture runs while the guest is frozen, so it only renames. It reports
// whether the disk had changed.
func (a *attachment) capture(args CaptureArgs) (changed bool, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.broken != nil {
		return false, a.broken
	}
	if args.Diff == "" {
		changed, err = a.cut(args.DiskLayer)
	} else {
		changed, err = a.cutWithPages(args)
	}
	if err != nil {
		return false, err
	}
	if a.last = args; !changed {
		a.last.DiskLayer = ""
	}
	failpoint.DiskCut.Pass()
	return changed, nil
}

func (a *attachment) cutWithPages(args CaptureArgs) (changed bool, err error) {
	staged := a.layers.pagesPath(args.MemoryLayer)
	if err := os.Rename(args.Diff, staged); err != nil {
		return false, err
	}
	if err = errors.Join(a.checkDiff(staged), failpoint.PagesTaken.Check()); err == nil {
		changed, err = a.cut(args.DiskLayer)
	}
	if err != nil {
		// The VMM has forgotten these pages, so they must go back for its next diff to join.
		if undoErr := os.Rename(staged, args.Diff); undoErr != nil {
			a.broken = fmt.Errorf("an earlier capture lost changed memory: %w", undoErr)
		}
		return false, errors.Join(err, a.broken)
	}
	return changed, nil
}

func (a *attachment) cut(name string) (changed bool, err error) {
	cut, err := a.volume.Cut(a.layers.cutPath(name))
	if cut == nil {
		return false, err
	}
	e := a.layers.hold(name)
	e.open.Lock()
	e.handle = cut
	e.open.Unlock()
	e.owner.Store(a)
	a.cuts[name] = e
	return true, nil
}

// absorb has the volume stop reading the cuts that a later one now holds, since they may be deleted.
func (a *attachment) absorb(into *layer.Handle, absorbed []Below) {
	var done []*layerEntry
	a.mu.Lock()
	for _, b := range absorbed {
		if e := a.cuts[b.Name]; e != nil {
			a.volume.Absorb(into, e.handle)
			delete(a.cuts, b.Name)
			done = append(done, e)
		}
	}
	a.mu.Unlock()
	for _, e := range done { // this waits for reads, which a capture must not
		e.owner.Store(nil)
		a.layers.release(e)
	}
}

func (a *attachment) checkDiff(path string) error {
	st, err := os.Lstat(path)
	if err == nil && (!st.Mode().IsRegular() || st.Size() != a.memorySize) {
		err = fmt.Errorf("the VMM's memory diff is not a regular file of %d bytes", a.memorySize)
	}
	return err
}

func (a *attachment) close() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.broken = errors.New("the disk is closed")
	return a.undo.Run()
}
