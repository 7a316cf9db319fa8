package storage

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/rpc"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/fsutil"
	"agentenv/internal/sock"
	"agentenv/pagecache"
	"agentenv/repo"
)

// ErrDied means that the storage process has ended. Its VMs' disks and memory went with it.
var ErrDied = errors.New("the node's storage process died")

// process is the daemon's connection to one run of the storage process.
type process struct {
	rpc    *rpc.Client
	status Status
	handle *os.Process

	alive   context.Context // ends once it has exited
	exitErr error           // set before that
	// replaced is closed once it has a successor, or never will.
	replaced chan struct{}
}

func (p *process) call(method string, args, reply any) error {
	err := p.rpc.Call("Storage."+method, args, reply)
	if err == nil {
		return nil
	}
	if !errors.As(err, new(rpc.ServerError)) {
		err = fmt.Errorf("%w: %w", ErrDied, err)
	} else if before, after, found := strings.Cut(err.Error(), repo.ErrUnavailable.Error()); found { // only its text has crossed
		err = fmt.Errorf("%s%w%s", before, repo.ErrUnavailable, after)
	}
	return fmt.Errorf("storage: %w", err)
}

// watch has wait, which returns when the process has exited, end alive.
func (p *process) watch(handle *os.Process, wait func() error) {
	alive, end := context.WithCancel(context.Background())
	p.handle, p.alive, p.replaced = handle, alive, make(chan struct{})
	go func() {
		defer end()
		p.exitErr = wait()
	}()
}

// spawn starts a storage process. No other may be running on cfg.Dirs.
func spawn(ctx context.Context, cfg Config) (*process, error) {
	arg, err := json.Marshal(cfg)
	if err != nil {
		return nil, err
	}
	if err := fsutil.Remove(cfg.Dirs.socket()); err != nil {
		return nil, err
	}
	listener, err := sock.Listen(cfg.Dirs.socket())
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	inherited, err := listener.File()
	if err != nil {
		return nil, err
	}
	defer inherited.Close()
	log, err := os.OpenFile(cfg.Dirs.Log(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	conn, err := sock.Dial(ctx, cfg.Dirs.socket())
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(cfg.Command[0], slices.Concat(cfg.Command[1:], []string{string(arg)})...)
	cmd.Args[0] = os.Args[0]
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = "/", log, log, []*os.File{inherited}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // out of reach of the terminal's Ctrl-C
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	// With these open, a process that failed to start would leave the call below waiting.
	_, _ = inherited.Close(), listener.Close()
	p := &process{rpc: rpc.NewClient(conn)}
	p.watch(cmd.Process, cmd.Wait)
	if err := p.call("Status", Empty{}, &p.status); err != nil {
		<-p.alive.Done()
		return nil, errors.Join(fmt.Errorf("the storage process did not start: %s", lastLine(cfg.Dirs.Log())), p.rpc.Close())
	}
	return p, nil
}

func lastLine(path string) []byte {
	log, _ := os.ReadFile(path) // without it the error is only less helpful
	log = bytes.TrimSpace(log)
	return log[bytes.LastIndexByte(log, '\n')+1:]
}

// rejoin connects to the storage process that an earlier daemon left, or returns nil.
func rejoin(ctx context.Context, dirs Dirs) (*process, error) {
	conn, err := sock.Dial(ctx, dirs.socket())
	if err != nil {
		return nil, ctx.Err()
	}
	p := &process{rpc: rpc.NewClient(conn)}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if p.call("Status", Empty{}, &p.status) != nil {
		return nil, errors.Join(ctx.Err(), conn.Close())
	}
	handle, err := os.FindProcess(p.status.PID)
	// It answers after the handle was taken, so the id had not passed to another process.
	if err != nil || p.call("Status", Empty{}, &Status{}) != nil {
		return nil, errors.Join(ctx.Err(), err, conn.Close())
	}
	p.watch(handle, func() error { return awaitExit(handle) })
	return p, nil
}

// awaitExit waits for a process that is no child of this one.
func awaitExit(p *os.Process) (err error) {
	return errors.Join(p.WithHandle(func(fd uintptr) {
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1)
		}
	}), err)
}

// finishExit frees a storage process that was killed while one of its threads waited for a page that
// another was to read. Its main thread has then ended, and yet it keeps its files open until its mount is broken.
func finishExit(dirs Dirs) {
	pid, _ := os.ReadFile(dirs.pid()) // with none there is no such process
	if status, err := os.ReadFile(fmt.Sprintf("/proc/%s/status", pid)); err != nil || !bytes.Contains(status, []byte("\nState:\tZ")) {
		return
	}
	if err := pagecache.Clear(dirs.fuse()); err != nil {
		slog.Warn("could not break a dead storage process's mount", "error", err)
	}
}

// stop asks the process to exit, and insists after a minute.
func (p *process) stop() error {
	p.rpc.Go("Storage.Exit", Empty{}, &Empty{}, nil)
	select {
	case <-p.alive.Done():
	case <-time.After(time.Minute):
		_ = p.handle.Kill() // exitErr reports it
		<-p.alive.Done()
	}
	_ = p.rpc.Close() // its peer has gone
	return p.exitErr
}
