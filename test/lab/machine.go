package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/host/guest"
	"agentenv/internal/undo"
	"agentenv/test/lab/internal/wire"
)

// accelerator runs all processors on one thread. With a thread each, QEMU 7.2 can
// run stale code that another processor has patched. KVM patches the kernel as VMs
// come and go, so it then dies of "Oops: int3".
const accelerator = "tcg,thread=single,tb-size=512"

// cpuModel has SVM with nested paging. It hides fast string operations, which
// would have the kernel copy and clear pages one emulated byte at a time.
// It hides AVX too: under QEMU 7.2 a nested guest's kernel cannot enable it, and
// programs that ask only the processor, such as cksum, die of trying.
const cpuModel = "max,la57=off,erms=off,fsrm=off,avx=off,avx2=off,fma=off,f16c=off,vaes=off"

// machine is QEMU and its file server. All that they print goes to console.
type machine struct {
	control, input, nudges *wire.Conn
	monitor                *os.File
	console                tail
	// died hears of each process that ends.
	died chan error
	stop undo.Stack
	// handed is the files that only the processes should keep open.
	handed undo.Stack
}

// boot starts a machine. It confines the calling thread, which must be locked and
// must outlast the machine: the processes are killed when it ends.
func boot(opts options, assets guest.Assets) (_ *machine, err error) {
	m := &machine{died: make(chan error, 2)}
	defer m.stop.OnError(&err)
	defer func() { err = errors.Join(err, m.handed.Run()) }()
	initramfs, err := m.makeFile(func(f *os.File) error { return fillInitramfs(f, assets) })
	if err != nil {
		return nil, fmt.Errorf("make the initramfs: %w", err)
	}
	scratch, err := m.makeFile(formatScratch)
	if err != nil {
		return nil, fmt.Errorf("make the scratch disk: %w", err)
	}
	disks := []*os.File{scratch}
	if opts.disk != "" {
		kept, err := os.OpenFile(opts.disk, os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		m.handed.Push(kept.Close)
		disks = append(disks, kept)
	}
	if err := confine(); err != nil {
		return nil, fmt.Errorf("make a read-only view of the host (this needs root): %w", err)
	}
	share, err := m.startFileServer()
	if err != nil {
		return nil, fmt.Errorf("start virtiofsd: %w", err)
	}
	if err := m.startQEMU(opts, assets.Kernel, initramfs, share, disks); err != nil {
		return nil, fmt.Errorf("start QEMU: %w", err)
	}
	return m, nil
}

func (m *machine) makeFile(fill func(*os.File) error) (*os.File, error) {
	f, err := namelessFile()
	if err != nil {
		return nil, err
	}
	m.handed.Push(f.Close)
	return f, fill(f)
}

// confine leaves this thread, and what it starts, no network and no writable
// mount. Files that are already open stay writable.
func confine() error {
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWNET); err != nil {
		return err
	}
	return unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE,
		&unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY, Propagation: unix.MS_PRIVATE})
}

func (m *machine) start(cmd *exec.Cmd) error {
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &m.console, &m.console, time.Second
	// In a group of its own, it does not get the terminal's signals.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL}
	if err := cmd.Start(); err != nil {
		return err
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = cmd.Wait() // ProcessState tells
		m.died <- fmt.Errorf("%s ended (%v)", cmd.Path, cmd.ProcessState)
	}()
	m.stop.Do(func() {
		_ = cmd.Process.Kill() // it may have ended
		<-done
	})
	return nil
}

// startFileServer shares the whole tree, and returns QEMU's end of its socket.
func (m *machine) startFileServer() (*os.File, error) {
	const oldServer = "/usr/lib/qemu/virtiofsd" // part of QEMU until 7.2
	path, err := findProgram("virtiofsd", "/usr/libexec/virtiofsd", "virtiofsd", oldServer)
	if err != nil {
		return nil, err
	}
	listener, client, err := m.pendingConnection()
	if err != nil {
		return nil, err
	}
	// The server's own sandboxes fork, which would escape Pdeathsig. An overlay
	// cannot cross submounts, so the host's mounts must not be announced.
	cmd := exec.Command(path, "--shared-dir=/", "--sandbox=none", "--cache=always", "--log-level=warn", "--no-announce-submounts")
	if path == oldServer {
		cmd = exec.Command(path, "-o", "source=/,sandbox=chroot,cache=always,log_level=warn")
	}
	cmd.Args = append(cmd.Args, fmt.Sprint("--fd=", inherit(cmd, listener)))
	return client, m.start(cmd)
}

