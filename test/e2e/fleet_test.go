package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/repo/faulty"
	"agentenv/repo/repotest"
	"agentenv/snapshot"
)

// fleet is servers that share a repository and nothing else.
type fleet struct {
	t     *testing.T
	dir   string          // of a posix_fs repository
	store *repotest.Store // or an oss one
	repo  *repo.Repo      // reaches it past every node's faults
	nodes []*node
}

// node is a server of a fleet. In an oss one, it has a way to the store of its own.
type node struct {
	*server
	store *faulty.Proxy
}

func newOSSFleet(t *testing.T) *fleet {
	vmm := testenv.VMM(t)
	repotest.Warm()
	home := cloneSeed(t, vmm)
	store := repotest.New(t)
	return (&fleet{t: t, store: store, repo: store.Open(t)}).seed(home)
}

func newPosixFleet(t *testing.T, dir string) *fleet {
	home := cloneSeed(t, testenv.VMM(t))
	r, err := repo.Open(t.Context(), repo.Config{Dir: dir})
	must(t, err)
	return (&fleet{t: t, dir: dir, repo: r}).seed(home)
}

// seed moves a home's repository to the fleet's, and makes that home the first node's.
func (f *fleet) seed(home string) *fleet {
	own := filepath.Join(home, "repo")
	from, err := repo.Open(f.t.Context(), repo.Config{Dir: own})
	must(f.t, err)
	must(f.t, errors.Join(from.CopyTo(f.t.Context(), f.repo, repo.Kinds...), os.RemoveAll(own)))
	f.add(home)
	return f
}

func (f *fleet) add(home string) *node {
	n := &node{server: &server{t: f.t, vmm: testenv.VMM(f.t), home: home, args: []string{"--repo-dir", f.dir}}}
	if f.store != nil {
		way := f.store.Another(f.t)
		n.store, n.args = way.Proxy, way.Flags()
	}
	n.args = append(n.args, "--network", fmt.Sprintf("10.%d.0.0/16", 120+len(f.nodes)))
	f.nodes = append(f.nodes, n)
	f.t.Cleanup(func() { f.remove(n) })
	return n
}

// first starts the node that already has a base template.
func (f *fleet) first(args ...string) *node {
	f.t.Helper()
	return f.nodes[0].startWith(args...)
}

// another starts a node with an empty home.
func (f *fleet) another(args ...string) *node {
	f.t.Helper()
	home, err := os.MkdirTemp(scratch, "node")
	must(f.t, err)
	return f.add(home).startWith(args...)
}

func (n *node) startWith(args ...string) *node {
	n.t.Helper()
	n.args = append(n.args, args...)
	n.start()
	return n
}

// remove ends a node. The first goes last, and checks that the fleet leaves nothing.
func (f *fleet) remove(n *node) {
	defer func() {
		if n.cmd != nil {
			_ = n.signal(syscall.SIGTERM) // the test has failed already
		}
		if f.t.Failed() {
			f.t.Logf("a server's log:\n%s\nits storage process's:\n%s", n.read("server.log"), n.read("storage.log"))
		}
		if n == f.nodes[0] {
			n.halt()
		}
		must(f.t, os.RemoveAll(n.home))
	}()
	if n.store != nil {
		n.store.SetRule(nil)
	}
	if f.t.Failed() || n.cmd == nil {
		return
	}
	n.deleteEverything()
	if n == f.nodes[0] {
		eventually(f.t, func() error { return f.onlyBuiltIns(n) })
	}
	n.stop()
	equal(f.t, filesUnder(n.path("work")), nil)
	if n == f.nodes[0] {
		eventually(f.t, func() error {
			if left := takeInventory(f.t, n.server); len(left.processes) > 0 || slices.ContainsFunc(left.host, isSandboxLink) {
				return fmt.Errorf("the fleet has left %+v", left)
			}
			return nil
		})
	}
}

