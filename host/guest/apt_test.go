package guest

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"agentenv/host/internal/distro"
	"agentenv/host/internal/files"
	"agentenv/host/internal/run"
)

var (
	bookworm = distro.Distro{ID: "debian", Version: "12", Codename: "bookworm"}
	noble    = distro.Distro{ID: "ubuntu", Version: "24.04", Codename: "noble"}
)

func TestOwnSources(t *testing.T) {
	for _, c := range []struct {
		distro  distro.Distro
		targets string
		want    []string
	}{
		{bookworm, `bookworm cdrom://[Debian]/ Debian
bookworm https://vendor.example/ Vendor
bookworm mirror+file:/etc/apt/mirrors/debian.list/ Debian
bookworm http://second.example/ Debian
bookworm-backports http://mirror.example/ Debian Backports
sid http://mirror.example/ Debian
oldstable-security http://security.example/ Debian
`, []string{"mirror+file:/etc/apt/mirrors/debian.list bookworm main", "http://security.example bookworm-security main"}},
		{noble, `noble http://mirror.example/ubuntu/ Ubuntu
noble http://mirror.example/ubuntu/ Ubuntu
noble-updates http://mirror.example/ubuntu/ Ubuntu
noble-backports http://mirror.example/ubuntu/ Ubuntu
noble https://ppa.example/ubuntu/ LP-PPA-someone
`, []string{"http://mirror.example/ubuntu noble main universe", "http://mirror.example/ubuntu noble-updates main universe"}},
		{noble, "noble-security http://mirror.example/ubuntu/ Ubuntu\n", nil},
	} {
		var got []string
		for line := range strings.Lines(ownSources(c.targets, c.distro, must(c.distro.Archive()))) {
			got = append(got, strings.Join(strings.Fields(line)[2:], " "))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func TestTransportOptions(t *testing.T) {
	const proxy = "Acquire::http::Proxy \"http://proxy.example:3142\";\n"
	got := transportOptions("DPkg::Post-Invoke:: \"hook\";\n" + proxy + "APT::Default-Release \"sid\";\n")
	if !strings.Contains(got, proxy) || strings.Contains(got, "hook") || strings.Contains(got, "sid") {
		t.Errorf("got %s", got)
	}
}

// localArchive makes real packages and a real apt that reads them from a directory.
type localArchive struct {
	t     *testing.T
	dir   string
	index strings.Builder
}

func (l *localArchive) add(name, depends string, content map[string]string) {
	tree, deb := l.t.TempDir(), filepath.Join(l.dir, name+".deb")
	control := fmt.Sprintf("Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\nDepends: %s\n", name, depends)
	put(l.t, tree+"/DEBIAN/control", control)
	for path, text := range content {
		put(l.t, filepath.Join(tree, path), text)
	}
	check(l.t, run.Cmd{}.Run(l.t.Context(), "dpkg-deb", "-Znone", "--nocheck", "--build", tree, deb))
	data := must(os.ReadFile(deb))
	fmt.Fprintf(&l.index, "%sFilename: %s.deb\nSize: %d\nSHA256: %x\n\n", control, name, len(data), sha256.Sum256(data))
}

func (l *localArchive) open(d distro.Distro) *apt {
	root := l.t.TempDir()
	put(l.t, l.dir+"/Packages", l.index.String())
	put(l.t, root+"/etc/apt/sources.list", "deb [trusted=yes] copy:"+l.dir+" ./\n")
	put(l.t, root+"/etc/apt/apt.conf", transportOptions(""))
	a := &apt{distro: d, archive: must(d.Archive()), cmd: must(aptIn(root))}
	check(l.t, a.cmd.Run(l.t.Context(), "apt-get", "update"))
	return a
}

// Ubuntu splits a kernel into image, modules and extra modules, all with zstd.
func TestKernelFromSplitPackages(t *testing.T) {
	needPrograms(t, "apt-get", "dpkg-deb", "depmod")
	const release = "6.8.0-1-generic"
	const modules = "lib/modules/" + release + "/"
	module := string(compress(t, "zstd", []byte("module")))
	vmlinux := sampleKernel()[:8192]
	l := &localArchive{t: t, dir: t.TempDir()}
	l.add("linux-image-virtual", "linux-image-"+release+" | linux-image-other", nil)
	l.add("linux-image-"+release, "kmod, linux-base (>= 4.5), linux-modules-"+release, map[string]string{
		"boot/vmlinuz-" + release: string(bzImage(t, "zstd", vmlinux)),
	})
	l.add("linux-modules-"+release, "wireless-regdb", map[string]string{
		modules + "modules.builtin": "", modules + "kernel/drivers/net/veth.ko.zst": module,
	})
	l.add("linux-modules-extra-"+release, "linux-modules-"+release, map[string]string{
		modules + ublkModule + ".zst": module, modules + "kernel/sound/card.ko.zst": module,
	})
	dir := must(files.Lock(t.Context(), t.TempDir(), io.Discard))
	defer dir.Close()
	b := &builder{dir: dir, manifest: &manifest{dir: dir.Path}, progress: io.Discard, apt: l.open(noble)}
	check(t, b.makeKernel(t.Context(), dir.Scratch))

	a := b.manifest.assets()
	if !b.manifest.hasKernel() || a.Release != release || !slices.Equal(must(os.ReadFile(a.Kernel)), vmlinux) {
		t.Errorf("got %+v", a)
	}
	for path, want := range map[string]string{"kernel/drivers/net/veth.ko": "module", ublkModule: "module", "kernel/sound/card.ko": ""} {
		if got, _ := os.ReadFile(filepath.Join(a.Modules, path)); string(got) != want {
			t.Errorf("%s holds %q, want %q", path, got, want)
		}
	}
}
