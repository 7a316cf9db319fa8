// Package jail runs a VMM in its sandbox's network namespace, under its own
// uid, in private mount and pid namespaces whose root holds the system's
// libraries, the VM's own files and nothing else. It adds no mount to the host.
package jail

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/osthread"
	"agentenv/vmm"
)

// The names that every VMM sees. Saved state holds them, so they never change.
const (
	Disk      = "/disk"
	Tools     = "/tools"
	Memory    = "/memory"
	Stage     = "/stage"
	Kernel    = "/kernel"
	Initramfs = "/initramfs"
)

// Command is a VMM to run.
type Command struct {
	Args  []string          // Args[0] is a path inside the jail
	Files map[string]string // further files and devices: name inside, path on the host
	Extra []*os.File        // descriptors 3 and up
	// OpensMemoryWritable is for a VMM that insists, though its mapping is private.
	// A write would show in the page cache that sibling VMs share before it was refused.
	OpensMemoryWritable bool
}

// Start runs c for the VM that spec describes.
func Start(spec vmm.Spec, c Command) (*Process, error) {
	if err := os.Chown(spec.Dir, spec.UID, spec.UID); err != nil {
		return nil, err
	}
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer w.Close()
	id := uint32(spec.UID)
	cmd := &exec.Cmd{
		Path: c.Args[0], Args: c.Args, Env: []string{}, Dir: "/",
		Stdout: w, Stderr: w, ExtraFiles: c.Extra,
		SysProcAttr: &syscall.SysProcAttr{
			Setsid:     true, // the terminal's Ctrl-C is for the server, which pauses its guests first
			Cloneflags: unix.CLONE_NEWPID,
			Credential: &syscall.Credential{Uid: id, Gid: id},
		},
	}
	var born time.Time
	err = osthread.Run(func() error {
		if err := confineThread(spec, c); err != nil {
			return err
		}
		born = time.Now()
		return cmd.Start()
	})
	if err != nil {
		r.Close()
		return nil, fmt.Errorf("start %s: %w", filepath.Base(c.Args[0]), err)
	}
	return watch(cmd, r, born), nil
}

// confineThread puts the calling thread in the jail, for its child to inherit.
func confineThread(spec vmm.Spec, c Command) error {
	if err := unix.Setns(int(spec.Net.Fd()), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter the network namespace: %w", err)
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	unix.Umask(0o022) // this thread's alone since the unshare
	root := newRoot(filepath.Join(spec.Dir, "root"), spec.UID)
	for _, path := range []string{"/usr", "/lib", "/lib64", "/etc/ld.so.cache"} {
		root.addSystem(path)
	}
	for _, path := range []string{"/dev/null", "/dev/urandom", "/dev/net/tun"} {
		root.add(path, path)
	}
	root.add(Stage, spec.Dir)
	root.add(Disk, spec.Disk)
	root.add(Tools, spec.Tools)
	root.protect(Tools)
	root.add(Memory, spec.Memory)
	if !c.OpensMemoryWritable {
		root.protect(Memory)
	}
	for name, path := range c.Files {
		root.add(name, path)
	}
	if err := root.enter(); err != nil {
		return err
	}
	return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
}

// root builds a root filesystem. It keeps the first error for enter to return.
type root struct {
	dir string
	uid int
	err error
}

func newRoot(dir string, uid int) *root {
	r := &root{dir: dir, uid: uid, err: os.Mkdir(dir, 0o700)}
	if r.err == nil {
		r.err = os.NewSyscallError("mount", unix.Mount("jail", dir, "tmpfs", unix.MS_NOSUID, "mode=755,size=64k"))
	}
	return r
}

// addSystem mirrors a path that the dynamic linker may need, if the host has it.
func (r *root) addSystem(path string) {
	target, err := os.Readlink(path)
	switch {
	case r.err != nil || errors.Is(err, fs.ErrNotExist):
	case err == nil:
		r.err = os.Symlink(target, filepath.Join(r.dir, path))
	default:
		r.add(path, path)
	}
}

func (r *root) add(name, source string) {
	if r.err != nil {
		return
	}
	if err := r.place(filepath.Join(r.dir, name), source); err != nil {
		r.err = fmt.Errorf("put %s in the jail: %w", source, err)
	}
}

// protect makes a bound file read-only.
func (r *root) protect(name string) {
	if r.err == nil {
		const flags = unix.MS_REMOUNT | unix.MS_BIND | unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV
		r.err = os.NewSyscallError("remount "+name, unix.Mount("", filepath.Join(r.dir, name), "", flags, ""))
	}
}

// place makes a device node that the VMM owns, and binds anything else.
func (r *root) place(at, source string) error {
	var st unix.Stat_t
	if err := unix.Stat(source, &st); err != nil {
		return err
	}
	err := os.MkdirAll(filepath.Dir(at), 0o755)
	if err != nil {
		return err
	}
	switch kind := st.Mode & unix.S_IFMT; kind {
	case unix.S_IFCHR, unix.S_IFBLK:
		if err := unix.Mknod(at, kind|0o600, int(st.Rdev)); err != nil {
			return err
		}
		return os.Chown(at, r.uid, r.uid)
	case unix.S_IFDIR:
		err = os.MkdirAll(at, 0o755)
	default:
		err = unix.Mknod(at, unix.S_IFREG|0o600, 0)
	}
	if err != nil {
		return err
	}
	return unix.Mount(source, at, "", unix.MS_BIND, "")
}

// enter switches to the new root and lets go of the host's mounts, which the
// jail would otherwise keep alive.
func (r *root) enter() error {
	if r.err != nil {
		return r.err
	}
	if err := unix.Chdir(r.dir); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	return os.NewSyscallError("umount", unix.Unmount(".", unix.MNT_DETACH))
}
