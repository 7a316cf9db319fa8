package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/ebpf"
	"agentenv/host/guest"
	"agentenv/internal/e2b"
	"agentenv/internal/fsutil"
	"agentenv/internal/undo"
	"agentenv/proxy"
	"agentenv/repo/cache"
	"agentenv/sandbox"
	"agentenv/sandbox/admission"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/team"
	"agentenv/template"
	"agentenv/template/build"
	"agentenv/template/images"
	"agentenv/template/uploads"
	"agentenv/vmm"
)

// node is a running server. Each step of its start adds the matching step of its stop.
type node struct {
	*settings
	teardown undo.Stack
	// leaving has teardown leave the guests running for the next server, with all that they use.
	leaving bool

	key, address string
	url, suffix  string // the API's, and that of sandboxes' host names
	certificate  *certificate
	listener     *net.TCPListener
	assets       guest.Assets
	records      *sandbox.Records
	storage      *storage.Client
	links        *ebpf.Network
	teams        *team.Registry
	snapshots    *snapshot.Store
	candidates   []candidate
	driver       vmm.Driver
	runtime      *machine.Runtime
	templates    *template.Catalog
	sandboxes    *sandbox.Manager
	uploads      *uploads.Store
	images       *images.Library
	builds       *build.Service
	gate         *admission.Controller
	membership   *membership   // nil if it stands alone
	memoryBytes  int64         // the host's
	loading      time.Duration // that openState took
	// squeeze takes back from guests all the memory that they can spare.
	squeeze func(context.Context)
}

func startNode(ctx context.Context, s *settings) (_ *node, err error) {
	n := &node{settings: s}
	defer n.teardown.OnError(&err)
	for _, step := range []func(context.Context) error{
		n.claimHome,
		n.bind, // early, since a port in use is the likeliest failure
		n.reachCluster,
		n.findGuest,
		n.findVMMs,
		n.openStorage,
		n.sharePeers,
		n.openNetwork,
		n.openTeams,
		n.openMember,
		n.openState,
		n.startReclaim,
		n.startAdmission,
		n.exportHoldings,
		n.adopt,
		n.chooseVMM,
		n.serve,
	} {
		if err := step(ctx); err != nil {
			return nil, err
		}
	}
	n.leaving = false
	return n, nil
}

func (n *node) stop() error { return n.teardown.Run() }

// unlessLeaving makes a step of teardown of one that running guests would not survive.
func (n *node) unlessLeaving(step func() error) {
	n.teardown.Push(func() error {
		if n.leaving {
			return nil
		}
		return step()
	})
}

func (n *node) client() *e2b.Client {
	client := e2b.NewClient(n.url, n.key)
	if n.certificate != nil {
		client.HTTP.Transport = ownTransport(n.address)
	}
	return client
}

func (n *node) claimHome(context.Context) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("the server needs root: run it with sudo")
	}
	if err := os.MkdirAll(n.home, 0o755); err != nil {
		return err
	}
	lock, err := fsutil.Lock(filepath.Join(n.home, "lock"))
	if errors.Is(err, fsutil.ErrLocked) {
		return fmt.Errorf("another server is using %s", n.home)
	}
	if err != nil {
		return err
	}
	n.teardown.Push(lock.Close)
	if err := markHome(n.home); err != nil {
		return err
	}
	if n.key, err = loadKey(n.home); err != nil {
		return err
	}
	if n.records, err = sandbox.OpenRecords(filepath.Join(n.home, "sandboxes.db")); err != nil {
		return err
	}
	n.teardown.Push(n.records.Close)
	return nil
}

func (n *node) bind(context.Context) (err error) {
	if n.certificate, err = n.openCertificate(); err != nil {
		return err
	}
	l, err := proxy.Listen(n.listen)
	if err != nil {
		return fmt.Errorf("%w; --listen chooses another address", err)
	}
	n.listener, n.address = l, l.Addr().String()
	n.url, n.suffix = n.names(n.address, n.certificate)
	n.teardown.Do(func() { l.Close() })
	path := addressPath(n.home)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	n.teardown.Push(func() error { return fsutil.Remove(path) })
	return fsutil.Replace(path, filepath.Dir(path), 0o600, fsutil.Bytes([]byte(n.url)))
}

