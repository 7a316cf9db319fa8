package bench

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/internal/fsutil"
	"agentenv/internal/undo"
	"agentenv/layer"
	"agentenv/storage"
	"agentenv/vmm"
)

// bare takes its turns on the VMM alone.
type bare struct {
	Config
	samples, naive samples

	saved               vmm.Saved
	staging             string
	memory, disk, tools string // the template, flattened
}

func newBare(cfg Config) (_ *bare, err error) {
	b := &bare{
		Config: cfg, samples: samples{}, naive: samples{}, staging: filepath.Join(cfg.Dir, "staging"),
		memory: filepath.Join(cfg.Dir, "memory"), disk: filepath.Join(cfg.Dir, "disk"), tools: filepath.Join(cfg.Dir, "tools"),
	}
	if b.saved, err = cfg.Snapshot.Saved(); err != nil {
		return nil, err
	}
	snap := cfg.Snapshot
	return b, inTurn(
		func() error { return os.MkdirAll(b.staging, 0o700) },
		func() error { return flatten(cfg.Repo, snap.Memory, snap.MemoryBytes(), b.memory) },
		func() error { return flatten(cfg.Repo, snap.Disk, storage.DiskSize, b.disk) },
		func() error { return flatten(cfg.Repo, snap.Tools, snap.ToolsBytes, b.tools) },
		func() error { return unix.Mount("aenv-floor", b.staging, "tmpfs", 0, "mode=700") },
	)
}

func (b *bare) close() error { return unix.Unmount(b.staging, unix.MNT_DETACH) }

// withVMs prepares count VMs for use to start, and then removes them. They share one
// copy of the disk, so only one of them may do more than answer.
func (b *bare) withVMs(count int, use func([]*bareVM) error) (err error) {
	var cleanup undo.Stack
	defer func() { err = errors.Join(err, cleanup.Run()) }()
	disk := b.disk + ".used"
	cleanup.Push(func() error { return fsutil.Remove(disk) })
	if err := copySparse(b.disk, disk); err != nil {
		return err
	}
	vms := make([]*bareVM, count)
	for i := range vms {
		if vms[i], err = b.prepare(i, disk, &cleanup); err != nil {
			return err
		}
	}
	unix.Sync() // the copy's writeback is not the floor's work
	return use(vms)
}

// restore starts v, and records the time from its process's start to envd's answer.
func (b *bare) restore(ctx context.Context, v *bareVM, into samples) error {
	if err := v.restore(ctx); err != nil {
		return err
	}
	into.add(floorRestore, time.Since(v.Timeline().Born))
	into.add(floorLoad, v.loaded.Sub(v.Timeline().Loading))
	return v.init(ctx)
}

func (b *bare) lifecycle(ctx context.Context) error {
	return b.withVMs(2, func(vms []*bareVM) error {
		v := vms[0]
		return inTurn(
			func() error { return b.restore(ctx, vms[1], b.samples) },
			func() error {
				vms[1].stop()
				return b.restore(ctx, v, b.samples)
			},
			func() error { return b.samples.time(rowCommand, func() error { return run(ctx, v.envd, "true") }) },
			func() error { return b.samples.time(rowSnapshot, func() error { return v.snapshot(ctx) }) },
			func() error { return os.Remove(v.diff) },
			func() error { return b.samples.time(rowPause, func() error { return v.pause(ctx) }) },
		)
	})
}

// boot is the floor of a start from an image: a kernel's boot, until envd has mounted its disk.
func (b *bare) boot(ctx context.Context) error {
	return b.withVMs(1, func(vms []*bareVM) error {
		v := vms[0]
		v.spec.Memory = b.memory + ".zeros"
		defer os.Remove(v.spec.Memory)
		if err := writeSparse(layer.NewStack(v.spec.MemoryBytes()), v.spec.Memory); err != nil {
			return err
		}
		if err := v.boot(ctx); err != nil {
			return err
		}
		b.samples.add(rowImage, time.Since(v.Timeline().Born))
		return nil
	})
}

func (b *bare) naiveLifecycle(ctx context.Context) error {
	return b.withVMs(1, func(vms []*bareVM) error {
		v := vms[0]
		if err := b.naive.time(floorRestore, func() error {
			return inTurn(func() error { return copySparse(b.disk, v.spec.Disk) }, func() error { return v.restore(ctx) })
		}); err != nil {
			return err
		}
		if err := b.naive.time(rowPause, func() error {
			if err := v.Freeze(ctx); err != nil {
				return err
			}
			_, err := v.SaveFull(ctx)
			return err
		}); err != nil {
			return err
		}
		// A snapshot is that, and a copy of the disk that the guest goes on writing.
		start := time.Now().Add(-b.naive[rowPause][len(b.naive[rowPause])-1])
		copied := v.spec.Disk + ".copy"
		err := errors.Join(copySparse(v.spec.Disk, copied), v.Thaw(ctx))
		b.naive.add(rowSnapshot, time.Since(start))
		return errors.Join(err, os.Remove(copied))
	})
}

// capture times a pause or a snapshot of a guest that has run a command.
func (b *bare) capture(row, command string, step func(*bareVM, context.Context) error) round {
	return func(ctx context.Context) error {
		return b.withVMs(1, func(vms []*bareVM) error {
			v := vms[0]
			return inTurn(
				func() error { return b.restore(ctx, v, samples{}) },
				func() error { return run(ctx, v.envd, command) },
				func() error {
					unix.Sync() // so that only memory is left to save
					return prime(2 * b.Snapshot.MemoryBytes())
				},
				func() error { return b.samples.time(row, func() error { return step(v, ctx) }) },
			)
		})
	}
}

// fork's floor is as many restores at once, with no capture.
func (b *bare) fork(count int) round {
	return func(ctx context.Context) error {
		return b.withVMs(count, func(vms []*bareVM) error {
			if err := prime(int64(count) * forkBytes); err != nil {
				return err
			}
			var restores errgroup.Group
			for _, v := range vms {
				restores.Go(func() error { return v.restore(ctx) })
			}
			if err := restores.Wait(); err != nil {
				return err
			}
			first := slices.MinFunc(vms, func(a, b *bareVM) int { return a.Timeline().Born.Compare(b.Timeline().Born) })
			b.samples.add(rowFork(count), time.Since(first.Timeline().Born))
			return nil
		})
	}
}
