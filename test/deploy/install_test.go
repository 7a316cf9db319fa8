package deploy

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// These are refused before the script looks at the host.
func TestInstallRefusesBadArguments(t *testing.T) {
	dir := t.TempDir()
	write(t, filepath.Join(dir, "alone/a.tar.gz"), "a")
	write(t, filepath.Join(dir, "a.tar.gz"), "a")
	write(t, filepath.Join(dir, "SHA256SUMS"), strings.Repeat("0", 64)+"  a.tar.gz\n")
	for why, args := range map[string][]string{
		"there is no archive":          {filepath.Join(dir, "b.tar.gz")},
		"to check the archive against": {filepath.Join(dir, "alone/a.tar.gz")},
		"does not match":               {filepath.Join(dir, "a.tar.gz")},
		"install.sh --uninstall":       {"--purge"},
		"install.sh ARCHIVE":           {"a.tar.gz", "b.tar.gz"},
	} {
		if _, err := try(command(nil, "deploy/install.sh", args...)); err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("%q: want a failure with %q, got %v", args, why, err)
		}
	}
}

// Debian 13's systemd has DelegateSubgroup, as Ubuntu 24.04's has. Debian 12's has not.
func TestInstall(t *testing.T) {
	slow(t)
	first, second := dist(t, "v1.0.0", "PLATFORMS=linux/amd64"), dist(t, "v1.1.0", "PLATFORMS=linux/amd64")
	for _, suite := range []string{"trixie", "bookworm"} {
		t.Run(suite, func(t *testing.T) {
			vmm := "qemu"
			m := newMachine(t, suite, func(tree string) {
				run(t, "cp", "-r", first, filepath.Join(tree, "root/first"))
				run(t, "cp", "-r", unpack(t, second, "aenv-server-v1.1.0-linux-amd64"), filepath.Join(tree, "root/second"))
				if path, err := exec.LookPath("firecracker"); err == nil {
					vmm = "firecracker"
					run(t, "cp", path, filepath.Join(filepath.Dir(path), "jailer"), filepath.Join(tree, "usr/local/bin"))
				}
				write(t, filepath.Join(tree, "var/lib/aenv/aenv.toml"), "base_cpus = 1\nbase_memory_mb = 512\npool_warm = 0\npool_spare = 0\n")
				write(t, filepath.Join(tree, "etc/default/aenv"), fmt.Sprintf("# Saved on Windows.\r\nAENV_VMM = %q\r\n", vmm))
			})
			liveWithTheService(t, m, vmm)
		})
	}
}

func liveWithTheService(t *testing.T, m *machine, vmm string) {
	const (
		install = "second/deploy/install.sh first/aenv-server-v1.0.0-linux-amd64.tar.gz"
		server  = "systemctl show --value --property MainPID aenv"
		running = "/proc/$(" + server + ")/exe version | grep -o 'v1[.0-9]* '"
		// Each VMM's process, and the limits of its cgroup.
		vmms = `for group in $(find /sys/fs/cgroup -name 'vm-*' | sort); do
  if grep . $group/cgroup.procs; then cat $group/{cpu,pids,memory}.max; fi
done`
	)
	m.refuses("cp -r second /tmp/; setpriv --reuid 65534 /tmp/second/deploy/install.sh", "needs root")
	m.sh(install)
	m.sh("journalctl -t aenv >log; cat log; grep -q 'sandboxes run on " + vmm + "' log; ! grep 'without these cgroup limits' log")
	id := m.sh("aenv start -d --timeout 5h")
	ask := fmt.Sprintf("aenv exec %s bash -c '%s'", id, askWitness)
	m.sh(fmt.Sprintf("aenv exec %s bash -c '%s'", id, startWitness))
	witness, pid, guests := m.sh(ask), m.sh(server), m.sh(vmms)
	if strings.Count(guests, "\n") != 3 || strings.Contains(guests, "max") {
		t.Fatalf("want one VMM with three limits, got %q", guests)
	}
	expect(t, "what udev found on guests' disks", m.sh("udevadm settle; find /dev/disk -lname '*ublk*'; dmesg | grep 'error.*ublk' || true"), "")
	survives := func(what string) {
		t.Helper()
		expect(t, "the sandbox's process after "+what, m.sh(ask), witness)
	}
	runsOn := func(what string) {
		t.Helper()
		earlier := pid
		if pid = m.sh(server); pid == earlier {
			t.Fatalf("%s left the server as it was", what)
		}
		m.sh("for _ in {1..120}; do [[ $(" + vmms + ") == '" + guests + "' ]] && exit; sleep 1; done; " + vmms + "; exit 1") // a start tries a VM of its own
		survives(what)
	}

	m.sh(install)
	expect(t, "the server after a second install", m.sh(server), pid)

	m.sh("systemctl restart aenv")
	runsOn("a restart")

	m.sh("kill -KILL " + pid + "; until [[ $(" + server + ") != " + pid + " ]] && systemctl -q is-active aenv; do sleep 1; done")
	runsOn("a crash")

	m.sh("echo >>second/bin/aenv-envd; second/deploy/install.sh") // as in most releases, the guest's daemon differs too
	runsOn("an upgrade")
	expect(t, "the version after an upgrade", m.sh(running), "v1.1.0")

	m.refuses(`cp -r second broken; printf '#!/bin/sh\n[ "$1" != serve ]\n' >broken/bin/aenv; broken/deploy/install.sh`, "the earlier one is running again")
	runsOn("a failed upgrade")
	expect(t, "the version after a failed upgrade", m.sh(running), "v1.1.0")

	// With guests and no server, there is nothing to pause them.
	m.sh("cp /etc/default/aenv variables; echo AENV_LISTEN=nowhere >>/etc/default/aenv; ! systemctl restart aenv")
	m.refuses("second/deploy/install.sh --uninstall", "nothing was removed")
	m.sh("cp variables /etc/default/aenv; systemctl start aenv")
	runsOn("a start that failed")

	// One VMM is then an earlier server's, and one this server's.
	child := m.sh("aenv fork --timeout 5h " + id)
	m.reboot()
	m.sh("systemctl is-active aenv")
	survives("a reboot")
	expect(t, "the child's process after a reboot", m.sh(strings.Replace(ask, id, child, 1)+"; aenv rm "+child+" >&2"), witness)

	m.sh("second/deploy/install.sh --uninstall; second/deploy/install.sh --uninstall")
	expect(t, "what an uninstall left", m.sh(vmms+`; find /usr/local /etc/systemd /etc/udev /etc/modules-load.d -name '*aenv*'
pgrep -af 'storage[-]process' || true; grep aenv /proc/mounts || true`), "")
	m.sh("second/deploy/install.sh")
	survives("an uninstall and an install")
}
