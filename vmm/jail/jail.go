// Package jail runs a VMM in its sandbox's network namespace, under its own
// uid, in private mount and pid namespaces whose root holds the system's
// libraries, the VM's own files and nothing else. It adds no mount to the host.
//
// A jail can be made, and its VMM started, before the VM's files are known.
package jail

import (
	"fmt"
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

// File is a file, directory or device of the host's, and its name in a jail.
type File struct {
	Name, Source string
	ReadOnly     bool
}

// FilesOf lists what every VM has. opensMemoryWritable is for a VMM that insists, though its mapping
// is private. A write would show in the page cache that sibling VMs share before it was refused.
func FilesOf(spec vmm.Spec, opensMemoryWritable bool) []File {
	return []File{{Disk, spec.Disk, false}, {Tools, spec.Tools, true}, {Memory, spec.Memory, !opensMemoryWritable}}
}

// KernelFiles lists what a boot needs besides.
func KernelFiles(k vmm.Kernel) []File {
	return []File{{Kernel, k.Image, true}, {Initramfs, k.Initramfs, true}}
}

// Command is a VMM to run.
type Command struct {
	Args  []string   // Args[0] is a path inside the jail
	Files []File     // are added first
	Extra []*os.File // descriptors 3 and up
}

// Jail is one VMM's root.
type Jail struct {
	site   vmm.Site
	mounts *os.File // the namespace
}

// New makes a jail that has the system's libraries, the site's directory and files.
func New(site vmm.Site, files ...File) (*Jail, error) {
	if err := os.Chown(site.Dir, site.UID, site.UID); err != nil {
		return nil, err
	}
	j := &Jail{site: site}
	if err := osthread.Run(func() error { return j.build(files) }); err != nil {
		j.Close()
		return nil, fmt.Errorf("make a jail: %w", err)
	}
	return j, nil
}

// Close lets the jail end with its VMM, if it has one. Nothing more can be added.
func (j *Jail) Close() {
	if j.mounts != nil {
		j.mounts.Close()
	}
}

// Add puts more files in the jail, whose VMM may be running.
func (j *Jail) Add(files ...File) error {
	return osthread.Run(func() error { return j.enter(files) })
}

// Start runs c in the jail.
func (j *Jail) Start(c Command) (*Process, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer w.Close()
	id, args := uint32(j.site.UID), withFewFiles(c.Args)
	cmd := &exec.Cmd{
		Path: args[0], Args: args, Env: []string{}, Dir: "/",
		Stdout: w, Stderr: w, ExtraFiles: c.Extra,
		SysProcAttr: &syscall.SysProcAttr{
			Setsid:     true, // the terminal's Ctrl-C is for the server, which pauses its guests first
			Cloneflags: unix.CLONE_NEWPID,
			Credential: &syscall.Credential{Uid: id, Gid: id},
			Pdeathsig:  unix.SIGCONT, // a server that dies leaves no guest held
		},
	}
	var born time.Time
	err = osthread.Run(func() error {
		if err := j.confineThread(c.Files); err != nil {
			return err
		}
		born = time.Now()
		return cmd.Start()
	})
	if err != nil {
		r.Close()
		return nil, fmt.Errorf("start %s: %w", filepath.Base(c.Args[0]), err)
	}
	// Should the OOM killer ever act, it takes a VMM before the processes that all depend on.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", cmd.Process.Pid), []byte("1000"), 0) // fails only if it has exited
	return watch(cmd, filepath.Base(c.Args[0]), r, born), nil
}

// confineThread puts the calling thread in the jail, for its child to inherit.
func (j *Jail) confineThread(files []File) error {
	if err := unix.Setns(int(j.site.Net.Fd()), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter the network namespace: %w", err)
	}
	if err := j.enter(files); err != nil {
		return err
	}
	return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
}
