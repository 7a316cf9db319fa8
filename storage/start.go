package storage

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"agentenv/internal/fsutil"
	"agentenv/internal/sleep"
	"agentenv/pagecache"
	"agentenv/repo"
	"agentenv/repo/cache"
	"agentenv/vmm/jail"
)

const (
	// exitWait bounds the wait for an earlier storage process to go.
	exitWait = time.Minute
	// exitCheck is how often a storage process is looked at, since nothing tells of one that is stuck in its exit.
	exitCheck = 5 * time.Second
	// reviveWait is how long a call waits for a dead storage process's successor.
	reviveWait = 30 * time.Second
	// lastRevival is the longest wait between attempts to start one.
	lastRevival = 10 * time.Second
)

// Config describes a storage process.
type Config struct {
	Dirs         Dirs
	Repo         repo.Config
	Cache        cache.Config      // with no Dir, it is in Dirs
	Mirrors      map[string]string // of registries
	Frontend     string
	StagingBytes int64
	// Command runs Serve with the arguments that are added to it.
	Command []string `json:"-"`
	// Keep names the VMs of an earlier daemon that are to run on.
	Keep []string `json:"-"`
}

// Start takes over the storage process that an earlier daemon left, if it still serves a VM
// that is to be kept, and otherwise starts one. It ends all other VMs, and keeps what
// was staged. The caller must be the only server on cfg.Dirs.
func Start(ctx context.Context, cfg Config) (_ *Client, err error) {
	if err := os.MkdirAll(cfg.Dirs.run(), 0o700); err != nil {
		return nil, err
	}
	c := &Client{cfg: cfg, dirs: cfg.Dirs, space: newSpace(cfg.Dirs), supervised: make(chan struct{})}
	if c.repo, err = repo.Open(ctx, cfg.Repo); err != nil {
		return nil, err
	}
	if err := c.repo.DiscardPartial(ctx); err != nil {
		return nil, err
	}
	finishExit(cfg.Dirs)
	p, err := c.takeOver(ctx)
	if p == nil && err == nil {
		p, err = startAfresh(ctx, cfg)
	}
	if err != nil {
		return nil, err
	}
	c.process.Store(p)
	c.open, c.closing = context.WithCancel(context.Background())
	go c.supervise()
	return c, nil
}

func startAfresh(ctx context.Context, cfg Config) (*process, error) {
	// This comes first: one that lives, and only could not be reached, keeps its guests.
	if err := clearPredecessor(ctx, cfg.Dirs); err != nil {
		return nil, err
	}
	if stagingMounted(cfg.Dirs) {
		if err := jail.KillOrphans(cfg.Dirs.staging(), nil); err != nil {
			return nil, err
		}
	}
	if err := mountStaging(cfg.Dirs, cfg.StagingBytes); err != nil {
		return nil, err
	}
	p, err := spawn(ctx, cfg)
	if err == nil {
		return p, nil
	}
	return nil, errors.Join(err, unmountStaging(cfg.Dirs))
}

// clearPredecessor waits for an earlier storage process to go, and removes what only it could use.
func clearPredecessor(ctx context.Context, dirs Dirs) error {
	ctx, cancel := context.WithTimeout(ctx, exitWait)
	defer cancel()
	for {
		lock, err := fsutil.Lock(dirs.lock())
		if err == nil {
			return errors.Join(lock.Close(), pagecache.Clear(dirs.fuse()), os.RemoveAll(dirs.heads()))
		}
		if !errors.Is(err, fsutil.ErrLocked) || ctx.Err() != nil {
			return fmt.Errorf("an earlier storage process has not exited: %w", err)
		}
		finishExit(dirs)
		time.Sleep(10 * time.Millisecond)
	}
}

// supervise replaces the storage process whenever it dies, until Close.
func (c *Client) supervise() {
	defer close(c.supervised)
	for c.open.Err() == nil {
		p := c.process.Load()
		select {
		case <-p.alive.Done():
			slog.Error("the storage process has died, and the running sandboxes with it", "error", p.exitErr, "log", c.dirs.Log())
			_ = p.rpc.Close() // its peer has gone
			c.revive()
		case <-time.After(exitCheck):
			finishExit(c.dirs)
			continue
		case <-c.open.Done():
		}
		close(p.replaced)
	}
}

func (c *Client) revive() {
	for wait := 100 * time.Millisecond; ; wait = min(2*wait, lastRevival) {
		var p *process
		err := errors.Join(clearPredecessor(c.open, c.dirs), os.MkdirAll(c.dirs.heads(), 0o700))
		if err == nil {
			p, err = spawn(c.open, c.cfg)
		}
		if err == nil {
			c.succeed(p)
			slog.Info("a new storage process is serving")
			return
		}
		slog.Error("could not start a storage process, and will try again", "error", err)
		if !sleep.For(c.open, wait) {
			return
		}
	}
}

// Close ends the storage process and removes its mounts.
func (c *Client) Close() (err error) {
	c.closing()
	<-c.supervised
	if err = c.process.Load().stop(); err != nil {
		err = fmt.Errorf("the storage process ended with %w; see %s", err, c.dirs.Log())
	}
	return errors.Join(err, pagecache.Clear(c.dirs.fuse()), fsutil.Remove(c.dirs.socket()), fsutil.Remove(c.dirs.pid()), unmountStaging(c.dirs))
}
