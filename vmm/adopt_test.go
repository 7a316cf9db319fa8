package vmm_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/testenv"
	"agentenv/vmm"
	"agentenv/vmm/jail"
)

// ordersVariable makes the test's program a server of one VM, for a test to kill.
const ordersVariable = "AENV_TEST_ORDERS"

type orders struct {
	VMM, Home, Dir string
	UID            int
	Spec           vmm.Spec
	State          string // the file to restore; with none it adopts
}

// serveUntilKilled prints its VMM's pid. Given a line, it dies in the middle of a save.
func serveUntilKilled(text string) error {
	ctx := context.Background()
	var o orders
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		return err
	}
	vm, err := o.follow(ctx)
	if err != nil {
		return err
	}
	fmt.Println(vm.PID())
	if _, err := bufio.NewReader(os.Stdin).ReadString('\n'); err != nil {
		return err
	}
	if err := vm.Freeze(ctx); err != nil {
		return err
	}
	go func() { _, _ = vm.Save(ctx) }()
	for st := (unix.Stat_t{}); st.Blocks == 0; time.Sleep(100 * time.Microsecond) {
		_ = unix.Stat(filepath.Join(o.Dir, "diff"), &st)
	}
	return unix.Kill(os.Getpid(), unix.SIGKILL)
}

func (o orders) follow(ctx context.Context) (vmm.VM, error) {
	driver, err := openDriver(ctx, o.VMM, o.Home, "doomed")
	if err != nil {
		return nil, err
	}
	if o.State == "" {
		return driver.Adopt(ctx, vmm.Site{Dir: o.Dir}, driver.Version(), shape)
	}
	state, err := os.ReadFile(o.State)
	if err != nil {
		return nil, err
	}
	spare, err := driver.Prepare(ctx, vmm.Site{UID: o.UID, Net: os.NewFile(3, "net"), Dir: o.Dir}, driver.Version(), true)
	if err != nil {
		return nil, err
	}
	return spare.Restore(ctx, o.Spec, vmm.Saved{Version: driver.Version(), State: state})
}

// doomed is such a server.
type doomed struct {
	t     *testing.T
	cmd   *exec.Cmd
	input io.Writer
	vmm   int
}

func (r *rig) serve(g *guestVM, state []byte) *doomed {
	t := g.t
	o := orders{VMM: r.driver.Name(), Home: r.home, Dir: g.site.Dir, UID: g.site.UID, Spec: g.spec}
	if state != nil {
		o.State = filepath.Join(t.TempDir(), "state")
		must(t, os.WriteFile(o.State, state, 0o600))
	}
	text, err := json.Marshal(o)
	must(t, err)
	d := &doomed{t: t, cmd: exec.CommandContext(soon(t), "/proc/self/exe")}
	d.cmd.Env, d.cmd.Stderr, d.cmd.ExtraFiles = append(os.Environ(), ordersVariable+"="+string(text)), os.Stderr, []*os.File{g.site.Net}
	d.input, err = d.cmd.StdinPipe()
	must(t, err)
	output, err := d.cmd.StdoutPipe()
	must(t, err)
	must(t, d.cmd.Start())
	t.Cleanup(func() { must(t, jail.KillOrphans(r.staging, func(dir string) bool { return dir != g.site.Dir })) })
	_, err = fmt.Fscan(output, &d.vmm)
	must(t, err)
	return d
}

func (r *rig) restoreElsewhere(t *testing.T, from image) (*guestVM, *doomed) {
	g := r.place(t, from)
	d := r.serve(g, from.State)
	g.awaitAnswer()
	must(t, g.envd.Init(soon(t)))
	return g, d
}

func (d *doomed) kill() {
	must(d.t, d.cmd.Process.Kill())
	says(d.t, d.cmd.Wait(), "signal: killed")
}

func (d *doomed) dieSaving() {
	_, err := fmt.Fprintln(d.input)
	must(d.t, err)
	says(d.t, d.cmd.Wait(), "signal: killed")
}