// pendingConnection returns a listening socket and a client that it has yet to accept.
func (m *machine) pendingConnection() (listener, client *os.File, err error) {
	var fds [2]int
	var files [2]*os.File
	for i := range fds {
		if fds[i], err = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
			return nil, nil, err
		}
		files[i] = os.NewFile(uintptr(fds[i]), "socket")
		m.handed.Push(files[i].Close)
	}
	addr := &unix.SockaddrUnix{Name: "@share"} // private to the network namespace
	return files[0], files[1], errors.Join(unix.Bind(fds[0], addr), unix.Listen(fds[0], 1), unix.Connect(fds[1], addr))
}

func (m *machine) startQEMU(opts options, kernel string, initramfs, share *os.File, disks []*os.File) error {
	path, err := findProgram("qemu-system-x86", "qemu-system-x86_64")
	if err != nil {
		return err
	}
	cmd := exec.Command(path)
	cmd.Args = append(cmd.Args,
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-M", "q35,memory-backend=ram,sata=off,smbus=off,i8042=off", "-accel", accelerator,
		"-cpu", cpuModel, "-smp", strconv.Itoa(opts.cpus), "-m", strconv.Itoa(opts.memory),
		"-object", fmt.Sprintf("memory-backend-memfd,id=ram,share=on,size=%dM", opts.memory),
		"-kernel", kernel, "-initrd", fdPath(inherit(cmd, initramfs)), "-append", kernelArgs(),
		"-chardev", fmt.Sprint("socket,id=share,fd=", inherit(cmd, share)),
		"-device", "vhost-user-fs-pci,chardev=share,tag="+wire.HostTag,
		// Without event indexes each nudge interrupts, even if the last one's interrupt was lost.
		"-device", "virtio-serial-pci,max_ports=4,event_idx=off",
	)
	for _, disk := range disks {
		cmd.Args = append(cmd.Args, "-drive", "if=virtio,format=raw,cache=unsafe,discard=unmap,file.locking=off,file="+fdPath(inherit(cmd, disk)))
	}
	for name, conn := range map[string]**wire.Conn{wire.ControlPort: &m.control, wire.InputPort: &m.input, wire.NudgePort: &m.nudges} {
		socket, err := m.addSocket(cmd, name)
		if err != nil {
			return err
		}
		cmd.Args = append(cmd.Args, "-device", fmt.Sprintf("virtserialport,chardev=%s,name=%[1]s", name))
		*conn = wire.NewConn(port{socket, opts.silence})
	}
	if m.monitor, err = m.addSocket(cmd, "monitor"); err != nil {
		return err
	}
	cmd.Args = append(cmd.Args, "-mon", "chardev=monitor,mode=control")
	return m.start(cmd)
}

// addSocket gives QEMU a character device, and returns its other end.
func (m *machine) addSocket(qemu *exec.Cmd, name string) (*os.File, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), name), os.NewFile(uintptr(fds[1]), name)
	m.stop.Push(ours.Close)
	m.handed.Push(theirs.Close)
	qemu.Args = append(qemu.Args, "-chardev", fmt.Sprintf("socket,id=%s,fd=%d", name, inherit(qemu, theirs)))
	return ours, nil
}

func kernelArgs() string {
	args := []string{
		"console=ttyS0 quiet " + wire.InitVar + "=1",
		// A reboot ends QEMU, so any oops ends the run.
		"oops=panic panic=-1 reboot=t",
		// These guard nothing here, and are slow to emulate.
		"mitigations=off init_on_alloc=0 randomize_kstack_offset=off cryptomgr.notests audit=0",
		// On a busy host the processors stand still at times, which is no fault.
		"nowatchdog rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable no_timer_check",
		// QEMU 7.2's cmpxchg16b can corrupt the flags. This hides it from the guests' kernels too.
		"clearcpuid=cx16",
		"kvm_amd.npt=1",
	}
	if khz := hostKHz(); khz > 0 {
		args = append(args, fmt.Sprint("tsc_early_khz=", khz))
	}
	return strings.Join(args, " ")
}

var bogomips = regexp.MustCompile(`(?m)^bogomips\s*: ([0-9.]+)`)

// hostKHz returns the rate of the host's time-stamp counter, or 0. The machine
// reads the same counter, and measures it badly when the host is busy. x86 kernels
// report twice its rate in MHz as BogoMIPS.
func hostKHz() int {
	info, _ := os.ReadFile("/proc/cpuinfo")
	match := bogomips.FindSubmatch(info)
	if match == nil {
		return 0
	}
	mips, _ := strconv.ParseFloat(string(match[1]), 64)
	return int(mips * 500)
}
