// Package run starts the distribution's programs for setup. They get a plain
// environment with English messages, and a failure quotes their last words.
package run

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	systemPath  = "/usr/sbin:/usr/bin:/sbin:/bin"
	quotedLines = 12
)

// Cmd says how to run a program. The zero value is ready to use.
type Cmd struct {
	Dir   string
	Env   []string
	Stdin io.Reader
	// Progress, if set, gets the program's output as it comes, indented.
	Progress io.Writer
	// Contain gives the program PID and mount namespaces of its own, so that its
	// children and mounts end with it. Without the right to make namespaces it
	// runs in ours, where it has no right to mount either.
	Contain bool
}

// Find looks for a program in the system's directories, which a PATH that
// came through su or cron may lack.
func Find(name string) (string, error) {
	for _, dir := range filepath.SplitList(systemPath) {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed", name)
}

// Run runs a program to its end. It is killed when ctx ends or this process dies.
func (c Cmd) Run(ctx context.Context, name string, args ...string) error {
	log := &transcript{progress: c.Progress}
	return log.explain(name, c.run(ctx, log, log, name, args))
}

// Output is Run, but returns the program's standard output.
func (c Cmd) Output(ctx context.Context, name string, args ...string) ([]byte, error) {
	var out bytes.Buffer
	log := &transcript{progress: c.Progress}
	err := c.run(ctx, &out, log, name, args)
	return out.Bytes(), log.explain(name, err)
}

// Finish runs a program that must not stop half-way. Neither a signal from the
// terminal nor the death of this process reaches it, so its output goes to a
// file in memory and not to a pipe that could break.
func (c Cmd) Finish(name string, args ...string) error {
	cmd, err := c.command(context.Background(), name, args)
	if err != nil {
		return err
	}
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return fmt.Errorf("make a log for %s: %w", name, err)
	}
	out := os.NewFile(uintptr(fd), name)
	defer out.Close()
	cmd.Stdout, cmd.Stderr = out, out
	failure := cmd.Run()
	log := &transcript{progress: c.Progress}
	_, err = io.Copy(log, io.NewSectionReader(out, 0, 1<<30))
	return log.explain(name, errors.Join(failure, err))
}

func (c Cmd) run(ctx context.Context, stdout, stderr io.Writer, name string, args []string) error {
	// Pdeathsig fires when the parent thread ends, so keep that thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd, err := c.command(ctx, name, args)
	if err != nil {
		return err
	}
	cmd.Stdout, cmd.Stderr = stdout, stderr
	cmd.SysProcAttr.Pdeathsig = unix.SIGKILL
	if c.Contain {
		cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWPID
		cmd.SysProcAttr.Unshareflags = unix.CLONE_NEWNS
	}
	err = cmd.Run()
	switch {
	case err != nil && ctx.Err() != nil:
		return ctx.Err()
	case c.Contain && errors.Is(err, unix.EPERM):
		c.Contain = false
		return c.run(ctx, stdout, stderr, name, args)
	case c.Contain && errors.Is(err, unix.EINVAL):
		return fmt.Errorf("%w (in a chroot, / must be a mount point)", err)
	}
	return err
}

func (c Cmd) command(ctx context.Context, name string, args []string) (*exec.Cmd, error) {
	path := name
	if !filepath.IsAbs(name) {
		var err error
		if path, err = Find(name); err != nil {
			return nil, err
		}
	}
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Dir, cmd.Stdin = c.Dir, c.Stdin
	cmd.Env = append(environment(), c.Env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	return cmd, nil
}

func environment() []string {
	env := []string{"PATH=" + systemPath, "LC_ALL=C", "DEBIAN_FRONTEND=noninteractive"}
	for _, key := range []string{"http_proxy", "https_proxy", "no_proxy", "APT_CONFIG"} {
		if value, ok := os.LookupEnv(key); ok {
			env = append(env, key+"="+value)
		}
	}
	return env
}

// transcript passes whole lines on and remembers the last few.
type transcript struct {
	progress io.Writer
	partial  string
	last     []string
}

func (t *transcript) Write(p []byte) (int, error) {
	lines := strings.Split(t.partial+string(p), "\n")
	t.partial = lines[len(lines)-1]
	for _, line := range lines[:len(lines)-1] {
		t.add(line)
	}
	return len(p), nil
}

func (t *transcript) add(line string) {
	if line = strings.TrimSpace(line); line == "" {
		return
	}
	t.last = append(t.last[max(0, len(t.last)-quotedLines+1):], line)
	if t.progress != nil {
		fmt.Fprintf(t.progress, "    %s\n", line)
	}
}

func (t *transcript) explain(name string, err error) error {
	t.add(t.partial)
	switch {
	case err == nil:
		return nil
	case len(t.last) == 0 || errors.Is(err, context.Canceled):
		return fmt.Errorf("%s: %w", name, err)
	}
	return fmt.Errorf("%s: %w:\n    %s", name, err, strings.Join(t.last, "\n    "))
}
