package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"agentenv/image"
	"agentenv/snapshot"
	"agentenv/template"
	"agentenv/template/images"
)

// progressEvery is how often the log says how far a conversion has come.
const progressEvery = 5 * time.Second

// job is a build at work.
type job struct {
	*Service
	*Build
	plan  Plan
	files map[string]*os.File // uploads, by hash

	disk  *snapshot.Snapshot // so far
	scope scope
	fresh bool // the cache is not to be used
}

func (j *job) run() (err error) {
	ctx, cancel := context.WithTimeoutCause(j.Build.ctx, buildTimeout, fmt.Errorf("it took over %v", buildTimeout))
	defer cancel()
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		j.disk.Release()
	}()

	j.enter(stageBase)
	startup, err := j.openBase(ctx)
	if err != nil {
		return err
	}
	select {
	case j.slots <- struct{}{}:
		defer func() { <-j.slots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	j.fresh = j.plan.Force
	for i, step := range j.plan.Steps {
		j.enter(strconv.Itoa(i + 1))
		j.fresh = j.fresh || step.Force
		if err := j.do(ctx, step, fmt.Sprintf("[%d/%d] %s", i+1, len(j.plan.Steps), step)); err != nil {
			return err
		}
		j.keep(j.disk)
	}
	j.enter(stageFinalize)
	if j.plan.StartCmd != "" || j.plan.ReadyCmd != "" {
		startup = template.Startup{Start: cmp.Or(j.plan.StartCmd, startup.Start), Ready: j.plan.ReadyCmd}
	}
	return j.finalize(ctx, startup)
}

// openBase sets the disk and the scope that the steps start from.
func (j *job) openBase(ctx context.Context) (startup template.Startup, err error) {
	if j.plan.FromTemplate != "" {
		j.logf("info", "FROM TEMPLATE %s", j.plan.FromTemplate)
		if j.disk, startup, err = j.templateDisk(ctx, j.plan.FromTemplate); err == nil {
			j.scope = newScope(j.disk.Defaults, j.disk.Defaults.User, j.disk.Defaults.Workdir)
		}
		return startup, err
	}
	j.logf("info", "FROM %s", j.plan.FromImage)
	request := images.Request{Name: j.plan.FromImage, DiskMB: j.plan.DiskSizeMB, Credentials: j.plan.Registry}
	if request.DiskMB == 0 && j.MinFreeDiskMB > images.DefaultDiskMB/2 {
		request.DiskMB = min(images.MaxDiskMB, (j.MinFreeDiskMB/images.DefaultDiskMB+2)*images.DefaultDiskMB)
	}
	var stored images.Stored
	if j.disk, stored, err = j.imageDisk(ctx, request); err == nil {
		j.scope = newScope(j.disk.Defaults, stored.User, stored.Workdir)
	}
	return startup, err
}

func (j *job) templateDisk(ctx context.Context, name string) (*snapshot.Snapshot, template.Startup, error) {
	ref, err := template.ParseRef(name)
	if err != nil {
		return nil, template.Startup{}, err
	}
	entry, snap, err := j.Resolve(ctx, ref)
	if err != nil {
		return nil, template.Startup{}, err
	}
	defer snap.Release()
	if n := entry.StepLayers; n > 0 { // so that what is built on it stays cached when it is rebuilt unchanged
		return snap.Vary(func(m *snapshot.Manifest) { m.Disk = m.Disk[:n:n] }), entry.Startup, nil
	}
	disk, err := j.Runtime.DiskOf(ctx, snap)
	return disk, entry.Startup, err
}

// imageDisk follows the image's tag, and makes do with what is stored if its
// registry does not say where that points.
func (j *job) imageDisk(ctx context.Context, r images.Request) (*snapshot.Snapshot, images.Stored, error) {
	stored, known := j.Images.Stored(r.Name, r.DiskMB)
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

// finalize starts the disk with the template's own shape and defaults, and names the result.
func (j *job) finalize(ctx context.Context, startup template.Startup) error {
	j.logf("info", "Finalizing the template")
	disk := j.disk.Vary(func(m *snapshot.Manifest) { m.Shape, m.Defaults = j.Shape, j.scope.kept() })
	defer disk.Release()
	snap, err := j.launch(ctx, disk, launch{Startup: startup, minFreeMB: j.MinFreeDiskMB, log: j.Build})
	if err != nil {
		return err
	}
	defer snap.Release()
	j.naming.Lock()
	defer j.naming.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	build := template.Build{BuildID: j.ID, Startup: startup}
	if startup == (template.Startup{}) {
		build.StepLayers = len(disk.Disk)
	}
	if _, err := j.Catalog.Put(template.Ref{Name: j.Name, Tag: j.Tags[0]}, snap, build, j.Tags[1:]...); err != nil {
		return err
	}
	j.keep(nil)
	j.releaseID()
	j.logf("info", "Built %s in %v", j.Name, time.Since(j.CreatedAt).Round(time.Millisecond))
	return nil
}
