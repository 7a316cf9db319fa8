package vmm_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/ebpf"
	"agentenv/envd/api"
	"agentenv/host/guest"
	"agentenv/internal/cgroup"
	"agentenv/internal/e2b"
	"agentenv/internal/ident"
	"agentenv/internal/isolate"
	"agentenv/internal/testenv"
	"agentenv/layer"
	"agentenv/vmm"
	"agentenv/vmm/firecracker"
	"agentenv/vmm/qemu"
)

func TestMain(m *testing.M) {
	if orders := os.Getenv(ordersVariable); orders != "" {
		log.Fatal(serveUntilKilled(orders))
	}
	isolate.Main(m)
}

var must = testenv.Must

// patience only ends a test that would hang.
const patience = 3 * time.Minute

func soon(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// rig runs one driver on plain files.
type rig struct {
	driver  vmm.Driver
	network *ebpf.Network
	assets  guest.Assets
	home    string
	staging string
	uid     int
}

// image is a snapshot as flat files.
type image struct {
	vmm.Saved
	memory, disk string
}

type guestVM struct {
	vmm.VM
	t    *testing.T
	site vmm.Site
	slot *ebpf.Slot
	spec vmm.Spec
	envd e2b.Envd
	base string // the memory that its next diff is to be laid over
}

var shape = vmm.Shape{CPUs: 1, MemoryMB: 256}

func newRig(t *testing.T) *rig {
	r := &rig{home: t.TempDir(), staging: t.TempDir(), uid: 0x7000_0000}
	t.Cleanup(func() {
		for _, record := range []string{"own", "doomed"} {
			record = filepath.Join(r.home, record)
			cgroups, err := cgroup.Open(record)
			must(t, err)
			must(t, cgroups.Close())
			if left, err := os.ReadFile(record); err == nil {
				t.Errorf("cgroups are left in %s", left)
			}
		}
	})
	var err error
	r.driver, err = openDriver(t.Context(), testenv.VMM(t), r.home, "own")
	must(t, err)
	r.assets, err = guest.Load(testenv.GuestDir(t), "../bin/aenv-envd")
	must(t, err)
	r.network, err = ebpf.Open(ebpf.Config{})
	must(t, err)
	must(t, unix.Mount("staging", r.staging, "tmpfs", 0, ""))
	t.Cleanup(func() { must(t, errors.Join(r.network.Close(), unix.Unmount(r.staging, 0))) })
	return r
}

func openDriver(ctx context.Context, name, home, record string) (vmm.Driver, error) {
	cgroups, err := cgroup.Open(filepath.Join(home, record))
	if err != nil {
		return nil, err
	}
	if name == qemu.Name {
		return qemu.New(ctx, cgroups)
	}
	binary, err := exec.LookPath(name)
	if err != nil {
		return nil, err
	}
	return firecracker.New(ctx, binary, home, cgroups)
}

// overlay writes the data of the sparse files, in turn, to a new one.
func overlay(t *testing.T, paths ...string) string {
	out, err := os.Create(filepath.Join(t.TempDir(), "file"))
	must(t, err)
	defer out.Close()
	must(t, out.Chmod(0o666))
	buf := make([]byte, 1<<20)
	for _, path := range paths {
		in, err := os.Open(path)
		must(t, err)
		l, err := layer.OpenSparse(in)
		must(t, err)
		must(t, out.Truncate(l.Size()))
		for _, e := range l.Extents() {
			_, err := io.CopyBuffer(io.NewOffsetWriter(out, e.Offset), io.NewSectionReader(in, e.Offset, e.Length), buf)
			must(t, err)
		}
		must(t, in.Close())
	}
	return out.Name()
}

// place makes all that a VM has but its VMM.
func (r *rig) place(t *testing.T, from image) *guestVM {
	r.uid++
	slot, err := r.network.Attach(r.uid)
	must(t, err)
	dir, err := os.MkdirTemp(r.staging, "a vm")
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(slot.Close(), os.RemoveAll(dir))) })
	return &guestVM{
		t: t, base: from.memory, slot: slot, site: vmm.Site{UID: r.uid, Net: slot.Namespace(), Dir: dir},
		spec: vmm.Spec{Shape: shape, Disk: overlay(t, from.disk), Tools: r.assets.Tools, Memory: from.memory},
		envd: e2b.Envd{
			HTTP: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}},
			URL:  fmt.Sprintf("http://%s:%d", slot.Addr(), api.Port), Token: ident.Secret(),
		},
	}
}

func (r *rig) start(t *testing.T, from image, version string, launch func(vmm.Spare, vmm.Spec) (vmm.VM, error)) (*guestVM, error) {
	g := r.place(t, from)
	// Every other VMM is started early.
	spare, err := r.driver.Prepare(t.Context(), g.site, version, r.uid%2 == 0)
	if err != nil {
		return nil, err
	}
	if g.VM, err = launch(spare, g.spec); err != nil {
		return nil, err
	}
	t.Cleanup(g.stop)
	g.awaitAnswer()
	return g, nil
}

func (g *guestVM) answers() error {
	ctx, cancel := context.WithTimeout(g.t.Context(), 3*time.Second)
	defer cancel()
	return g.envd.Health(ctx)
}

