// Package e2e tests the built programs as users meet them: a server in a network
// namespace with no uplink, real guests, and the published SDKs.
package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/ebpf/nettest"
	"agentenv/internal/e2b"
	"agentenv/internal/failpoint"
	"agentenv/internal/isolate"
	"agentenv/internal/testenv"
)

var (
	must       = testenv.Must
	eventually = testenv.Eventually

	root, _ = filepath.Abs("../..")
	aenv    = filepath.Join(root, "bin/aenv")

	// scratch holds every home. seeded is one that has only a base template.
	scratch, seeded string
)

type suite struct{ *testing.M }

func (s suite) Run() int {
	// Whatever a server leaves running becomes this process's child, and so is found.
	err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	if err == nil {
		scratch, err = os.MkdirTemp("", "aenv-e2e-")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer os.RemoveAll(scratch)
	return s.M.Run()
}

func TestMain(m *testing.M) { isolate.Main(suite{m}) }

// slow skips a test in a short run.
func slow(t testing.TB) {
	if testing.Short() {
		t.Skip("make test-full runs it")
	}
}

// slowInLab is for a test that has a short run on QEMU already.
func slowInLab(t testing.TB) {
	if testenv.InLab() {
		slow(t)
	}
}

// server is an `aenv serve` with a home of its own.
type server struct {
	*e2b.Client
	t         testing.TB
	home, vmm string
	args      []string
	cmd       *exec.Cmd
	exited    chan error
	host      *nettest.Host // where it runs, if that is not the test's own namespace
	cluster   *rig          // if it stands for one
	idle      inventory     // what it has with no sandbox and no snapshot
}

// newServer starts a server. When the test ends, it deletes everything through
// the API and checks that nothing is left, first with the server running and then without.
func newServer(t testing.TB, args ...string) *server {
	if throughGateway != nil {
		return throughGateway.asServer(t, args)
	}
	vmm := testenv.VMM(t)
	s := &server{t: t, vmm: vmm, args: args, home: cloneSeed(t, vmm)}
	before := takeInventory(t, s)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("where the VMMs wait:\n%s", kernelStacks(vmms(t)))
		}
		s.halt()
		if t.Failed() {
			t.Logf("the server's log:\n%s\nthe storage process's:\n%s", s.read("server.log"), s.read("storage.log"))
			// A start clears the devices and routes that the halt left, which would fail the next test too.
			must(t, os.RemoveAll(s.home))
			must(t, os.Rename(cloneSeed(t, vmm), s.home))
			s.start()
			s.stop()
		}
		must(t, os.RemoveAll(s.home))
	})
	s.start()
	s.settle()
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		s.deleteEverything()
		eventually(t, func() error { return takeInventory(t, s).differs(s.idle) })
		s.stop()
		before.repo = s.idle.repo
		eventually(t, func() error { return takeInventory(t, s).differs(before) })
	})
	return s
}

// cloneSeed saves each test the building of the base template.
func cloneSeed(t testing.TB, vmm string) string {
	if seeded == "" {
		seed := &server{t: t, vmm: vmm, home: filepath.Join(scratch, vmm)}
		must(t, os.MkdirAll(seed.home, 0o700))
		defer seed.halt()
		seed.start()
		seed.stop()
		seeded = seed.home
	}
	// The name is as awkward as a user's, and too long for a socket's address.
	home, err := os.MkdirTemp(scratch, "my home, é "+strings.Repeat("x", 80))
	must(t, err)
	must(t, exec.Command("cp", "-al", filepath.Join(seeded, "repo"), home).Run())
	must(t, exec.Command("cp", filepath.Join(seeded, "sandboxes.db"), home).Run())
	return home
}

func (s *server) path(name string) string { return filepath.Join(s.home, name) }

func (s *server) read(name string) string {
	data, _ := os.ReadFile(s.path(name))
	return string(data)
}

func (s *server) command(args ...string) *exec.Cmd {
	cmd := exec.Command(aenv, args...)
	cmd.Env = append(cleanEnv(), "AENV_HOME="+s.home, "AENV_GUEST_DIR="+testenv.GuestDir(s.t), "AENV_DNS="+resolverAddr)
	// Guests that no test asked for would double its time. The other pool is in use, and empties soon.
	if slices.Contains(args, "serve") {
		cmd.Env = append(cmd.Env, "AENV_POOL_WARM=0", "AENV_POOL_IDLE=400ms", failpoint.Variable+"="+s.path("failpoints"))
	}
	if testenv.InLab() {
		cmd.Env = append(cmd.Env, "AENV_BASE_CPUS=1", "AENV_BASE_MEMORY_MB=512")
	} else {
		cmd.Env = append(cmd.Env, "AENV_DISK=fuse")
	}
	if s.vmm == "qemu" { // Firecracker and ublk are left for the server to choose
		cmd.Env = append(cmd.Env, "AENV_VMM=qemu")
	}
	return cmd
}

