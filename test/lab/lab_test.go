package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"agentenv/test/lab/internal/inside"
)

// asLab makes the test binary the lab, so that no test has to build one.
const asLab = "AENV_TEST_AS_LAB"

func TestMain(m *testing.M) {
	if os.Getenv(asLab) != "" || inside.IsInit() {
		main()
	}
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func lab(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	cmd := exec.CommandContext(t.Context(), self, append([]string{"-emulate"}, args...)...)
	cmd.Env = append(os.Environ(), asLab+"=1")
	return cmd
}

// machineLab is lab for a test that boots a machine.
func machineLab(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	switch {
	case testing.Short():
		t.Skip("boots a machine")
	case os.Getenv("AENV_LAB") != "":
		t.Skip("a machine emulated in the lab would be too slow")
	case os.Getenv("AENV_GUEST_DIR") == "" || os.Geteuid() != 0:
		t.Skipf("%s needs root and AENV_GUEST_DIR", t.Name())
	}
	return lab(t, args...)
}

func statusOf(t *testing.T, err error) int {
	t.Helper()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	must(t, err)
	return 0
}

func wantEnd(t *testing.T, cmd *exec.Cmd, status int, texts ...string) {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if got := statusOf(t, err); got != status {
		t.Errorf("%q: status %d, want %d:\n%s", cmd.Args[1:], got, status, out)
	}
	for _, text := range texts {
		if !strings.Contains(string(out), text) {
			t.Errorf("%q: no %q in:\n%s", cmd.Args[1:], text, out)
		}
	}
}

func TestBadInput(t *testing.T) {
	wantEnd(t, lab(t, "-cpus", "0", "true"), statusFailed, "-cpus")
	wantEnd(t, lab(t, "-memory", "1", "true"), statusFailed, "-memory")
	wantEnd(t, lab(t, "-timeout", "-1s", "true"), statusFailed, "-timeout")
	wantEnd(t, lab(t, "no-such-command"), statusNotFound, "no-such-command")
	t.Setenv("AENV_GUEST_DIR", "")
	wantEnd(t, lab(t, "true"), statusFailed, "AENV_GUEST_DIR")
}

func TestTailKeepsTheLastWholeLines(t *testing.T) {
	var console tail
	for i := range 10000 {
		fmt.Fprintf(&console, "line %d\r\n", i)
	}
	text := console.String()
	if len(text) > tailSize || !strings.HasPrefix(text, "line ") || !strings.HasSuffix(text, "\nline 9998\nline 9999") {
		t.Errorf("%d bytes, from %q to %q", len(text), text[:20], text[len(text)-20:])
	}
}

// surroundings fails at the first promise that the lab does not keep. Its
// arguments are the host's time and the command's directory.
const surroundings = `
set -eE
trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR
test "$(id -u) $AENV_LAB $GREETING $PWD" = "0 1 two words $2"
test $(($(date +%s) - $1)) -ge 0 -a $(($(date +%s) - $1)) -lt 600
test "$(cat kept)" = host
echo lab >kept; echo lab >made
test "$(cat kept)" = lab
mkdir /run/host; mount -t virtiofs host /run/host; mount -o remount,rw /run/host
if (echo lab >"/run/host$PWD/kept") 2>/dev/null; then false; fi
test "$(findmnt -no FSTYPE -T "$TMPDIR")" = ext4
truncate -s 256G "$TMPDIR/sparse"
test "$(ls /sys/class/net) $(cat /sys/class/net/lo/flags)" = "lo 0x9"
test "$(cat /sys/module/kvm_amd/parameters/npt)" = Y
ls /dev/{kvm,ublk-control,fuse,net/tun,pts/ptmx,shm} /sys/fs/cgroup/cgroup.procs >/dev/null
if test -d /sys/module/veth; then false; fi
ip link add name one type veth peer name two
unshare -m sh -ec 'mount --rbind / /mnt; cd /mnt; pivot_root . mnt'
sleep 1000 &
cat
echo done >&2
exit 7
`

func TestSurroundings(t *testing.T) {
	dir := t.TempDir()
	kept := filepath.Join(dir, "kept")
	must(t, os.WriteFile(kept, []byte("host"), 0o644))
	input := make([]byte, 2<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(input) // never fails
	var stdout, stderr bytes.Buffer
	cmd := machineLab(t, "bash", "-c", surroundings, "bash", fmt.Sprint(time.Now().Unix()), dir)
	cmd.Dir, cmd.Env = dir, append(cmd.Env, "GREETING=two words", "TMPDIR="+dir)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(input), &stdout, &stderr
	if status := statusOf(t, cmd.Run()); status != 7 || stderr.String() != "done\n" {
		t.Fatalf("status %d: %s", status, &stderr)
	}
	if !bytes.Equal(stdout.Bytes(), input) {
		t.Errorf("%d bytes came back changed, as %d", len(input), stdout.Len())
	}
	files, err := os.ReadDir(dir)
	must(t, err)
	if text, err := os.ReadFile(kept); string(text) != "host" || len(files) != 1 {
		t.Errorf("the host has %v, with %q, %v", files, text, err)
	}
}

func TestPanicIsAFailure(t *testing.T) {
	wantEnd(t, machineLab(t, "sh", "-c", "echo c >/proc/sysrq-trigger"), statusFailed, "without the command's status", "Kernel panic")
}

func TestTimeout(t *testing.T) {
	wantEnd(t, machineLab(t, "-timeout", "1s", "sleep", "1000"), statusTimeout, "timed out after 1s", "console")
}

func TestAFrozenMachineIsNoticed(t *testing.T) {
	cmd := machineLab(t, "-silence", "30s", "-again", "sh", "-c", "echo ready; sleep 1000")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	machines := 0
	for lines := bufio.NewScanner(out); lines.Scan(); machines++ {
		for _, child := range children(t, cmd.Process.Pid) {
			must(t, unix.PidfdSendSignal(int(child.Fd), unix.SIGSTOP, nil, 0))
		}
	}
	if status := statusOf(t, cmd.Wait()); status != statusFailed || machines != 2 || strings.Count(stderr.String(), "monitor does not answer") != 2 {
		t.Errorf("status %d after %d machines:\n%s", status, machines, &stderr)
	}
}

func TestAFrozenProcessorIsDescribed(t *testing.T) {
	const halt = "echo 0 >/proc/sys/kernel/panic; echo c >/proc/sysrq-trigger"
	wantEnd(t, machineLab(t, "-silence", "30s", "sh", "-c", halt), statusFailed, "has frozen", "RIP=ffffffff", "IRR")
}

// The port holds 128 messages, so the later ones arrive only if init reads them. The
// machine's own beats make up for none: they would take longer than the timeout.
func TestAnIdleMachineIsNudged(t *testing.T) {
	const await = `
port=$(grep -lx nudge /sys/class/virtio-ports/*/name)
device=$(basename "$(readlink -f "${port%/name}/device")")
count() { awk "/$device-/ { n += \$2 } END { print n + 0 }" /proc/interrupts; }
want=$(($(count) + 300))
until test "$(count)" -ge $want; do sleep 2; done
echo nudged`
	wantEnd(t, machineLab(t, "-timeout", "3m", "sh", "-ec", await), 0, "nudged")
}

// startAndAwait starts cmd and waits for its first line.
func startAndAwait(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	cmd.Stderr = os.Stderr
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	_, err = bufio.NewReader(out).ReadString('\n')
	must(t, err)
}

// children returns a descriptor for each child, which is readable once it has ended.
func children(t *testing.T, pid int) (fds []unix.PollFd) {
	t.Helper()
	stats, err := filepath.Glob("/proc/[0-9]*/status")
	must(t, err)
	for _, path := range stats {
		if text, _ := os.ReadFile(path); !bytes.Contains(text, fmt.Appendf(nil, "\nPPid:\t%d\n", pid)) {
			continue
		}
		child, err := strconv.Atoi(filepath.Base(filepath.Dir(path)))
		must(t, err)
		fd, err := unix.PidfdOpen(child, 0)
		must(t, err)
		t.Cleanup(func() { unix.Close(fd) })
		fds = append(fds, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	}
	return fds
}

func TestSignalsLeaveNoProcess(t *testing.T) {
	for sig, want := range map[unix.Signal]int{unix.SIGTERM: 9, unix.SIGKILL: -1} {
		t.Run(sig.String(), func(t *testing.T) {
			cmd := machineLab(t, "sh", "-c", "trap 'exit 9' TERM; echo ready; while :; do sleep 0.1; done 2>&1")
			startAndAwait(t, cmd)
			processes := children(t, cmd.Process.Pid)
			if len(processes) != 2 {
				t.Errorf("%d processes, want QEMU and virtiofsd", len(processes))
			}
			must(t, cmd.Process.Signal(sig))
			if status := statusOf(t, cmd.Wait()); status != want {
				t.Errorf("status %d, want %d", status, want)
			}
			for i := range processes {
				n, err := unix.Poll(processes[i:i+1], 60_000)
				for errors.Is(err, unix.EINTR) {
					n, err = unix.Poll(processes[i:i+1], 60_000)
				}
				if n != 1 {
					t.Errorf("a process is left (%v)", err)
				}
			}
		})
	}
}

func TestShellHasATerminal(t *testing.T) {
	cmd := machineLab(t)
	cmd.Env = append(cmd.Env, "HOME="+t.TempDir())
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 31, Cols: 97})
	must(t, err)
	defer terminal.Close()
	_, err = io.WriteString(terminal, "stty size; sleep 1000 & exit 5\n")
	must(t, err)
	out, _ := io.ReadAll(terminal) // ends with EIO
	if status := statusOf(t, cmd.Wait()); status != 5 || !bytes.Contains(out, []byte("31 97")) {
		t.Errorf("status %d:\n%s", status, out)
	}
}
