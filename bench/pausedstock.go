package bench

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/e2b"
	"agentenv/internal/ident"
	"agentenv/repo"
	"agentenv/sandbox"
	"agentenv/sandbox/lineage"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/template"
)

const (
	recordsFile = "sandboxes.db"
	// The guest that is paused has this in a file on its disk, and in one in its memory.
	pausedNote = "kept"
)

// stockHomes makes a home for each count. One guest is paused, and the other sandboxes are copies
// of it, each with a record, a manifest, a VMM state and layers of its own. Those layers are hard links.
func (cfg PausedConfig) stockHomes(ctx context.Context) (host Host, err error) {
	var original string
	for i, count := range cfg.counts() {
		fmt.Fprintf(cfg.Progress, "making %d paused sandboxes\n", count)
		has := 1
		if i > 0 {
			has = cfg.counts()[i-1]
			if err := cloneHome(cfg.home(has), cfg.home(count)); err != nil {
				return host, err
			}
		}
		err := cfg.withServer(ctx, count, func(s *Server) (err error) {
			if host = s.Host; original == "" {
				if original, err = pauseOne(ctx, s.Client); err != nil {
					return err
				}
			}
			return copyPaused(ctx, s, cfg.home(count), original, count-has)
		})
		if err != nil {
			return host, err
		}
	}
	return host, nil
}

// cloneHome needs a server that has stopped. A repository's files never change in place.
func cloneHome(from, to storage.Dirs) error {
	err := filepath.WalkDir(from.Repo(), func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		target := to.Repo() + strings.TrimPrefix(path, from.Repo())
		if entry.IsDir() {
			return os.MkdirAll(target, 0o700)
		}
		return os.Link(path, target)
	})
	if err != nil {
		return err
	}
	records, err := os.ReadFile(filepath.Join(string(from), recordsFile))
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(string(to), recordsFile), records, 0o600)
}

func pauseOne(ctx context.Context, client *e2b.Client) (id string, err error) {
	s, err := client.Create(ctx, map[string]any{"templateID": template.Base, "metadata": map[string]string{"run": "bench", "task": ident.New()}})
	if err != nil {
		return "", err
	}
	if _, err := client.Envd(s).Run(ctx, "echo "+pausedNote+" | tee note >/dev/shm/note && sync"); err != nil {
		return "", err
	}
	return s.ID, client.Call(ctx, http.MethodPost, s.Path()+"/pause", nil, nil)
}

// copyPaused leaves copies of a paused sandbox for the server's next start.
func copyPaused(ctx context.Context, s *Server, home storage.Dirs, id string, copies int) error {
	if err := s.Sandboxes.WaitDurable(ctx, id); err != nil {
		return err
	}
	info, err := s.Sandboxes.Get(id)
	if err != nil {
		return err
	}
	pause := s.Snapshots.Get(info.Snapshot)
	defer pause.Release()
	saved, badState := pause.Saved()
	shared, err := s.Layers(ctx, template.Base)
	if err := errors.Join(badState, err); err != nil {
		return err
	}
	c := copier{s.Snapshots, filepath.Join(home.Repo(), string(repo.Layers)), pause, saved.State, shared}
	records := make([]sandbox.Record, copies)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(32)
	for i := range records {
		group.Go(func() (err error) {
			r := info.Record
			r.ID, r.StartedAt = ident.New(), time.Now().UTC()
			r.Lineage = r.Lineage[:len(r.Lineage)-1].Then(lineage.Step{Node: r.ID, Kind: lineage.Created, ID: r.ID, CreatedAt: r.StartedAt})
			r.Pointer, err = c.copy(ctx)
			records[i] = r
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return s.Records.Import(records...)
}

// copier makes snapshots like a pause.
type copier struct {
	store  *snapshot.Store
	layers string // their directory
	pause  *snapshot.Snapshot
	state  []byte
	shared []storage.Layer // with the template
}

// copy never releases what it makes, so that it is still pinned when the server stops.
func (c copier) copy(ctx context.Context) (snapshot.Pointer, error) {
	if ctx.Err() != nil {
		return snapshot.Pointer{}, ctx.Err()
	}
	m := c.pause.Manifest
	m.ID, m.Disk, m.Memory = ident.New(), slices.Clone(m.Disk), slices.Clone(m.Memory)
	for _, stack := range [][]string{m.Disk, m.Memory} {
		for i, l := range c.store.Describe(stack) {
			if slices.ContainsFunc(c.shared, func(shared storage.Layer) bool { return shared.Name == l.Name }) {
				continue
			}
			stack[i] = ident.New() + filepath.Ext(l.Name)
			held, err := c.store.Adopt(snapshot.Manifest{Disk: []string{stack[i]}}, stack[i], func() (storage.Stored, error) {
				return l.Stored, os.Link(filepath.Join(c.layers, l.Name), filepath.Join(c.layers, stack[i]))
			})
			if err != nil {
				return snapshot.Pointer{}, err
			}
			defer held.Release()
		}
	}
	snap, err := c.store.Add(m, c.state)
	return snapshot.Pointer{Snapshot: m.ID}, errors.Join(err, snap.Durability.Wait(ctx))
}

// resumeNewest proves that a copy is a sandbox.
func resumeNewest(ctx context.Context, client *e2b.Client) error {
	var newest [1]e2b.Sandbox
	s := &newest[0]
	if err := client.Call(ctx, http.MethodGet, "/v2/sandboxes?limit=1", nil, &newest); err != nil {
		return err
	}
	if err := client.Call(ctx, http.MethodPost, "/v2"+s.Path()+"/connect", nil, s); err != nil {
		return err
	}
	said, err := client.Envd(*s).Run(ctx, "cat note /dev/shm/note")
	if err == nil && said != strings.Repeat(pausedNote+"\n", 2) {
		err = fmt.Errorf("a copy of the paused sandbox has %q in its files", said)
	}
	return errors.Join(err, client.Call(ctx, http.MethodDelete, s.Path(), nil, nil))
}
