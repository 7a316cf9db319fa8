package storage

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"log/slog"
	"net"
	"net/rpc"
	"os"
	"path/filepath"
	"strconv"

	"agentenv/internal/fsutil"
	"agentenv/internal/undo"
	"agentenv/pagecache"
	"agentenv/repo"
	"agentenv/repo/cache"
	"agentenv/ublk"
)

// listenerFD is the descriptor on which the storage process inherits its socket.
const listenerFD = 3

// Serve is the body of the storage process, which Start runs with args. It
// outlives the daemon that started it, and ends only when a client says so.
func Serve(args []string, registries func(Config) Registries) (err error) {
	var cfg Config
	if len(args) != 1 || json.Unmarshal([]byte(args[0]), &cfg) != nil {
		return errors.New("the storage process is started by `aenv serve`")
	}
	_ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0) // or ps calls it exe
	var teardown undo.Stack
	defer func() { err = errors.Join(err, teardown.Run()) }()

	lock, err := fsutil.Lock(cfg.Dirs.lock())
	if err != nil {
		return err
	}
	teardown.Push(lock.Close)
	if err := os.WriteFile(cfg.Dirs.pid(), []byte(strconv.Itoa(os.Getpid())), 0o600); err != nil {
		return err
	}
	listener, err := net.FileListener(os.NewFile(listenerFD, "socket"))
	if err != nil {
		return err
	}
	s, err := newService(cfg, registries(cfg), &teardown)
	if err != nil {
		return err
	}
	s.status.Protocol, s.status.PID, s.status.Settings = protocol, os.Getpid(), args[0]
	context.AfterFunc(s.ctx, func() { listener.Close() })
	for {
		conn, err := listener.Accept()
		if s.ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		server := rpc.NewServer()
		if err := server.RegisterName("Storage", &caller{service: s}); err != nil {
			return err
		}
		go server.ServeConn(conn) // ends with its client, or with the process
	}
}

func newService(cfg Config, registries Registries, teardown *undo.Stack) (*service, error) {
	dirs := cfg.Dirs
	cfg.Repo.Owner += " storage" // either process may be restarted while the other writes
	store, err := repo.Open(context.Background(), cfg.Repo)
	if err == nil {
		err = store.DiscardPartial(context.Background())
	}
	if err != nil {
		return nil, err
	}
	s := &service{dirs: dirs, vms: map[string]*attachment{}, devices: map[string]*device{}}
	s.ctx, s.stop = context.WithCancel(context.Background())
	cfg.Cache.Dir = cmp.Or(cfg.Cache.Dir, dirs.Cache())
	packed := &packedLayers{repo: store, registries: registries, cache: cache.New(cfg.Cache)}
	teardown.Push(packed.cache.Close)
	teardown.Do(s.peers.close)
	if err := s.chooseFrontend(cfg.Frontend); err != nil {
		return nil, err
	}
	if s.ublk != nil {
		teardown.Push(s.ublk.Close)
	}
	if s.fs, err = pagecache.Mount(dirs.fuse()); err != nil {
		return nil, err
	}
	teardown.Push(s.fs.Close)
	teardown.Push(s.detachAll)
	s.layers = &layerTable{ctx: s.ctx, dirs: dirs, packed: packed, entries: map[string]*layerEntry{}}
	s.views = &viewTable{layers: s.layers, fs: s.fs, views: map[viewKey]*view{}}
	teardown.Do(func() { s.stop(); s.views.prefetching.Wait() })
	return s, nil
}

func (s *service) chooseFrontend(want string) error {
	if want == FrontendFUSE {
		s.status = Status{Frontend: FrontendFUSE, Reason: "the disk setting asks for it"}
		return nil
	}
	owner := fnv.New64a()
	owner.Write([]byte(s.dirs))
	control, err := ublk.Open(owner.Sum64())
	if err != nil && want == FrontendUblk {
		return fmt.Errorf("the disk setting asks for ublk: %w", err)
	}
	if err != nil {
		s.status = Status{Frontend: FrontendFUSE, Reason: err.Error()}
		return nil //nolint:nilerr // the reason is reported with the status
	}
	if err := control.Sweep(); err != nil {
		slog.Warn("could not remove an earlier server's devices", "error", err)
	}
	s.ublk, s.status = control, Status{Frontend: FrontendUblk}
	return nil
}
