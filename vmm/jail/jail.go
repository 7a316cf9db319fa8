// Package jail runs a VMM in its sandbox's network namespace, under its own uid, in a cgroup
// of its own, and in private mount and pid namespaces whose root holds the VM's own files, the
// system's libraries if the VMM needs them, and nothing else. It adds no mount to the host.
//
// A jail can be made, and its VMM started, before the VM's files are known. A VMM needs
// nothing of the server that started it, and a later one can adopt it.
package jail

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/cgroup"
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

// Program is where a jailer expects the VMM.
const Program = "/vmm/firecracker"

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

// Plan is how a kind of VMM is jailed.
type Plan struct {
	Name    string
	Cgroups *cgroup.Tree
	Needs   Needs
	Files   []File
	// Devices are those beyond the usual ones. A jailer makes its own.
	Devices []string
	// Jailer, if set, is the path of Firecracker's, and Files must have Program.
	Jailer string
	// Static says that neither the jailer nor the VMM needs the system's libraries.
	Static bool
}

// Jail is one VMM's root.
type Jail struct {
	site    vmm.Site
	plan    Plan
	group   *cgroup.Group
	mounts  *os.File // the namespace, until there is a process
	process *Process
}

// New makes a jail that has the site's directory and the plan's files.
func New(site vmm.Site, plan Plan) (_ *Jail, err error) {
	if err := os.Chown(site.Dir, site.UID, site.UID); err != nil {
		return nil, err
	}
	if site.Unconfined {
		plan.Cgroups, plan.Jailer, plan.Static = nil, "", false
	}
	j := &Jail{site: site, plan: plan}
	if j.group, err = plan.Cgroups.Take(); err != nil {
		return nil, err
	}
	if err := osthread.Run(j.build); err != nil {
		j.Close()
		return nil, fmt.Errorf("make a jail: %w", err)
	}
	return j, nil
}

// Close ends a jail that has had no VMM. One that has ends with it.
func (j *Jail) Close() {
	if j.process == nil {
		j.mounts.Close()
		j.group.Release()
	}
}

// Add puts more files in the jail. A VMM that has been started must have answered, since a jailer changes the root.
func (j *Jail) Add(files ...File) error {
	return osthread.Run(func() error { return j.enter(files) })
}

// Start runs c in the jail.
func (j *Jail) Start(c Command) (_ *Process, err error) {
	p := &Process{name: j.plan.Name, group: j.group}
	if p.console.file, err = createConsole(j.site.Dir); err != nil {
		return nil, err
	}
	if j.plan.Jailer != "" {
		c.Args = underJailer(j.site.UID, c.Args[1:])
	} else {
		c.Args = withFewFiles(c.Args)
	}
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
	j.process = p
	j.mounts.Close()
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
	pidfd := -1
	attr := &syscall.SysProcAttr{
		Setsid:     true, // the terminal's Ctrl-C is for the server, which pauses its guests first
		Cloneflags: unix.CLONE_NEWPID,
		PidFD:      &pidfd,
	}
	if id := uint32(j.site.UID); j.plan.Jailer == "" {
		attr.Credential = &syscall.Credential{Uid: id, Gid: id}
	}
	if !j.site.Unconfined && j.plan.Jailer == "" { // Firecracker's filter allows no IPC
		attr.Cloneflags |= unix.CLONE_NEWIPC
	}
	entered, err := j.group.Enter(attr)
	defer entered()
	if err == nil {
		err = j.confineThread(c.Files)
	}
	if err != nil {
		return err
	}
	p.timeline.Born = time.Now()
	pid, err := syscall.ForkExec(c.Args[0], c.Args, &syscall.ProcAttr{Dir: "/", Files: files, Sys: attr})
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
