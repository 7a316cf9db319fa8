package build

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strconv"
	"time"

	"agentenv/snapshot"
	"agentenv/template"
)

// job is a build at work.
type job struct {
	*Service
	*Build
	plan  Plan
	files map[string]*os.File // uploads, by hash

	disk      *snapshot.Snapshot // so far
	scope     scope
	fresh     bool // the cache is not to be used
	unadapted bool // disk lacks what E2B programs count on
}

func (j *job) run() (err error) {
	ctx, cancel := context.WithTimeoutCause(j.ctx, buildTimeout, fmt.Errorf("it took over %v", buildTimeout))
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

// finalDisk holds the disk that the template starts from.
func (j *job) finalDisk(ctx context.Context) (*snapshot.Snapshot, error) {
	disk := j.disk.Vary(func(m *snapshot.Manifest) { m.Shape, m.Defaults = j.Shape, j.scope.kept() })
	if !j.unadapted {
		return disk, nil
	}
	defer disk.Release()
	return j.Images.Adapt(ctx, disk, j.Name)
}

// finalize starts the disk with the template's own shape and defaults, and names the result.
func (j *job) finalize(ctx context.Context, startup template.Startup) error {
	j.logf("info", "Finalizing the template")
	disk, err := j.finalDisk(ctx)
	if err != nil {
		return err
	}
	defer disk.Release()
	snap, err := j.launch(ctx, disk, launch{Startup: startup, minFreeMB: j.MinFreeDiskMB, noLogin: j.plan.AsDocker, log: j.Build})
	if err != nil {
		return err
	}
	defer snap.Release()
	j.naming.Lock()
	defer j.naming.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	build := template.Build{BuildID: j.ID, Startup: startup, LastStep: j.disk.Disk[len(j.disk.Disk)-1], Unadapted: j.unadapted}
	if _, err := j.Catalog.Put(template.Ref{Name: j.Name, Tag: j.Tags[0]}, snap, build, j.Tags[1:]...); err != nil {
		return err
	}
	j.keep(nil)
	j.logf("info", "Built %s in %v", j.Name, time.Since(j.CreatedAt).Round(time.Millisecond))
	return nil
}
