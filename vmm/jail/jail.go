// Package jail runs a VMM in its sandbox's network namespace, under its own
// uid, in private mount and pid namespaces whose root holds the system's
// libraries, the VM's own files and nothing else. It adds no mount to the host.
//
// A jail can be made, and its VMM started, before the VM's files are known. A VMM needs
// nothing of the server that started it, and a later one can adopt it.
package jail

import (
	"errors"
	"fmt"
	"os"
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
func (j *Jail) Start(c Command) (_ *Process, err error) {
	p := &Process{name: filepath.Base(c.Args[0])}
	if p.console.file, err = createConsole(j.site.Dir); err != nil {
		return nil, err
	}
	c.Args = withFewFiles(c.Args)
	var input *os.File
	if input, p.leash, err = newLeash(); err == nil {
		defer input.Close()
		err = osthread.Run(func() error { return j.spawn(c, p, input) })
	}
	if err != nil {
		p.leash.Close()
		p.console.file.Close()
		return nil, fmt.Errorf("start %s: %w", p.name, err)
	}
	// Should the OOM killer ever act, it takes a VMM before the processes that all depend on.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", p.PID()), []byte("1000"), 0) // fails only if it has exited
	err = errors.Join(continueOnHangup(input, p.PID()), recordPID(j.site.Dir, p.PID()))
	if p.watch(p.handle.reap); err != nil {
		return nil, p.Abandon(fmt.Errorf("start %s: %w", p.name, err))
	}
	return p, nil
}

// spawn changes the calling thread for good.
func (j *Jail) spawn(c Command, p *Process, input *os.File) error {
	files := []uintptr{input.Fd(), p.console.file.Fd(), p.console.file.Fd()}
	for _, f := range c.Extra {
		files = append(files, f.Fd())
	}
	id, pidfd := uint32(j.site.UID), -1
	if err := j.confineThread(c.Files); err != nil {
		return err
	}
	p.timeline.Born = time.Now()
	pid, err := syscall.ForkExec(c.Args[0], c.Args, &syscall.ProcAttr{Dir: "/", Files: files, Sys: &syscall.SysProcAttr{
		Setsid:     true, // the terminal's Ctrl-C is for the server, which pauses its guests first
		Cloneflags: unix.CLONE_NEWPID,
		Credential: &syscall.Credential{Uid: id, Gid: id},
		PidFD:      &pidfd,
	}})
	if err == nil {
		p.handle = newHandle(pid, pidfd)
	}
	return err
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
