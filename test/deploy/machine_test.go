package deploy

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"agentenv/host/guest"
	"agentenv/internal/testenv"
)

// machine is a VM with no network device, which boots a disk into systemd. Like the lab, it
// has the guest's kernel and emulates AMD's virtualization. test/lab says why its options are so.
type machine struct {
	t            *testing.T
	disk, kernel string
	exited       <-chan struct{}
	conn         net.Conn
	replies      *bufio.Reader
}

// The machine runs each line that comes on its second serial port, and answers with a line.
const (
	shellScript = `exec <>/dev/ttyS1 >&0
stty raw -echo
echo ready
while read -r line; do
  bash -eo pipefail -c "$(base64 -d <<<"$line")" </dev/null >/run/out 2>/run/err
  echo "$?,$(base64 -w0 /run/out),$(base64 -w0 /run/err)"
done
`
	shellUnit = "[Service]\nExecStart=/bin/bash /shell.sh\nUser=root\nWorkingDirectory=/root\n"
)

// newMachine boots a prepared tree that has the guest's files, which take a mirror to make, and whatever fill adds.
func newMachine(t *testing.T, suite string, fill func(tree string)) *machine {
	assets, err := guest.Inspect(testenv.GuestDir(t))
	must(t, err)
	dir := scratch(t)
	tree, m := filepath.Join(dir, "tree"), &machine{t: t, disk: filepath.Join(dir, "disk"), kernel: assets.Kernel}
	run(t, "cp", "-al", prepared(t, suite), tree)
	for from, to := range map[string]string{assets.Modules: "usr/lib/modules", testenv.GuestDir(t): "var/lib/aenv"} {
		must(t, os.MkdirAll(filepath.Join(tree, to), 0o755))
		run(t, "cp", "-al", from, filepath.Join(tree, to))
	}
	write(t, filepath.Join(tree, "shell.sh"), shellScript)
	write(t, filepath.Join(tree, "etc/systemd/system/shell.service"), shellUnit)
	run(t, "systemctl", "--root", tree, "add-wants", "multi-user.target", "shell.service")
	fill(tree)
	run(t, "mke2fs", "-q", "-t", "ext4", "-E", "assume_storage_prezeroed=1,nodiscard", "-d", tree, m.disk, "40G")
	m.boot()
	return m
}

func (m *machine) boot() {
	t := m.t
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer l.Close()
	bogomips, err := strconv.ParseFloat(regexp.MustCompile(`bogomips\s*: (\S+)`).FindStringSubmatch(read(t, "/proc/cpuinfo"))[1], 64)
	must(t, err)
	m.exited = background(t, exec.Command("qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
		"-M", "q35,sata=off,smbus=off,i8042=off", "-m", "4096", "-accel", "tcg,thread=single,tb-size=512",
		"-cpu", "max,la57=off,erms=off,fsrm=off,avx=off,avx2=off,fma=off,f16c=off,vaes=off",
		"-serial", "stdio", "-serial", "tcp:"+l.Addr().String(),
		// The kernel has this driver built in, so it needs no initramfs.
		"-drive", "if=none,id=root,format=raw,cache=unsafe,file="+m.disk, "-device", "nvme,drive=root,serial=root",
		"-kernel", m.kernel, "-append", "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet systemd.show_status=1 systemd.firstboot=0 "+
			"systemd.mask=serial-getty@ttyS0.service systemd.mask=timers.target oops=panic panic=-1 mitigations=off init_on_alloc=0 "+
			"cryptomgr.notests audit=0 nowatchdog rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable no_timer_check clearcpuid=cx16 "+
			fmt.Sprint("kvm_amd.npt=1 tsc_early_khz=", int(bogomips*500))))
	must(t, l.SetDeadline(time.Now().Add(time.Minute)))
	conn, err := l.Accept()
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	m.conn, m.replies = conn, bufio.NewReader(conn)
	expect(t, "the machine's first words", m.reply(), "ready")
	m.sh("systemctl is-system-running --wait || systemctl --failed")
}

// reboot goes by way of an ordinary shutdown.
func (m *machine) reboot() {
	m.sh("systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl reboot")
	select {
	case <-m.exited:
	case <-time.After(15 * time.Minute):
		m.t.Fatal("the machine did not shut down")
	}
	m.boot()
}

func (m *machine) reply() string {
	m.t.Helper()
	must(m.t, m.conn.SetDeadline(time.Now().Add(15*time.Minute)))
	line, err := m.replies.ReadString('\n')
	must(m.t, err)
	return strings.TrimSpace(line)
}

// try runs a script as root, and returns its output.
func (m *machine) try(script string) (string, error) {
	m.t.Helper()
	start := time.Now()
	_, err := fmt.Fprintln(m.conn, base64.StdEncoding.EncodeToString([]byte(script)))
	must(m.t, err)
	parts := strings.Split(m.reply(), ",")
	expect(m.t, "the parts of a reply", len(parts), 3)
	stdout, err := base64.StdEncoding.DecodeString(parts[1])
	must(m.t, err)
	stderr, err := base64.StdEncoding.DecodeString(parts[2])
	must(m.t, err)
	m.t.Logf("%s (%v)\n%s%s", script, time.Since(start).Round(time.Second), stdout, stderr)
	if parts[0] != "0" {
		err = fmt.Errorf("status %s: %s", parts[0], stderr)
	}
	return strings.TrimSpace(string(stdout)), err
}

func (m *machine) sh(script string) string {
	m.t.Helper()
	out, err := m.try(script)
	if err != nil {
		_, _ = m.try("journalctl --lines 80 --no-pager; systemd-cgls --no-pager") // which is logged
		m.t.Fatal(err)
	}
	return out
}

// refuses runs a script that is to fail, and to say why.
func (m *machine) refuses(script, why string) {
	m.t.Helper()
	if _, err := m.try(script); err == nil || !strings.Contains(err.Error(), why) {
		m.t.Fatalf("want a failure with %q, got %v", why, err)
	}
}
