package storage

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/rpc"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"agentenv/internal/fsutil"
	"agentenv/internal/sock"
	"agentenv/internal/undo"
	"agentenv/pagecache"
	"agentenv/repo"
	"agentenv/repo/cache"
	"agentenv/vmm/jail"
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
}

// Start clears away what a crashed server left running, keeps what it had
// staged, and starts a storage process. The caller must be the only server on cfg.Dirs.
func Start(ctx context.Context, cfg Config) (_ *Client, err error) {
	var u undo.Stack
	defer u.OnError(&err)
	if err := os.MkdirAll(cfg.Dirs.run(), 0o700); err != nil {
		return nil, err
	}
	if err := clearPredecessor(ctx, cfg.Dirs); err != nil {
		return nil, err
	}
	c := &Client{
		dirs:   cfg.Dirs,
		space:  newSpace(cfg.Dirs),
		exited: make(chan struct{}),
	}
	if c.repo, err = repo.Open(ctx, cfg.Repo); err != nil {
		return nil, err
	}
	if err := c.repo.DiscardPartial(ctx); err != nil {
		return nil, err
	}
	if err := mountStaging(cfg.Dirs, cfg.StagingBytes); err != nil {
		return nil, err
	}
	u.Push(func() error { return unmountStaging(cfg.Dirs) })
	if err := c.spawn(ctx, cfg); err != nil {
		return nil, err
	}
	if err := c.call("Status", Empty{}, &c.status); err != nil {
		<-c.exited
		return nil, errors.Join(fmt.Errorf("the storage process did not start: %s", lastLine(cfg.Dirs.Log())), c.rpc.Close())
	}
	return c, nil
}

// clearPredecessor ends VMMs before the storage that they use, and that before its mount.
func clearPredecessor(ctx context.Context, dirs Dirs) error {
	if stagingMounted(dirs) {
		if err := jail.KillOrphans(dirs.staging(), nil); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if conn, err := sock.Dial(ctx, dirs.socket()); err == nil {
		defer conn.Close()
		rpc.NewClient(conn).Go("Storage.Exit", Empty{}, &Empty{}, nil)
	}
	for {
		lock, err := fsutil.Lock(dirs.lock())
		if err == nil {
			return errors.Join(lock.Close(), fsutil.Remove(dirs.socket()), pagecache.Clear(dirs.fuse()))
		}
		if !errors.Is(err, fsutil.ErrLocked) || ctx.Err() != nil {
			return fmt.Errorf("an earlier storage process has not exited: %w", err)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (c *Client) spawn(ctx context.Context, cfg Config) error {
	arg, err := json.Marshal(cfg)
	if err != nil {
		return err
	}
	listener, err := sock.Listen(cfg.Dirs.socket())
	if err != nil {
		return err
	}
	defer listener.Close()
	inherited, err := listener.File()
	if err != nil {
		return err
	}
	defer inherited.Close()
	log, err := os.OpenFile(cfg.Dirs.Log(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	conn, err := sock.Dial(ctx, cfg.Dirs.socket())
	if err != nil {
		return err
	}
	cmd := exec.Command(cfg.Command[0], slices.Concat(cfg.Command[1:], []string{string(arg)})...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = "/", log, log, []*os.File{inherited}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // out of reach of the terminal's Ctrl-C
	if err := cmd.Start(); err != nil {
		return errors.Join(err, conn.Close())
	}
	c.rpc, c.process = rpc.NewClient(conn), cmd.Process
	go func() {
		c.exitErr = cmd.Wait()
		close(c.exited)
	}()
	return nil
}

func lastLine(path string) []byte {
	log, _ := os.ReadFile(path) // without it the error is only less helpful
	log = bytes.TrimSpace(log)
	return log[bytes.LastIndexByte(log, '\n')+1:]
}

// Close ends the storage process and removes its mounts.
func (c *Client) Close() error {
	c.rpc.Go("Storage.Exit", Empty{}, &Empty{}, nil)
	select {
	case <-c.exited:
	case <-time.After(time.Minute):
		_ = c.process.Kill() // exitErr reports it
		<-c.exited
	}
	_ = c.rpc.Close() // its peer has gone
	var err error
	if c.exitErr != nil {
		err = fmt.Errorf("the storage process ended with %w; see %s", c.exitErr, c.dirs.Log())
	}
	return errors.Join(err, pagecache.Clear(c.dirs.fuse()), fsutil.Remove(c.dirs.socket()), unmountStaging(c.dirs))
}