// cleanEnv has nothing that could send a program to another server.
func cleanEnv() []string {
	return slices.DeleteFunc(os.Environ(), regexp.MustCompile(`(?i)^(e2b_\w+|aenv_\w+|\w+_proxy)=`).MatchString)
}

var (
	servingLine = regexp.MustCompile(`msg=serving url=(\S+)`)
	joinedLine  = regexp.MustCompile(`msg="joined the cluster" node=(\S+)`)
)

// launch is start without the wait.
func (s *server) launch() {
	s.t.Helper()
	listen := "127.0.0.1:0"
	if s.Client != nil {
		listen = strings.TrimPrefix(s.URL, "http://")
	}
	s.spawn(append([]string{"serve", "--listen", listen}, s.args...)...)
}

func (s *server) spawn(args ...string) {
	s.t.Helper()
	log, err := os.OpenFile(s.path("server.log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	must(s.t, err)
	defer log.Close()
	cmd, exited := s.command(args...), make(chan error, 1)
	cmd.Stdout, cmd.Stderr = log, log
	if s.host != nil {
		must(s.t, s.host.Do(cmd.Start))
	} else {
		must(s.t, cmd.Start())
	}
	go func() { exited <- cmd.Wait() }()
	s.cmd, s.exited = cmd, exited
}

func (s *server) start() {
	s.t.Helper()
	earlier := len(s.read("server.log"))
	s.launch()
	s.awaitServing(earlier)
}

// awaitServing reads the log from that offset.
func (s *server) awaitServing(earlier int) {
	s.t.Helper()
	var said string
	eventually(s.t, func() error {
		if said = s.read("server.log")[earlier:]; !servingLine.MatchString(said) && len(s.exited) == 0 {
			return fmt.Errorf("the server has not started:\n%s", said)
		}
		return nil
	})
	disks := map[bool]string{true: "served by ublk", false: "served by FUSE"}[testenv.InLab()]
	for _, want := range []string{"msg=serving", "sandboxes run on " + s.vmm, disks} {
		if !strings.Contains(said, want) {
			s.t.Fatalf("the server did not say %q:\n%s", want, s.read("server.log")[earlier:])
		}
	}
	s.Client = e2b.NewClient(servingLine.FindStringSubmatch(said)[1], strings.TrimSpace(s.read("api-key")))
	if s.host != nil {
		s.HTTP.Transport = from(s.host)
	}
}

func (s *server) signal(signal syscall.Signal) error {
	_ = s.cmd.Process.Signal(signal) // if it has exited, its status says why
	err := <-s.exited
	s.cmd = nil
	return err
}

func (s *server) stop() {
	s.t.Helper()
	must(s.t, s.signal(syscall.SIGTERM))
}

func (s *server) restart() {
	s.t.Helper()
	if s.cluster != nil {
		s.cluster.restartAll()
		return
	}
	s.stop()
	s.start()
}

// crash kills the API daemon alone.
func (s *server) crash() {
	if err := s.signal(syscall.SIGKILL); err == nil || err.Error() != "signal: killed" {
		s.t.Fatalf("the killed server ended with %v", err)
	}
}

// halt is as near as a test comes to a power cut: every process dies, and staging is gone.
func (s *server) halt() {
	if s.cmd != nil {
		_ = s.signal(syscall.SIGKILL)
	}
	eventually(s.t, func() error {
		left := slices.DeleteFunc(descendants(s.t), func(p process) bool { return p.name == "docker-registry" }) // the test's own
		for _, p := range left {
			_ = syscall.Kill(p.pid, syscall.SIGKILL)
		}
		if len(left) > 0 {
			return fmt.Errorf("still running: %v", left)
		}
		return nil
	})
	s.unmount()
}

func (s *server) unmount() {
	for _, mount := range []string{"run/fuse", "run/staging", "run/bpf"} {
		_ = unix.Unmount(s.path(mount), unix.MNT_DETACH) // a clean stop has done it
	}
}

// settle waits for the VM that proved the VMM, and any template that was replaced, to go.
func (s *server) settle() {
	eventually(s.t, func() error {
		s.idle = takeInventory(s.t, s)
		// A manifest, a state, a template and four layers; the two processes; the node's own namespace.
		if i := s.idle; len(i.repo) != 7 || len(i.processes) != 2 || len(i.handles) > 1 ||
			len(i.working) > 0 || slices.ContainsFunc(i.pins, isLinkPin) || slices.ContainsFunc(i.host, isSandboxLink) {
			return fmt.Errorf("a new server has %+v", i)
		}
		return nil
	})
}