func (d *doomed) dieHolding() {
	must(d.t, unix.Kill(d.vmm, unix.SIGSTOP))
	awaitState(d.t, d.vmm, "T")
	d.kill()
}

// awaitState waits for a process to be in a state, and takes one that has been reaped for a zombie.
func awaitState(t *testing.T, pid int, state string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if strings.Contains(string(status), "State:\t"+state) || state == "Z" && len(status) == 0 {
			return nil
		}
		return fmt.Errorf("process %d is not in state %s: %s", pid, state, status)
	})
}

func (r *rig) adopt(g *guestVM) (err error) {
	g.VM, err = r.driver.Adopt(soon(g.t), vmm.Site{Dir: g.site.Dir}, r.driver.Version(), shape)
	return err
}

func (r *rig) expectGone(g *guestVM, texts ...string) {
	g.t.Helper()
	err := r.adopt(g)
	if says(g.t, err, texts...); !errors.Is(err, vmm.ErrGone) {
		g.t.Fatalf("got %v, want ErrGone", err)
	}
}

func testAdoption(t *testing.T, r *rig, first image) {
	t.Run("a guest runs on through two servers' deaths, and is captured whole", func(t *testing.T) {
		g, server := r.restoreElsewhere(t, first)
		server.dieHolding()
		g.expect(flood+"; "+note("alone"), "")
		var console unix.Stat_t
		if must(t, unix.Stat(filepath.Join(g.site.Dir, "console"), &console)); console.Blocks == 0 || console.Blocks*512 > 68<<10 {
			t.Fatalf("the console takes %d bytes", console.Blocks*512)
		}
		r.serve(g, nil).dieHolding()
		g.expect("head -c 16M /dev/zero | tr '\\0' x >/dev/shm/big; cksum </dev/shm/big >/dev/shm/sum; "+note("cut"), "")
		r.serve(g, nil).dieSaving()

		must(t, r.adopt(g))
		if g.PID() != server.vmm || g.answers() == nil {
			t.Fatalf("process %d was adopted for %d, or is not frozen", g.PID(), server.vmm)
		}
		must(t, jail.KillOrphans(r.staging, func(dir string) bool { return dir == g.site.Dir }))
		must(t, g.Thaw(soon(t)))
		must(t, g.Thaw(soon(t)))
		g.expect(note("adopted"), "")
		if ranges, err := g.SpareRanges(); err != nil || ranges == 0 {
			t.Fatalf("the balloon has %d ranges to spare, %v", ranges, err)
		}
		last := g.capture()
		g.panic()
		g.awaitExit()
		says(t, g.Explain(errors.New("it died")), "ended", "Kernel panic")
		r.restore(t, last).expect("cksum </dev/shm/big | cmp - /dev/shm/sum && "+notes, "boot alone cut adopted / boot alone cut adopted\n")
	})

	t.Run("a panic with no server is told, and a reused pid is not taken", func(t *testing.T) {
		g, server := r.restoreElsewhere(t, first)
		server.kill()
		g.panic()
		awaitState(t, server.vmm, "Z")
		r.expectGone(g, "Kernel panic")

		other, server := r.restoreElsewhere(t, first)
		server.kill()
		for _, pid := range []int{server.vmm, os.Getpid(), -1} {
			must(t, os.WriteFile(filepath.Join(g.site.Dir, "pid"), fmt.Append(nil, pid), 0o600))
			r.expectGone(g, "Kernel panic")
		}
		r.expectGone(r.place(t, first))

		// One that cannot be adopted in time is left for another try.
		late, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := r.driver.Adopt(late, other.site, r.driver.Version(), shape); err == nil || errors.Is(err, vmm.ErrGone) {
			t.Fatalf("a late adoption gave %v", err)
		}
		must(t, r.adopt(other))
		must(t, jail.KillOrphans(r.staging, nil))
		other.awaitExit()
	})
}
