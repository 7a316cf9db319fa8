package storage

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	"agentenv/vmm/jail"
)

// protocol is the version of the calls. A daemon takes over a storage process of an earlier
// release, so it must go on speaking every released one.
const protocol = 1

// Survivor is a VM that an earlier daemon left running, as the storage process remembers it.
type Survivor struct {
	VM string
	Paths
	// Note is that of its Attach.
	Note []byte
	// Last is its latest capture that succeeded, without the layers that this did not make.
	Last CaptureArgs
}

// Takeover is the reply to a daemon that takes a storage process over.
type Takeover struct {
	Survivors []Survivor
	Others    []string // VMs whose disks have been failed, and are to be detached
}

// caller is the service as one connection has it.
type caller struct {
	*service
	generation int
}

var errRetired = errors.New("another daemon has taken the storage process over")

// serving keeps a takeover from overlapping a change to a VM, and a dead daemon's last calls from following it.
func (c *caller) serving(change func() error) error {
	c.takeover.RLock()
	defer c.takeover.RUnlock()
	if c.generation != c.takeover.generation {
		return errRetired
	}
	return change()
}

// TakeOver makes the caller the only daemon that can change VMs, and fails the disks of those that it does not keep.
func (c *caller) TakeOver(keep []string, reply *Takeover) error {
	c.takeover.Lock()
	defer c.takeover.Unlock()
	c.takeover.generation++
	c.generation = c.takeover.generation
	c.mu.Lock()
	vms := maps.Clone(c.vms)
	reply.Others = slices.Collect(maps.Keys(c.devices))
	c.mu.Unlock()
	for _, vm := range keep {
		if a := vms[vm]; a != nil {
			a.mu.Lock()
			reply.Survivors = append(reply.Survivors, Survivor{vm, a.paths, a.note, a.last})
			a.mu.Unlock()
			delete(vms, vm)
		}
	}
	for vm, a := range vms {
		if err := a.abort(); err != nil {
			slog.Warn("could not fail an orphan's disk", "vm", vm, "error", err)
		}
		reply.Others = append(reply.Others, vm)
	}
	return nil
}

// takeOver returns the running storage process if it has a VM to keep. Any other it asks to exit,
// so that the next is of this release and has these settings.
func (c *Client) takeOver(ctx context.Context) (*process, error) {
	ctx, cancel := context.WithTimeout(ctx, exitWait)
	defer cancel()
	p, err := rejoin(ctx, c.dirs)
	if err != nil {
		return nil, fmt.Errorf("an earlier storage process does not answer: %w", err)
	}
	if p == nil {
		return nil, nil
	}
	if p.status.Protocol > protocol && len(c.cfg.Keep) > 0 {
		return nil, errors.New("the running sandboxes were started by a later release: start that one, and stop it with SIGTERM first")
	}
	var found Takeover
	if err := p.call("TakeOver", c.cfg.Keep, &found); errors.Is(err, ErrDied) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	c.survivors, c.inherited = found.Survivors, p
	if err := c.clearOthers(p, found.Others); err != nil && !errors.Is(err, ErrDied) {
		return nil, err
	}
	if len(c.survivors) == 0 {
		_ = p.stop() // how it ended is no matter of this daemon's
		return nil, nil
	}
	if settings, _ := json.Marshal(c.cfg); string(settings) != p.status.Settings {
		slog.Warn("the storage process runs on with its earlier settings, until the server is next stopped with SIGTERM", "settings", p.status.Settings)
	}
	return p, nil
}

// clearOthers ends VMMs before the storage that they use.
func (c *Client) clearOthers(p *process, vms []string) error {
	kept := map[string]bool{}
	for _, s := range c.survivors {
		kept[s.VM] = true
	}
	if err := jail.KillOrphans(c.dirs.staging(), func(dir string) bool { return kept[filepath.Base(dir)] }); err != nil {
		return err
	}
	dirs, err := os.ReadDir(c.dirs.vms())
	for _, dir := range dirs {
		if !kept[dir.Name()] {
			err = errors.Join(err, os.RemoveAll(filepath.Join(c.dirs.vms(), dir.Name())))
		}
	}
	var detaching errgroup.Group
	detaching.SetLimit(64) // removing a device is mostly waiting for the kernel
	for _, vm := range vms {
		detaching.Go(func() error { return p.call("Detach", vm, &Empty{}) })
	}
	return errors.Join(err, detaching.Wait())
}

// Survivors are the VMs of Config.Keep that still have their storage. Each must be given to Reattach.
func (c *Client) Survivors() []Survivor { return c.survivors }

// Reattach is NewAttachment and Attach for a survivor. Even after an error the attachment must be closed.
func (c *Client) Reattach(s Survivor) (*Attachment, error) {
	a := c.newAttachment(c.inherited, s.VM)
	if a.Lost() { // its device's name may be another's by now
		return a, ErrDied
	}
	if a.Paths = s.Paths; !s.DiskIsDevice {
		return a, nil
	}
	return a, a.openDevice(s.Disk)
}

// Evict ends the VMM of a survivor that is not to run on.
func (a *Attachment) Evict() error {
	return errors.Join(a.Abort(), jail.KillOrphans(a.client.dirs.staging(), func(dir string) bool { return filepath.Base(dir) != a.vm }))
}
