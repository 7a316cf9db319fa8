package build

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/url"
	"strings"

	"github.com/klauspost/compress/gzip"

	"agentenv/envd/api"
	"agentenv/snapshot"
	"agentenv/template/images"
)

// stepVersion changes when the same step would make a different layer.
const stepVersion = 1

// do carries out one step, which the log knows as title.
func (j *job) do(ctx context.Context, step Step, title string) (err error) {
	vars := variables{env: j.scope.current().Env, account: func(name string) string {
		value, failure := j.ask(ctx, name)
		err = errors.Join(err, failure)
		return value
	}}
	word := func(text string) string {
		expanded, failure := expand(text, vars)
		err = errors.Join(err, failure)
		return expanded
	}
	var act action
	switch step.Type {
	case "ENV", "ARG":
		into := map[string]map[string]string{"ENV": j.scope.env, "ARG": j.scope.args}[step.Type]
		for i := 0; i < len(step.Args); i += 2 {
			delete(j.scope.args, step.Args[i])
			if into[step.Args[i]] = word(step.Args[i+1]); err != nil {
				return fmt.Errorf("the value of %.100q: %w", step.Args[i], err)
			}
			if tooLarge := api.CheckEnv(j.scope.current().Env); tooLarge != nil {
				return fmt.Errorf("the environment %w", tooLarge)
			}
		}
	case "USER":
		act = j.setUser(word(step.Args[0]))
	case "WORKDIR":
		act = j.setWorkdir(word(step.Args[0]), vars)
	case "RUN":
		act = j.runCommand(step.Args[0], word(step.arg(1)))
	case "COPY":
		what := api.Copy{Source: step.Args[0], Dest: word(step.Args[1]), Owner: word(step.arg(2)), Mode: step.arg(3), KeepOwner: step.KeepOwner}
		if step.FilesHash != "" {
			act = j.copyUpload(what, step.FilesHash)
			break
		}
		source, failure := j.sourceDisk(ctx, step)
		if failure != nil {
			return failure
		}
		defer source.Release()
		j.keepSource(source)
		act = j.copyFrom(what, source)
	}
	if err != nil || act.perform == nil {
		j.logf("info", "%s", title)
		return err
	}
	return j.addLayer(ctx, title, act)
}

// action is the part of a step that needs a guest.
type action struct {
	// Together these are all that perform depends on, but for the disk.
	inputs   []any
	defaults snapshot.Defaults

	perform func(context.Context, *guest) error
}

func (j *job) addLayer(ctx context.Context, title string, act action) error {
	recipe, err := json.Marshal([]any{stepVersion, act.defaults, act.inputs})
	if err != nil {
		return err
	}
	disk, reused, err := j.Snapshots.Derive(ctx, j.disk, snapshot.Step{Recipe: string(recipe), Team: j.Catalog.Team, Fresh: j.fresh, Make: func() (*snapshot.Snapshot, error) {
		j.logf("info", "%s", title)
		g, err := j.startOn(ctx, j.disk, act.defaults)
		if err != nil {
			return nil, err
		}
		defer g.Stop()
		if err := act.perform(ctx, g); err != nil {
			return nil, err
		}
		return g.cut(ctx)
	}})
	if err != nil {
		return err
	}
	if reused {
		j.logf("info", "CACHED %s", title)
	}
	j.disk.Release()
	j.disk = disk
	return nil
}

func (j *job) startOn(ctx context.Context, disk *snapshot.Snapshot, defaults snapshot.Defaults) (*guest, error) {
	disk = disk.Vary(func(m *snapshot.Manifest) { m.Shape, m.Defaults = j.Shape, defaults })
	defer disk.Release()
	g, err := startGuest(ctx, j.Runtime, disk)
	if err == nil {
		g.envd.NoLogin = j.plan.AsDocker
	}
	return g, err
}

