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

	"agentenv/internal/undo"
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

// withVMs prepares count VMs for use to start, and then removes them.
func (b *bare) withVMs(count int, use func([]*bareVM) error) (err error) {
	var cleanup undo.Stack
	defer func() { err = errors.Join(err, cleanup.Run()) }()
	vms := make([]*bareVM, count)
	for i := range vms {
		if vms[i], err = b.prepare(i, &cleanup); err != nil {
			return err
		}
	}
	unix.Sync() // the copies' writeback is not the floor's work
	return use(vms)
}

// restore starts v, and records the time from its process's start to envd's answer.
func (b *bare) restore(ctx context.Context, v *bareVM, into samples, row string) error {
	if err := v.restore(ctx); err != nil {
		return err
	}
	into.add(row, time.Since(v.Born()))
	return v.init(ctx)
}

func (b *bare) lifecycle(ctx context.Context) error {
	return b.withVMs(2, func(vms []*bareVM) error {
		v := vms[0]
		return inTurn(
			func() error { return b.restore(ctx, v, b.samples, rowCreate) },
			func() error { return b.samples.time(rowCommand, func() error { return run(ctx, v.envd, "true") }) },
			func() error { return b.samples.time(rowSnapshot, func() error { return v.snapshot(ctx) }) },
			func() error { return os.Remove(v.diff) },
			func() error { return b.samples.time(rowPause, func() error { return v.pause(ctx) }) },
			func() error {
				v.stop()
				return b.restore(ctx, vms[1], b.samples, rowResume)
			},
		)
	})
}

func (b *bare) naiveLifecycle(ctx context.Context) error {
	return b.withVMs(1, func(vms []*bareVM) error {
		v := vms[0]
		if err := b.naive.time(rowCreate, func() error {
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

func (b *bare) dirtySnapshot(ctx context.Context) error {
	return b.withVMs(1, func(vms []*bareVM) error {
		v := vms[0]
		return inTurn(
			func() error { return b.restore(ctx, v, samples{}, "") },
			func() error { return run(ctx, v.envd, b.dirty()) },
			func() error { return b.samples.time(b.rowDirty(), func() error { return v.snapshot(ctx) }) },
		)
	})
}

// fork's floor is as many restores at once, with no capture.
func (b *bare) fork(ctx context.Context) error {
	return b.withVMs(b.Forks, func(vms []*bareVM) error {
		var restores errgroup.Group
		for _, v := range vms {
			restores.Go(func() error { return v.restore(ctx) })
		}
		if err := restores.Wait(); err != nil {
			return err
		}
		first := slices.MinFunc(vms, func(a, b *bareVM) int { return a.Born().Compare(b.Born()) })
		b.samples.add(b.rowFork(), time.Since(first.Born()))
		return nil
	})
}
