package guest

import (
	"debug/elf"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"agentenv/envd/api"
	"agentenv/host/internal/run"
)

// builtAssets returns the real assets in $AENV_GUEST_DIR.
func builtAssets(t *testing.T) Assets {
	dir := os.Getenv("AENV_GUEST_DIR")
	if dir == "" {
		t.Skip("AENV_GUEST_DIR is not set")
	}
	a, err := Inspect(dir)
	check(t, err)
	return a
}

func debugfs(t *testing.T, image, request string) string {
	return string(must(run.Cmd{}.Output(t.Context(), "debugfs", "-R", request, image)))
}

// expect runs debugfs requests and matches their answers against patterns.
func expect(t *testing.T, image string, patterns map[string]string) {
	t.Helper()
	check(t, run.Cmd{}.Run(t.Context(), "e2fsck", "-fn", image))
	for request, pattern := range patterns {
		if got := debugfs(t, image, request); !regexp.MustCompile(pattern).MatchString(got) {
			t.Errorf("%s: want %s in\n%.2000s", request, pattern, got)
		}
	}
}

func TestToolsDriveIsReproducible(t *testing.T) {
	needPrograms(t, "mke2fs", "debugfs", "e2fsck")
	var images []string
	for i := range int64(2) {
		m, envd := sampleDir(t)
		check(t, os.Chtimes(envd, time.Unix(i, 0), time.Unix(i, 0)))
		odd := put(t, filepath.Join(t.TempDir(), "a name with spaces"), "busybox")
		images = append(images, filepath.Join(t.TempDir(), "tools"))
		check(t, writeTools(t.Context(), images[i], envd, odd, m.assets().Modules))
	}
	if must(fingerprintFile(images[0])) != must(fingerprintFile(images[1])) {
		t.Error("the same files gave two images")
	}
	expect(t, images[0], map[string]string{
		"stat /bin/bash":                        `regular +Mode: +0755`,
		"cat /bin/busybox":                      `^busybox$`,
		"stat /bin/modprobe":                    `dest: "busybox"`,
		"cat /lib/modules/6.12.0/kernel/kvm.ko": `^kvm$`,
	})
	if strings.Contains(debugfs(t, images[0], "features"), "has_journal") {
		t.Error("the tools drive has a journal")
	}
	m, envd := sampleDir(t)
	if err := writeTools(t.Context(), images[1], envd, envd+".absent", m.assets().Modules); err == nil {
		t.Error("a failed copy went unnoticed")
	}
}

func TestBuiltKernel(t *testing.T) {
	a := builtAssets(t)
	kernel := must(elf.Open(a.Kernel))
	defer kernel.Close()
	if !strings.Contains(string(must(kernel.Section(".rodata").Data())), "Linux version "+a.Release+" ") {
		t.Errorf("the kernel is not %s", a.Release)
	}
	order, err := loadOrder(a.Modules, []string{
		"virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "fuse", "overlay", "br_netfilter",
		"nf_tables", "nft_masq", "tun", "veth", "virtiofs", "kvm_amd", "ublk_drv",
	})
	check(t, err)
	for _, module := range order {
		must(elf.Open(filepath.Join(a.Modules, module))).Close()
	}
}

func TestBuiltTools(t *testing.T) {
	a := builtAssets(t)
	expect(t, a.Tools, map[string]string{"stat /bin/modprobe": `dest: "busybox"`})
	for _, name := range []string{"bash", "busybox"} {
		check(t, checkInit(put(t, filepath.Join(t.TempDir(), name), debugfs(t, a.Tools, "cat /bin/"+name))))
	}
	for _, name := range append(must(loadOrder(a.Modules, []string{"nf_tables"})), "modules.dep", "modules.alias") {
		got := debugfs(t, a.Tools, "cat "+filepath.Join("/", api.ToolsModules, a.Release, name))
		if got != string(must(os.ReadFile(filepath.Join(a.Modules, name)))) {
			t.Errorf("%s differs on the tools drive", name)
		}
	}
}

func TestBuiltBase(t *testing.T) {
	a := builtAssets(t)
	expect(t, a.Base, map[string]string{
		"stats -h":                          `(?s)has_journal.*Block count: +4194304\n.*Block size: +4096\n`,
		"stat /":                            `(?s)Mode: +0755.*User: +0 +Group: +0 `,
		"stat /tmp":                         `Mode: +01777`,
		"stat /usr/bin/sudo":                `(?s)Mode: +04755.*User: +0 `,
		"stat /home/user":                   `User: +1000 +Group: +1000`,
		"cat /etc/passwd":                   `(?m)^user:x:1000:1000::/home/user:/bin/bash$`,
		"cat /etc/sudoers.d/user":           `user ALL=\(ALL:ALL\) NOPASSWD: ALL`,
		"cat /etc/resolv.conf":              `^nameserver ` + api.GatewayAddr.String() + `\n$`,
		"cat /etc/hostname":                 `^$`,
		"cat /etc/machine-id":               `^$`,
		"cat /etc/apt/sources.list":         `^(deb \S+ http://\w+\.(debian\.org|ubuntu\.com)/.*\n){3}$`,
		"ls -p /etc/apt/sources.list.d":     `^(.*/\.\.?//\n)+\s*$`,
		"stat /usr/share/man/man1/git.1.gz": `^$`,
	})
	for _, name := range []string{"bash", "python", "python3", "pip", "git", "curl", "ss", "ip", "pgrep", "apt-get"} {
		if debugfs(t, a.Base, "stat /usr/bin/"+name) == "" {
			t.Errorf("no %s", name)
		}
	}
	if options := debugfs(t, a.Base, "ls /etc/apt/apt.conf.d"); strings.Contains(options, "mmdebstrap") {
		t.Errorf("the host's apt options stayed: %s", options)
	}
	layout := string(must(run.Cmd{}.Output(t.Context(), "dumpe2fs", a.Base)))
	if groups, zeroed := strings.Count(layout, ": (Blocks "), strings.Count(layout, "ITABLE_ZEROED"); groups == 0 || zeroed != groups {
		t.Errorf("%d of %d inode tables are marked as zeroed", zeroed, groups)
	}
	if used := must(os.Stat(a.Base)).Sys().(*syscall.Stat_t).Blocks * 512; used > 1<<30 {
		t.Errorf("the image takes %d bytes", used)
	}
}