func (g *guestVM) awaitAnswer() {
	must(g.t, g.slot.Ready())
	testenv.Eventually(g.t, g.answers)
}

func (r *rig) boot(t *testing.T) *guestVM {
	zeros := overlay(t)
	must(t, os.Truncate(zeros, shape.MemoryBytes()))
	g, err := r.start(t, image{memory: zeros, disk: r.assets.Base}, r.driver.Version(), func(spare vmm.Spare, spec vmm.Spec) (vmm.VM, error) {
		return spare.Boot(soon(t), spec, vmm.Kernel{Image: r.assets.Kernel, Initramfs: r.assets.Initramfs})
	})
	must(t, err)
	must(t, g.envd.Control(soon(t), api.RouteRoot, nil))
	must(t, g.envd.Init(soon(t)))
	return g
}

func (r *rig) tryRestore(t *testing.T, from image) (*guestVM, error) {
	return r.start(t, from, from.Version, func(spare vmm.Spare, spec vmm.Spec) (vmm.VM, error) {
		return spare.Restore(soon(t), spec, from.Saved)
	})
}

func (r *rig) restore(t *testing.T, from image) *guestVM {
	g, err := r.tryRestore(t, from)
	must(t, err)
	must(t, g.envd.Init(soon(t)))
	return g
}

func (g *guestVM) stop() {
	g.Kill()
	g.awaitExit()
}

func (g *guestVM) expect(command, want string) {
	g.t.Helper()
	got, err := g.envd.Run(soon(g.t), command)
	if err != nil {
		g.t.Fatal(g.Explain(fmt.Errorf("%s: %w", command, err)))
	}
	if got != want {
		g.t.Fatalf("%s printed %q, want %q", command, got, want)
	}
}

func (g *guestVM) save() vmm.Diff {
	must(g.t, g.Freeze(soon(g.t)))
	diff, err := g.Save(soon(g.t))
	must(g.t, err)
	return diff
}

// capture takes a diff, and lays it over what the driver says that it is against.
func (g *guestVM) capture() image {
	diff := g.save()
	if diff.Base == vmm.SinceStart {
		g.base = g.spec.Memory
	}
	g.base = overlay(g.t, g.base, diff.Path)
	taken := image{diff.Saved, g.base, overlay(g.t, g.spec.Disk)}
	must(g.t, os.Remove(diff.Path))
	must(g.t, g.Thaw(soon(g.t)))
	return taken
}

// note adds a word to a file in memory, and to one on the disk alone.
func note(word string) string {
	return fmt.Sprintf("echo %s | tee -a /dev/shm/notes >>/notes; sync; echo 1 >/proc/sys/vm/drop_caches", word)
}

const notes = "echo $(</dev/shm/notes) / $(</notes)"

func TestContract(t *testing.T) {
	r := newRig(t)
	booted := r.boot(t)
	booted.expect(note("boot"), "")
	first := booted.capture()
	booted.expect(note("on"), "")
	booted.expect(notes, "boot on / boot on\n")
	booted.stop()

	t.Run("clones share a memory file and diverge alone", func(t *testing.T) {
		a, b := r.restore(t, first), r.restore(t, first)
		a.expect(note("a"), "")
		b.expect(note("b"), "")
		a.expect(notes, "boot a / boot a\n")
		b.expect(notes, "boot b / boot b\n")
	})

	t.Run("diffs chain, and one that is not taken joins the next", func(t *testing.T) {
		g := r.restore(t, first)
		g.expect(note("taken"), "")
		g.capture()
		g.expect("head -c 4M /dev/urandom >/dev/shm/big; cksum </dev/shm/big >/dev/shm/sum; "+note("left"), "")
		g.save()
		must(t, g.Thaw(soon(t)))
		g.expect(note("last"), "")
		last := g.capture()
		g.stop()
		r.restore(t, last).expect("cksum </dev/shm/big | cmp - /dev/shm/sum && "+notes, "boot taken left last / boot taken left last\n")
	})

	t.Run("a damaged state is refused", func(t *testing.T) {
		damaged := first
		damaged.State = first.State[:len(first.State)/2]
		if _, err := r.tryRestore(t, damaged); err == nil || !strings.Contains(err.Error(), "last output") {
			t.Fatalf("got %v, want an error with the VMM's output", err)
		}
	})

	t.Run("a guest's panic ends its VMM and is explained", func(t *testing.T) {
		g := r.restore(t, first)
		g.expect(flood, "")
		g.panic()
		g.awaitExit()
		says(t, g.Explain(errors.New("it died")), "ended (exit status 0)", "Kernel panic")
	})

	t.Run("confinement", func(t *testing.T) { testConfinement(t, r, first) })
	t.Run("adoption", func(t *testing.T) { testAdoption(t, r, first) })
}

// flood writes more to the console than the host has room for.
const flood = "printf %070000d 0 >/dev/console"

func (g *guestVM) panic() {
	go func() { _, _ = g.envd.Run(g.t.Context(), "echo c >/proc/sysrq-trigger") }()
}

func (g *guestVM) awaitExit() {
	select {
	case <-g.Done():
	case <-time.After(patience):
		g.t.Fatal(g.Explain(errors.New("the VMM has not exited")))
	}
}

func says(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Fatalf("got %v, want an error with %q", err, text)
		}
	}
}
