package bench

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"agentenv/repo"
	"agentenv/snapshot"
	"agentenv/storage"
)

// watcher looks at a server's files from outside. One that goes as it looks is simply not counted.
type watcher struct {
	dirs     storage.Dirs
	template []storage.Layer

	seen                   map[string]bool // manifests, by path
	peak                   int64
	diskDepth, memoryDepth int
	latest                 snapshot.Manifest // of those in the repository
}

// stored adds up the repository's files, but for the node's notes of what it holds,
// and the template's layers with their traces.
func (w *watcher) stored() (total int64) {
	_ = filepath.WalkDir(w.dirs.Repo(), func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil //nolint:nilerr // it has gone
		}
		if kind := repo.Kind(entry.Name()); kind == repo.Nodes || kind == repo.Pins || kind == repo.Claims || kind == repo.Collectors {
			return fs.SkipDir
		}
		if info, err := entry.Info(); err == nil && !entry.IsDir() && !among(w.template, entry.Name()) {
			total += info.Size()
		}
		return nil
	})
	return total
}

// during keeps the findings up to date until work returns, and they may be read after that.
func (w *watcher) during(work func() error) error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	for ticks := time.Tick(20 * time.Millisecond); ; {
		select {
		case err := <-done:
			return err
		case <-ticks:
			w.peak = max(w.peak, w.stored())
			w.readManifests(w.dirs.Staged(), false)
			w.readManifests(filepath.Join(w.dirs.Repo(), string(repo.Manifests)), true)
		}
	}
}

func (w *watcher) readManifests(dir string, durable bool) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if w.seen[path] {
			continue
		}
		var m snapshot.Manifest
		if data, err := os.ReadFile(path); err != nil || json.Unmarshal(data, &m) != nil {
			continue
		}
		w.seen[path] = true
		w.diskDepth, w.memoryDepth = max(w.diskDepth, len(m.Disk)), max(w.memoryDepth, len(m.Memory))
		if durable && m.CreatedAt.After(w.latest.CreatedAt) {
			w.latest = m
		}
	}
}