// onlyBuiltIns fails unless a collection leaves no more than each node's base and blanks.
func (f *fleet) onlyBuiltIns(n *node) error {
	n.collect()
	var usage snapshot.Usage
	n.call("GET", "/storage", nil, &usage)
	if usage.Held.Objects+usage.Garbage.Objects+usage.Kinds[repo.Images].Objects > 0 || len(f.names(repo.Templates)) != len(f.nodes) {
		return fmt.Errorf("the repository still has %+v", usage)
	}
	return nil
}

func (f *fleet) names(kind repo.Kind) (names []string) {
	entries, err := f.repo.List(context.Background(), kind, "")
	must(f.t, err)
	for _, e := range entries {
		names = append(names, e.Name)
	}
	return names
}

// stored is a durable snapshot.
type stored struct {
	name string
	snapshot.Manifest
}

func top(stack []string) string { return stack[len(stack)-1] }

// publish takes a snapshot, and waits until it is in the repository.
func (f *fleet) publish(b box, request object) stored {
	f.t.Helper()
	var reply struct {
		SnapshotID string
		Durable    bool
	}
	b.s.call("POST", b.Path()+"/snapshots", request, &reply)
	b.s.call("GET", "/snapshots/"+url.PathEscape(reply.SnapshotID)+"?waitDurable=900", nil, &reply)
	equal(f.t, reply.Durable, true)
	return stored{reply.SnapshotID, f.newestManifest()}
}

func (f *fleet) newestManifest() (newest snapshot.Manifest) {
	for _, name := range f.names(repo.Manifests) {
		var m snapshot.Manifest
		if data, err := f.repo.Read(f.t.Context(), repo.Manifests, name); err == nil && json.Unmarshal(data, &m) == nil && m.CreatedAt.After(newest.CreatedAt) {
			newest = m
		}
	}
	return newest
}

func (f *fleet) size(layers ...string) (total int64) {
	for _, name := range layers {
		entry, err := f.repo.Stat(f.t.Context(), repo.Layers, name)
		must(f.t, err)
		total += entry.Size
	}
	return total
}

func (s *server) from(template string) box {
	s.t.Helper()
	return s.create(object{"templateID": template})
}

func (s *server) collect() (c snapshot.Collection) {
	s.t.Helper()
	s.call("POST", "/storage/gc", object{}, &c)
	return c
}

// damaged lists the objects that the server finds wrong.
func (s *server) damaged() (objects []string) {
	s.t.Helper()
	var verified struct{ Damage []snapshot.Damage }
	s.call("POST", "/storage/verify", object{}, &verified)
	for _, d := range verified.Damage {
		objects = append(objects, d.Object)
	}
	return objects
}

// restartCold leaves the node with nothing cached, and its count of traffic at zero.
func (n *node) restartCold(args ...string) {
	n.t.Helper()
	n.stop()
	must(n.t, os.RemoveAll(n.path("cache")))
	n.startWith(args...).store.Reset()
}

// smallDisk mounts a filesystem that a test can fill, and returns how to resize it.
func smallDisk(t *testing.T, bytes int64) (dir string, resize func(bytes int64)) {
	dir = t.TempDir()
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", bytes)))
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir, func(bytes int64) { must(t, unix.Mount("", dir, "", unix.MS_REMOUNT, fmt.Sprint("size=", bytes))) }
}

// repeatedly calls fn in the background until stop, which says how often that was.
func repeatedly(t *testing.T, fn func() error) (stop func() int64) {
	var calls int64
	var err error
	stopping, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		for ; err == nil; calls++ {
			select {
			case <-stopping:
				return
			case <-t.Context().Done():
				return
			case <-time.After(20 * time.Millisecond):
				err = fn()
			}
		}
	}()
	return func() int64 {
		t.Helper()
		close(stopping)
		<-done
		must(t, err)
		return calls
	}
}

// bytesUnder is what the files take of their disk. It leaves out a file that goes as it looks.
func bytesUnder(dir string) (total int64) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			if info, err := entry.Info(); err == nil {
				total += info.Sys().(*syscall.Stat_t).Blocks * 512
			}
		}
		return nil
	})
	return total
}