// ask returns a variable of the present user's account.
func (j *job) ask(ctx context.Context, name string) (string, error) {
	g, err := j.startOn(ctx, j.disk, snapshot.Defaults{User: j.scope.user})
	if err != nil {
		return "", err
	}
	defer g.Stop()
	ctx, cancel := g.WhileAlive(ctx)
	defer cancel()
	out, err := g.envd.Run(ctx, `printf '\n%s' "$`+name+`"`) // after whatever the profile prints
	return out[strings.LastIndexByte(out, '\n')+1:], err
}

func control(target string, defaults snapshot.Defaults) action {
	return action{[]any{target}, defaults, func(ctx context.Context, g *guest) error { return g.Send(ctx, target, nil) }}
}

func (j *job) setUser(name string) action {
	// Every guest knows root, adapting adds the default user, and the base's own is its business.
	if j.scope.user = cmp.Or(name, j.scope.baseUser); name == "" || name == "root" || name == images.DefaultUser && !j.unadapted {
		return action{}
	}
	return control(api.RouteUser+"?name="+url.QueryEscape(name), snapshot.Defaults{})
}

func (j *job) setWorkdir(dir string, vars variables) action {
	if j.scope.workdir = j.scope.within(cmp.Or(dir, j.scope.baseWorkdir), vars); dir == "" || j.scope.workdir == "/" {
		return action{}
	}
	return control(api.RouteWorkdir+"?path="+url.QueryEscape(j.scope.workdir), snapshot.Defaults{User: j.scope.user})
}

func (j *job) runCommand(command, user string) action {
	// A default user would be made if missing, but only as that can a user come with a group.
	defaults := j.scope.current()
	if strings.Contains(user, ":") {
		defaults.User, user = user, ""
	}
	return action{[]any{"RUN", command, user, j.plan.AsDocker}, defaults, func(ctx context.Context, g *guest) error {
		g.envd.User = user
		if err := g.run(ctx, command, j.Build); err != nil {
			return fmt.Errorf("failed to run command '%s': command failed: %w", clip(command), err)
		}
		return nil
	}}
}

// copying is a COPY of the tar that provide gives, which source identifies.
func (j *job) copying(what api.Copy, source any, provide func(ctx context.Context, use func(io.Reader) error) error) action {
	return action{[]any{"COPY", what, source}, snapshot.Defaults{User: j.scope.user, Workdir: j.scope.workdir}, func(ctx context.Context, g *guest) error {
		query, err := json.Marshal(what)
		if err == nil {
			err = provide(ctx, func(tar io.Reader) error {
				return g.Send(ctx, api.RouteCopy+"?copy="+url.QueryEscape(string(query)), tar)
			})
		}
		if err != nil {
			return fmt.Errorf("failed to copy %q to %q: %w", what.Source, what.Dest, err)
		}
		return nil
	}}
}

func (j *job) copyUpload(what api.Copy, hash string) action {
	return j.copying(what, hash, func(_ context.Context, use func(io.Reader) error) error {
		file := bufio.NewReader(io.NewSectionReader(j.files[hash], 0, math.MaxInt64))
		if magic, _ := file.Peek(2); !bytes.Equal(magic, []byte{0x1f, 0x8b}) {
			return use(file)
		}
		tar, err := gzip.NewReader(file)
		if err != nil {
			return err
		}
		return use(tar)
	})
}

// sourceDisk is unadapted if it can be, or a COPY would bring stand-ins along.
func (j *job) sourceDisk(ctx context.Context, step Step) (disk *snapshot.Snapshot, err error) {
	if step.From != "" {
		disk, _, err = j.templateDisk(ctx, step.From, true)
	} else {
		disk, _, err = j.imageDisk(ctx, images.Request{Name: step.FromImage}, true)
	}
	return disk, err
}

func (j *job) copyFrom(what api.Copy, source *snapshot.Snapshot) action {
	what.KeepOwner = true
	return j.copying(what, source.Disk[len(source.Disk)-1], func(ctx context.Context, use func(io.Reader) error) error {
		g, err := j.startOn(ctx, source, snapshot.Defaults{})
		if err != nil {
			return err
		}
		defer g.Stop()
		return g.Receive(ctx, api.RouteExport+"?path="+url.QueryEscape(what.Source), use)
	})
}
