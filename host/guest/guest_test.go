package guest

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cavaliergopher/cpio"
	"golang.org/x/sys/unix"

	"agentenv/host/internal/files"
	"agentenv/host/internal/run"
	"agentenv/internal/format"
	"agentenv/internal/isolate"
)

// With no uplink, a Build that wanted the network would fail.
func TestMain(m *testing.M) { isolate.Main(m) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func needPrograms(t *testing.T, names ...string) {
	for _, name := range names {
		if _, err := run.Find(name); err != nil {
			t.Skip(err)
		}
	}
}

func put(t *testing.T, path, text string) string {
	t.Helper()
	check(t, files.Create(path, 0o644, files.From(strings.NewReader(text))))
	return path
}

// program writes an ELF file with one segment of the given type.
func program(t *testing.T, path string, segment elf.ProgType, content string) string {
	header := elf.Header64{
		Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: 1,
		Phoff: 64, Ehsize: 64, Phentsize: 56, Phnum: 1,
	}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	data := must(binary.Append(nil, binary.LittleEndian, header))
	data = must(binary.Append(data, binary.LittleEndian, elf.Prog64{Type: uint32(segment)}))
	return put(t, path, string(data)+content)
}

// sampleDir is a directory as Build leaves it, with small files and no initramfs.
func sampleDir(t *testing.T) (*manifest, string) {
	m := &manifest{dir: t.TempDir(), Release: "6.12.0", Kernel: part{fingerprint("k"), kernelRecipe}}
	m.Tools, m.Base = part{fingerprint("t"), m.toolsRecipe()}, part{fingerprint("b"), baseRecipe()}
	a := m.assets()
	for _, path := range []string{a.Kernel, a.Tools, a.Base} {
		put(t, path, "content")
	}
	for _, name := range []string{"virtio_net", "net_failover", "failover", "virtio_mmio", "kvm-amd", "kvm"} {
		put(t, filepath.Join(a.Modules, "kernel", name+".ko"), name)
	}
	put(t, filepath.Join(a.Modules, "modules.builtin"), "kernel/drivers/block/virtio_blk.ko\nkernel/drivers/virtio/virtio_balloon.ko\n")
	put(t, filepath.Join(a.Modules, "modules.dep"), `kernel/virtio_net.ko: kernel/net_failover.ko kernel/failover.ko
kernel/net_failover.ko: kernel/failover.ko
kernel/failover.ko:
kernel/virtio_mmio.ko:
kernel/kvm-amd.ko: kernel/kvm.ko
kernel/kvm.ko:
`)
	commit(t, m)
	return m, program(t, filepath.Join(t.TempDir(), "envd"), elf.PT_LOAD, "first")
}

func commit(t *testing.T, m *manifest) {
	d := must(files.Lock(t.Context(), m.dir, io.Discard))
	check(t, errors.Join(m.write(d), d.Close()))
}

func readCpio(t *testing.T, archive []byte) (names []string, content map[string]string) {
	content = map[string]string{}
	for r := cpio.NewReader(bytes.NewReader(archive)); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return names, content
		}
		check(t, err)
		names = append(names, fmt.Sprintf("%s %o", h.Name, int64(h.Mode)))
		content[h.Name] = string(must(io.ReadAll(r)))
	}
}

func TestInitramfsLayout(t *testing.T) {
	m, envd := sampleDir(t)
	var archive bytes.Buffer
	check(t, WriteInitramfs(&archive, m.assets(), envd, "virtio_blk", "virtio_net", "failover", "kvm_amd"))
	names, content := readCpio(t, archive.Bytes())
	want := []string{
		"dev 40755", "dev/console 20600", "init 100755", "modules 40755",
		"modules/00-failover.ko 100644", "modules/01-net_failover.ko 100644", "modules/02-virtio_net.ko 100644",
		"modules/03-kvm.ko 100644", "modules/04-kvm_amd.ko 100644",
	}
	if !slices.Equal(names, want) {
		t.Errorf("got %q", names)
	}
	if content["init"] != string(must(os.ReadFile(envd))) || content["modules/04-kvm_amd.ko"] != "kvm-amd" {
		t.Errorf("wrong content: %q", content)
	}
	// The reader drops device numbers: major, minor, name size, checksum, name.
	if !strings.Contains(archive.String(), "00000005"+"00000001"+"0000000C"+"00000000"+"dev/console") {
		t.Error("the console is not device 5:1")
	}
}

