package images

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"

	"agentenv/envd/api"
	"agentenv/image"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
)

// converterVersion changes when the same image would become a different disk, so
// that layers converted before are not built upon.
const converterVersion = 1

// maxTarRatio bounds a layer's tar by the size of the disk. The guest finds one
// that is merely too large; this ends one that never fills the disk.
const maxTarRatio = 2

// DefaultUser runs the commands of an image that names no user, as on E2B.
const DefaultUser = "user"

var errNoRoom = fmt.Errorf("%w", image.ErrInvalid)

// convert returns a held snapshot of the image's disk, on its way to being durable.
func (l *Library) convert(c *Conversion) (snap *snapshot.Snapshot, err error) {
	defer func() {
		if err != nil && c.ctx.Err() != nil {
			err = fmt.Errorf("%s was not converted: %w", c.request.Name, context.Cause(c.ctx))
		}
	}()
	img, err := l.open(c.ctx, c.request)
	if err != nil {
		return nil, err
	}
	defer img.Close()
	c.update(func(s *Status) {
		s.Converter, s.Digest, s.User, s.Workdir = converterVersion, img.Digest, img.Config.User, img.Config.Workdir
		for _, layer := range img.Layers {
			s.Layers = append(s.Layers, Layer{Digest: layer.Digest, Size: layer.Size})
		}
	})
	if snap := l.unchanged(c); snap != nil {
		return snap, nil
	}
	if c.unclaim, err = l.Snapshots.Claim(c.ctx, snapshot.Key(fmt.Sprint(img.Digest, " ", c.request.DiskMB, " ", l.team))); err != nil {
		return nil, err
	}
	if snap := l.unchanged(c); snap != nil { // as another node has just made it
		return snap, nil
	}
	disk, err := l.layAll(c, img)
	if err != nil {
		return nil, err
	}
	defer disk.Release()
	configured := disk.Vary(func(m *snapshot.Manifest) {
		m.Defaults = snapshot.Defaults{Env: img.Config.Env, User: cmp.Or(img.Config.User, DefaultUser), Workdir: img.Config.Workdir}
	})
	defer configured.Release()
	return configured.Keep()
}

// unchanged holds the stored disk if it is already this image's, which saves waiting
// for a slot. One that streams is laid again, since its registry may no longer allow that.
func (l *Library) unchanged(c *Conversion) *snapshot.Snapshot {
	snap, stored, _ := l.hold(c.request.Name, c.request.DiskMB) // storing it finds a failure again
	if snap == nil || stored.Digest != c.Status().Digest || stored.Converter != converterVersion ||
		slices.ContainsFunc(stored.Layers, func(l Layer) bool { return l.Streamed }) {
		snap.Release()
		return nil
	}
	c.update(func(s *Status) {
		s.OwnLayers = stored.OwnLayers
		for i := range s.Layers {
			s.Layers[i].Done, s.Layers[i].Reused = s.Layers[i].Size, true
		}
	})
	return snap
}

func (l *Library) open(ctx context.Context, r Request) (*image.Image, error) {
	if r.Upload == "" {
		return l.Registries.Open(ctx, r.Name, l.credentials(r.Credentials))
	}
	path, err := l.uploads.Find(r.Upload)
	if err != nil {
		return nil, err
	}
	return image.OpenArchive(ctx, path, r.Name, l.Uploads.Scratch())
}

// layAll returns a transient snapshot of the whole disk.
func (l *Library) layAll(c *Conversion, img *image.Image) (*snapshot.Snapshot, error) {
	select {
	case l.slots <- struct{}{}:
		defer func() { <-l.slots }()
	case <-c.ctx.Done():
		return nil, c.ctx.Err()
	}
	lay := l.layTars
	if img.Overlaybd {
		lay = l.layOverlaybd
	}
	disk, err := lay(c, img)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.request.Name, err)
	}
	defer disk.Release()
	c.update(func(s *Status) { s.OwnLayers = len(disk.Disk) })
	return l.Adapt(c.ctx, disk, c.request.Name)
}

