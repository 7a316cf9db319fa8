package build

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"agentenv/image"
	"agentenv/snapshot"
	"agentenv/template"
	"agentenv/template/images"
)

// progressEvery is how often the log says how far a conversion has come.
const progressEvery = 5 * time.Second

// openBase sets the disk and the scope that the steps start from.
func (j *job) openBase(ctx context.Context) (template.Startup, error) {
	if j.plan.FromTemplate == "" {
		return template.Startup{}, j.openImage(ctx)
	}
	j.logf("info", "FROM TEMPLATE %s", j.plan.FromTemplate)
	disk, base, err := j.templateDisk(ctx, j.plan.FromTemplate, j.plan.AsDocker)
	if err == nil {
		j.disk, j.unadapted = disk, j.plan.AsDocker && base.Unadapted
		j.scope = newScope(disk.Defaults, disk.Defaults.User, disk.Defaults.Workdir)
	}
	return base.Startup, err
}

func (j *job) openImage(ctx context.Context) error {
	j.logf("info", "FROM %s", j.plan.FromImage)
	request := images.Request{Name: j.plan.FromImage, DiskMB: j.plan.DiskSizeMB, AnySize: j.plan.DiskSizeMB == 0, Credentials: j.plan.Registry}
	if request.DiskMB == 0 && j.MinFreeDiskMB > images.DefaultDiskMB/2 {
		request.DiskMB = min(images.MaxDiskMB, (j.MinFreeDiskMB/images.DefaultDiskMB+2)*images.DefaultDiskMB)
	}
	disk, stored, err := j.imageDisk(ctx, request, j.plan.AsDocker)
	if err != nil {
		return err
	}
	j.disk, j.unadapted, j.scope = disk, j.plan.AsDocker, newScope(disk.Defaults, stored.User, stored.Workdir)
	if j.plan.AsDocker {
		j.scope.user, j.scope.workdir = j.scope.baseUser, j.scope.baseWorkdir
	}
	return nil
}

// lowest holds the first n layers of snap's disk, or all if n is zero.
func lowest(snap *snapshot.Snapshot, n int) *snapshot.Snapshot {
	n = cmp.Or(n, len(snap.Disk))
	return snap.Vary(func(m *snapshot.Manifest) { m.Disk = m.Disk[:n:n] })
}

// templateDisk holds a template's disk: unadapted if that is wanted and it has
// one. It leaves out the top layer if it can, so that what is built on a template
// stays cached when that is rebuilt unchanged.
func (j *job) templateDisk(ctx context.Context, name string, unadapted bool) (*snapshot.Snapshot, template.Build, error) {
	ref, err := template.ParseRef(name)
	if err != nil {
		return nil, template.Build{}, err
	}
	entry, snap, err := j.Resolve(ctx, ref)
	if err != nil {
		return nil, template.Build{}, err
	}
	defer snap.Release()
	steps := slices.Index(snap.Disk, entry.LastStep) + 1 // zero if the top layer has absorbed it
	var disk *snapshot.Snapshot
	switch {
	case entry.Unadapted && unadapted:
		disk = lowest(snap, steps)
	case steps == 0 || entry.Startup != (template.Startup{}):
		disk, err = j.Runtime.DiskOf(ctx, snap)
	case entry.Unadapted:
		below := lowest(snap, steps)
		defer below.Release()
		disk, err = j.Images.Adapt(ctx, below, name) // which finds the template's own layer
	default:
		disk = lowest(snap, steps)
	}
	return disk, entry.Build, err
}

// imageDisk holds an image's disk, with or without the layer that adapts it.
func (j *job) imageDisk(ctx context.Context, r images.Request, unadapted bool) (*snapshot.Snapshot, images.Stored, error) {
	disk, stored, err := j.latestImage(ctx, r)
	if err != nil || !unadapted {
		return disk, stored, err
	}
	defer disk.Release()
	return lowest(disk, stored.OwnLayers), stored, nil
}

// latestImage follows the image's tag, and makes do with what is stored if its
// registry does not say where that points.
func (j *job) latestImage(ctx context.Context, r images.Request) (*snapshot.Snapshot, images.Stored, error) {
	stored, known, err := j.Images.Stored(r.Name, r.DiskMB)
	if err != nil {
		return nil, stored, err
	}
	r.Refresh = known && !stored.Uploaded && (j.plan.Pull == nil || *j.plan.Pull)
	disk, latest, err := j.awaitImage(ctx, r)
	answered := latest.Digest != "" || errors.Is(err, image.ErrInvalid) || errors.Is(err, image.ErrDenied) && r.Credentials != nil
	if err == nil || !r.Refresh || answered || ctx.Err() != nil {
		return disk, latest, err
	}
	j.logf("warn", "Using the image as it was stored at %s: %v", stored.CreatedAt.Format(time.RFC3339), err)
	r.Refresh = false
	return j.awaitImage(ctx, r)
}

func (j *job) awaitImage(ctx context.Context, r images.Request) (*snapshot.Snapshot, images.Stored, error) {
	conversion, err := j.Images.Begin(r)
	if err != nil {
		return nil, images.Stored{}, err
	}
	defer conversion.Release()
	for said := int64(0); ; {
		select {
		case <-conversion.Done():
		case <-ctx.Done():
		case <-time.After(progressEvery):
			if done, size := conversion.Status().Progress(); done != said {
				j.logf("info", "Converting the image: %.1f of %.1f MiB", float64(done)/(1<<20), float64(size)/(1<<20))
				said = done
			}
			continue
		}
		disk, err := conversion.Wait(ctx)
		return disk, conversion.Status().Stored, err
	}
}
