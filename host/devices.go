package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"agentenv/host/internal/files"
)

// device is a kernel feature that shows as a device file.
type device struct {
	module, path string
	// level and loss describe a host without it.
	level Level
	loss  string
}

var (
	ublkDevice = device{"ublk_drv", "/dev/ublk-control", Warn, "disks are served through FUSE"}
	fuseDevice = device{"fuse", "/dev/fuse", Fail, "no snapshot can be restored"}
	tunDevice  = device{"tun", "/dev/net/tun", Fail, "sandboxes have no network"}
)

func (m *machine) checkDevice(ctx context.Context, d device) Finding {
	f, err := os.OpenFile(m.path(d.path), os.O_RDWR, 0)
	if err == nil {
		_ = f.Close() // nothing was written
		return fine("%s", d.path)
	}
	return problem(d.level, m.deviceFix(ctx, d, err), "cannot open %s (%v), so %s", d.path, errors.Unwrap(err), d.loss)
}

// checkUblk knows that the driver is spoken to through io_uring, which hardened hosts turn off.
func (m *machine) checkUblk(ctx context.Context, o Options) Finding {
	d := ublkDevice
	if o.NeedsUblk {
		d.level, d.loss = Fail, "the server will not start while the disk setting is ublk"
	}
	f := m.checkDevice(ctx, d)
	if f.Level == OK && m.sysctl("kernel/io_uring_disabled") == "2" {
		return problem(d.level, "run `sysctl kernel.io_uring_disabled=1`, which allows it to root alone", "io_uring is turned off, so %s", d.loss)
	}
	return f
}

func (m *machine) deviceFix(ctx context.Context, d device, err error) string {
	extra := m.distro.ExtraModules(m.release)
	switch {
	case errors.Is(err, fs.ErrPermission) && m.uid != 0:
		return beRoot
	case errors.Is(err, fs.ErrPermission) || files.Exists(m.path("sys/module/"+d.module)):
		return "in a container, pass that device in"
	case m.modprobe(ctx, "--dry-run", d.module) == nil:
		return fmt.Sprintf("run `modprobe %s`", d.module)
	case d == ublkDevice && extra != "":
		return fmt.Sprintf("for %s, run `apt-get install %s` and `aenv setup`", d.module, extra)
	}
	return fmt.Sprintf("use a kernel that has the module %s", d.module)
}