func (n *node) findGuest(context.Context) error {
	envd, err := envdPath()
	if err == nil {
		n.assets, err = guest.Load(n.guestDir, envd)
	}
	if err != nil {
		return err
	}
	// A new shape may be booted long after a later setup has replaced these.
	dir := filepath.Join(n.home, "run", "boot")
	n.teardown.Push(func() error { return os.RemoveAll(dir) })
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755)); err != nil {
		return err
	}
	for _, path := range []*string{&n.assets.Kernel, &n.assets.Initramfs} {
		kept := filepath.Join(dir, filepath.Base(*path))
		if err := fsutil.LinkOrCopy(*path, kept); err != nil {
			return err
		}
		*path = kept
	}
	return nil
}

func (n *node) openStorage(ctx context.Context) error {
	running, err := n.records.RunningVMs()
	if err != nil {
		return err
	}
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return err
	}
	n.memoryBytes = int64(system.Totalram) * int64(system.Unit)
	n.storage, err = storage.Start(ctx, storage.Config{
		Dirs: storage.Dirs(n.home), Mirrors: n.mirrors, Frontend: n.disk, Keep: running,
		// The storage process may have to be started again after an upgrade has replaced the file.
		Command:      append([]string{"/proc/self/exe", storageCommandName}, n.log.flags()...),
		Repo:         n.repository.config(n.home, n.records.Node()),
		Cache:        cache.Config{Dir: n.cacheDir, Limit: int64(n.cacheMB) << 20},
		StagingBytes: cmp.Or(int64(n.stagingMB)<<20, n.memoryBytes/2),
	})
	if err != nil {
		return err
	}
	n.leaving = len(n.storage.Survivors()) > 0 // so a start that fails loses none
	n.unlessLeaving(n.storage.Close)
	if status := n.storage.Status(); status.Frontend == storage.FrontendUblk {
		slog.Info("disks are served by ublk")
	} else {
		slog.Info("disks are served by FUSE", "why", status.Reason)
	}
	return nil
}

func (n *node) openTeams(ctx context.Context) (err error) {
	if n.teams, err = team.Open(ctx, n.storage.Repo()); err == nil {
		n.teardown.Do(n.teams.Close)
	}
	return err
}

// openState has the sandboxes take their holds before the sweep lets go of the rest.
func (n *node) openState(context.Context) (err error) {
	defer func(start time.Time) { n.loading = time.Since(start) }(time.Now())
	n.snapshots, err = snapshot.Open(snapshot.Config{
		Repo: n.storage.Repo(), Layers: n.storage, Staged: n.storage.Dirs().Staged(), Node: n.records.Node(),
		Tokens: n.records, CollectEvery: n.gcInterval,
	})
	if err != nil {
		return err
	}
	n.unlessLeaving(n.snapshots.Close)
	n.runtime, n.templates = machine.New(n.storage, n.links, n.snapshots, n.pools, n.drivers()...), template.New(n.snapshots)
	n.teardown.Do(func() {
		if n.leaving {
			n.runtime.ClosePools()
		} else {
			n.runtime.Close()
		}
	})
	if n.sandboxes, err = sandbox.Open(n.records, n.snapshots, n.runtime, n.egress.rates, n.teams, n.membership.forSandboxes()); err != nil {
		return err
	}
	n.unlessLeaving(n.sandboxes.Close)
	n.teardown.Do(n.sandboxes.Quiesce)
	if err := n.runtime.Inherit(); err != nil {
		return err
	}
	if err := n.openBuilds(); err != nil {
		return err
	}
	return n.snapshots.Sweep()
}

func (n *node) adopt(context.Context) error { return n.sandboxes.Adopt() }