// layTars returns a transient snapshot of a new disk with the image's files.
func (l *Library) layTars(c *Conversion, img *image.Image) (*snapshot.Snapshot, error) {
	disk, err := l.emptyDisk(c.ctx, c.request.DiskMB)
	if err != nil {
		return nil, fmt.Errorf("make an empty disk: %w", err)
	}
	for i, layer := range img.Layers {
		var reused bool
		disk, reused, err = l.lay(c.ctx, disk, "apply "+layer.DiffID, func(vm *machine.Machine) error {
			tar, err := layer.Open(c.ctx, maxTarRatio*int64(c.request.DiskMB)<<20, func(done int64) {
				c.update(func(s *Status) { s.Layers[i].Done = done })
			})
			if err != nil {
				return err
			}
			defer tar.Close()
			files, err := filesIn(tar, layer.Digest)
			if err != nil {
				return err
			}
			return blame(vm.Send(c.ctx, api.RouteApply, files), files, "layer "+layer.Digest, c.request.DiskMB)
		})
		if err != nil {
			return nil, err
		}
		c.update(func(s *Status) { s.Layers[i].Done, s.Layers[i].Reused = layer.Size, reused })
	}
	return disk, nil
}

// Adapt returns a transient snapshot of disk under a cached layer that adds what E2B
// programs count on. Errors call it name. Its journal is not replayed, so it must
// have been unmounted or frozen when it was cut.
func (l *Library) Adapt(ctx context.Context, disk *snapshot.Snapshot, name string) (*snapshot.Snapshot, error) {
	adapted, _, err := l.lay(ctx, disk.Hold(), "adapt", func(vm *machine.Machine) error {
		return blame(vm.Send(ctx, api.RouteAdapt, nil), http.NoBody, name, disk.DiskMB)
	})
	return adapted, err
}

// blame words a guest's refusal as the fault of what it was given. Damage shows
// first as a tar that makes no sense, so the rest is read for the truer cause.
func blame(err error, rest io.Reader, what string, diskMB int) error {
	refusal, refused := errors.AsType[*machine.Refusal](err)
	switch {
	case !refused:
		return err
	case refusal.Code == http.StatusInsufficientStorage:
		return fmt.Errorf("%w: %s does not fit a disk of %d MiB; choose a larger diskSizeMB", errNoRoom, what, diskMB)
	case refusal.Code != http.StatusBadRequest:
		return fmt.Errorf("%s: %w", what, err)
	}
	if _, damage := io.Copy(io.Discard, rest); damage != nil {
		return damage
	}
	return fmt.Errorf("%w: %s: %w", image.ErrInvalid, what, err)
}

// lay adds the layer that write makes to below, which it releases. Each gets a
// machine of its own, so that no image's layer is shaped by what another's did to a guest.
func (l *Library) lay(ctx context.Context, below *snapshot.Snapshot, recipe string, write func(*machine.Machine) error) (*snapshot.Snapshot, bool, error) {
	defer below.Release()
	return l.Snapshots.Derive(ctx, below, snapshot.Step{
		Recipe: fmt.Sprintf("converter %d: %s", converterVersion, recipe),
		Team:   l.team,
		Make: func() (*snapshot.Snapshot, error) {
			vm, err := l.Runtime.Unmounted(ctx, below, api.Init{})
			if err != nil {
				return nil, err
			}
			defer vm.Stop()
			if err := write(vm); err != nil {
				return nil, err
			}
			return vm.Cut(ctx, machine.StayFrozen)
		},
	})
}

func (l *Library) emptyDisk(ctx context.Context, sizeMB int) (*snapshot.Snapshot, error) {
	id := fmt.Sprintf("converter %d: empty, %d MiB", converterVersion, sizeMB)
	disk, err := l.Runtime.ImportMade(ctx, id, sizeMB, func(use func(string) error) error {
		dir, err := os.MkdirTemp(l.Uploads.Scratch(), "disk")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		path := filepath.Join(dir, "ext4")
		if err := l.EmptyDisk(ctx, path, sizeMB); err != nil {
			return err
		}
		return use(path)
	})
	if err != nil {
		return nil, err
	}
	defer disk.Release()
	return disk.Vary(func(m *snapshot.Manifest) { m.Shape = l.Shape }), nil
}
