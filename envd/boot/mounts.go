package boot

import (
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	"agentenv/envd/standin"
)

func mount(source, target, fstype string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, target, fstype, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

func mountKernelFilesystems() error {
	const data = unix.MS_NOSUID | unix.MS_NODEV
	const inert = data | unix.MS_NOEXEC
	for _, m := range []struct {
		fstype, target string
		flags          uintptr
		options        string
	}{
		{"proc", "/proc", inert, ""},
		{"sysfs", "/sys", inert, ""},
		{"cgroup2", "/sys/fs/cgroup", inert, "nsdelegate"},
		{"devtmpfs", "/dev", unix.MS_NOSUID, "mode=0755"},
		{"devpts", "/dev/pts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=0620,ptmxmode=0666"},
		{"tmpfs", "/dev/shm", data, "mode=1777"},
		{"tmpfs", api.Dir, data, "mode=0755"},
	} {
		if err := mount(m.fstype, m.target, m.fstype, m.flags, m.options); err != nil {
			return err
		}
	}
	return nil
}

// sharedDir makes a directory that every user may write to, unless it exists.
func sharedDir(path string) error {
	if err := os.Mkdir(path, 0o755); errors.Is(err, os.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return os.Chmod(path, os.ModeSticky|0o777)
}

// fillDev adds what udev would. Opening one of these nodes loads its driver.
func fillDev() error {
	errs := []error{
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("/proc/self/fd/0", "/dev/stdin"),
		os.Symlink("/proc/self/fd/1", "/dev/stdout"),
		os.Symlink("/proc/self/fd/2", "/dev/stderr"),
		os.MkdirAll("/dev/net", 0o755),
	}
	const miscMajor = 10
	for _, node := range []struct {
		path        string
		minor, mode uint32
	}{
		{"/dev/net/tun", 200, 0o666},
		{"/dev/fuse", 229, 0o666},
		{"/dev/loop-control", 237, 0o660},
	} {
		err := unix.Mknod(node.path, unix.S_IFCHR, int(unix.Mkdev(miscMajor, node.minor)))
		if err == nil || errors.Is(err, unix.EEXIST) {
			err = unix.Chmod(node.path, node.mode)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("make %s: %w", node.path, err))
		}
	}
	return errors.Join(errs...)
}

// attachDisks tells the two disks apart and mounts the read-only one.
func (m *Machine) attachDisks() error {
	flags, err := filepath.Glob("/sys/block/vd*/ro")
	if err != nil {
		return err
	}
	var writable, readOnly []string
	for _, flag := range flags {
		value, err := os.ReadFile(flag)
		if err != nil {
			return err
		}
		disk := "/dev/" + filepath.Base(filepath.Dir(flag))
		if strings.TrimSpace(string(value)) == "0" {
			writable = append(writable, disk)
		} else {
			readOnly = append(readOnly, disk)
		}
	}
	if len(writable) != 1 || len(readOnly) != 1 {
		return fmt.Errorf("want one writable and one read-only virtio disk, found %v and %v", writable, readOnly)
	}
	m.rootDisk = writable[0]
	return mountTools(readOnly[0])
}

func mountTools(disk string) error {
	if err := mount(disk, api.ToolsDir, "ext4", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, ""); err != nil {
		return err
	}
	if err := os.Mkdir(standin.AppletsDir, 0o755); err != nil {
		return err
	}
	if out, err := exec.Command(api.Busybox, "--install", "-s", standin.AppletsDir).CombinedOutput(); err != nil {
		log.Printf("link busybox's applets: %v: %s", err, out)
	}
	// modprobe looks only in /lib/modules. With the tools drive as its root,
	// the kernel gets its modules whatever the image holds.
	const helper = api.Dir + "/modprobe"
	script := fmt.Sprintf("#!%s sh\nexec %[1]s chroot %s /%s/modprobe \"$@\"\n", api.Busybox, api.ToolsDir, api.ToolsBin)
	if err := os.WriteFile(helper, []byte(script), 0o755); err != nil {
		return err
	}
	return sysctl("kernel/modprobe", helper)
}