func TestInitramfsRefuses(t *testing.T) {
	m, envd := sampleDir(t)
	for want, args := range map[string][2]string{
		`no module "absent"`: {envd, "absent"},
		"not static":         {program(t, envd+".dynamic", elf.PT_INTERP, ""), "kvm"},
		"bad magic":          {put(t, envd+".sh", "#!/bin/sh\necho this is a script\n"), "kvm"},
		"no such file":       {envd + ".absent", "kvm"},
	} {
		if err := WriteInitramfs(io.Discard, m.assets(), args[0], args[1]); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestLoadFollowsEnvd(t *testing.T) {
	m, envd := sampleDir(t)
	first := must(Load(m.dir, envd))
	before := must(os.Stat(first.Initramfs))
	copied := put(t, envd+".copy", string(must(os.ReadFile(envd))))
	for _, again := range []Assets{must(Load(m.dir, envd)), must(Load(m.dir, copied)), must(Build(t.Context(), m.dir, envd, Extras{}, nil))} {
		if again != first || !os.SameFile(before, must(os.Stat(again.Initramfs))) {
			t.Errorf("the same envd gave %+v after %+v", again, first)
		}
	}
	second := must(Load(m.dir, program(t, envd, elf.PT_LOAD, "the second")))
	if second.BootID == first.BootID || second.ToolsID != first.ToolsID || second.BaseID != first.BaseID {
		t.Errorf("a new envd gave %+v after %+v", second, first)
	}
	if _, content := readCpio(t, must(os.ReadFile(second.Initramfs))); !strings.HasSuffix(content["init"], "the second") {
		t.Error("the initramfs holds the old envd")
	}
	if !files.Exists(first.Initramfs) {
		t.Error("a running server lost its initramfs")
	}
}

func TestLoadFromAReadOnlyDirectory(t *testing.T) {
	m, envd := sampleDir(t)
	want := must(Load(m.dir, envd))
	check(t, unix.Mount(m.dir, m.dir, "", unix.MS_BIND, ""))
	defer func() { check(t, unix.Unmount(m.dir, 0)) }()
	check(t, unix.Mount("", m.dir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	if got, err := Load(m.dir, put(t, envd+".copy", string(must(os.ReadFile(envd))))); got != want {
		t.Errorf("a copy of envd gave %+v, %v", got, err)
	}
	if _, err := Load(m.dir, program(t, envd, elf.PT_LOAD, "another")); !errors.Is(err, unix.EROFS) {
		t.Errorf("another envd gave %v", err)
	}
}

func TestLoadsAtOnce(t *testing.T) {
	m, envd := sampleDir(t)
	var loads sync.WaitGroup
	for i := range spareInitramfs {
		own := program(t, fmt.Sprint(envd, i), elf.PT_LOAD, fmt.Sprint("envd ", i))
		loads.Go(func() {
			a, err := Load(m.dir, own)
			if archive, _ := os.ReadFile(a.Initramfs); err != nil || !bytes.Contains(archive, fmt.Append(nil, "envd ", i)) {
				t.Errorf("load %d got another's initramfs, or %v", i, err)
			}
		})
	}
	loads.Wait()
}

func TestLoadSendsToSetup(t *testing.T) {
	for name, spoil := range map[string]func(*manifest){
		"no directory": func(m *manifest) { check(t, os.RemoveAll(m.dir)) },
		"bad manifest": func(m *manifest) { put(t, filepath.Join(m.dir, manifestName), "{") },
		"no kernel":    func(m *manifest) { check(t, os.Remove(m.assets().Kernel)) },
		"no tools":     func(m *manifest) { check(t, os.Remove(m.assets().Tools)) },
		"old base":     func(m *manifest) { m.Base.Recipe = "older"; commit(t, m) },
	} {
		m, envd := sampleDir(t)
		spoil(m)
		if _, err := Load(m.dir, envd); err == nil || !strings.Contains(err.Error(), "`aenv setup`") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestOldAssetsGo(t *testing.T) {
	m, envd := sampleDir(t)
	old := fingerprint("old")
	base := put(t, filepath.Join(m.dir, baseName(old)), "")
	tools := put(t, filepath.Join(m.dir, toolsName(old)), "")
	foreign := put(t, filepath.Join(m.dir, "base-notes.txt"), "")
	var a Assets
	for i := range 2 * spareInitramfs {
		a = must(Load(m.dir, program(t, envd, elf.PT_LOAD, strings.Repeat("x", i))))
	}
	if kept := must(globIn(m.dir, "*.cpio")); len(kept) != 1+spareInitramfs || !slices.Contains(kept, a.Initramfs) {
		t.Errorf("kept %q", kept)
	}
	if files.Exists(base) || !files.Exists(foreign) || files.Exists(tools) || !files.Exists(a.Tools) {
		t.Errorf("kept %v", must(os.ReadDir(m.dir)))
	}
}

func TestFingerprintSeesContentNotHoles(t *testing.T) {
	const size, at = 5 << 20, 3<<20 + 17
	sparse := func(offset int64) string {
		f := must(os.Create(filepath.Join(t.TempDir(), "sparse")))
		must(f.WriteAt([]byte{1}, offset))
		check(t, errors.Join(f.Truncate(size), f.Close()))
		return must(fingerprintFile(f.Name()))
	}
	data := make([]byte, size)
	data[at] = 1
	dense := must(fingerprintFile(put(t, filepath.Join(t.TempDir(), "dense"), string(data))))
	if sparse(at) != dense || sparse(at-1<<20) == dense {
		t.Errorf("dense %s, sparse %s, moved %s", dense, sparse(at), sparse(at-1<<20))
	}
}

func TestUnpackModules(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	put(t, from+"/kernel/a/one.ko.zst", string(compress(t, "zstd", []byte("one"))))
	put(t, from+"/kernel/two.ko.xz", string(compress(t, "xz", []byte("two"))))
	put(t, from+"/kernel/three.ko", "three")
	put(t, from+"/vdso/vdso64.so", "")
	check(t, unpackModules(t.Context(), from, to))
	for path, want := range map[string]string{"a/one.ko": "one", "two.ko": "two", "three.ko": "three"} {
		if got, err := os.ReadFile(to + "/kernel/" + path); string(got) != want {
			t.Errorf("%s holds %q, %v", path, got, err)
		}
	}
	if files.Exists(to + "/vdso") {
		t.Error("copied more than modules")
	}
	put(t, from+"/kernel/bad.ko.zst", "damaged")
	if err := unpackModules(t.Context(), from, to); err == nil || !strings.Contains(err.Error(), "bad.ko.zst") {
		t.Errorf("a damaged module gave %v", err)
	}
}

func TestANewerManifestIsRefusedAndKept(t *testing.T) {
	const newer = `{"kernel": "in another form", "version": 2}`
	dir := t.TempDir()
	path := filepath.Join(dir, manifestName)
	if err := os.WriteFile(path, []byte(newer), 0o644); err != nil {
		t.Fatal(err)
	}
	_, loading := Load(dir, path)
	_, inspecting := Inspect(dir)
	if !errors.Is(loading, format.ErrNewer) || !errors.Is(inspecting, format.ErrNewer) || string(must(os.ReadFile(path))) != newer {
		t.Fatalf("got %v and %v", loading, inspecting)
	}
}
