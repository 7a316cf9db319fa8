package standin

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"agentenv/envd/api"
	"agentenv/internal/isolate"
)

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "sudo" {
		if err := Sudo(os.Args[1:]); err != nil {
			fmt.Print(err)
		}
		return
	}
	isolate.Main(m)
}

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func TestReadyTools(t *testing.T) {
	dir := t.TempDir()
	check(t, WriteReadyTools(dir, "/bin/bash"), os.Symlink("/bin/sleep", dir+"/my-daemon"))
	daemon := exec.Command(dir+"/my-daemon", "987")
	check(t, daemon.Start())
	defer func() { _, _ = daemon.Process.Kill(), daemon.Wait() }()

	// The namespace is this test's own, so every port is free.
	web := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Host != "[::1]:8080" || r.RequestURI != "/?a=1&b=2" {
			http.Redirect(w, r, "/?a=1&b=2", http.StatusFound)
		}
	}))
	listener, err := net.Listen("tcp", "[::1]:8080")
	check(t, err, web.Listener.Close())
	web.Listener = listener
	web.Start()
	defer web.Close()
	udp, err := net.ListenPacket("udp", "127.0.0.1:53")
	check(t, err)
	defer udp.Close()

	const status = `curl -s -o /dev/null -w "%{http_code}" `
	for script, want := range map[string]string{
		`ss -Htuln sport = :8080`:                "tcp LISTEN 0 0 *:8080 *:*\n0",
		`ss -Htuln sport = :53`:                  "udp UNCONN 0 0 *:53 *:*\n0",
		`ss -Htuln sport = :80`:                  "0",
		`ss -tln | wc -l`:                        "2\n0",
		`ss -K`:                                  "2",
		status + `'http://[::1]:8080?a=1&b=2#c'`: "2000",
		status + `'[::1]:8080/moved'`:            "3020",
		status + `http://127.0.0.1:8080`:         "0007",
		`curl -fsS 'http://[::1]:8080'`:          "0",
		`curl 'https://[::1]:8080'`:              "2",
		`curl -X POST 'http://[::1]:8080'`:       "2",
		`pgrep 'my-d.*n'`:                        fmt.Sprint(daemon.Process.Pid, "\n0"),
		`pgrep -f 'my-daemon 98[7]$'`:            fmt.Sprint(daemon.Process.Pid, "\n0"),
		`pgrep -x my-daemo`:                      "1",
		`pgrep -u root sleep`:                    "2",
	} {
		cmd := exec.Command("/bin/bash", "-c", script+"; printf $?")
		cmd.Env = []string{"PATH=" + dir + ":" + api.DefaultPath}
		if got, err := cmd.Output(); err != nil || string(got) != want {
			t.Errorf("%s gave %q, %v, want %q", script, got, err, want)
		}
	}
}

func TestPathScriptUndoesAProfile(t *testing.T) {
	cmd := exec.Command("/bin/sh", "-uc", "PATH=/reset\n"+PathScriptText+PathScriptText+`echo "$PATH" ${`+PathVariable+`-gone}`)
	cmd.Env = []string{PathVariable + "=/my  tools:/bin"}
	if got, err := cmd.Output(); err != nil || string(got) != "/my  tools:/bin gone\n" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestSudo(t *testing.T) {
	self, err := os.ReadFile("/proc/self/exe")
	check(t, err, syscall.Mount("tmpfs", "/etc", "tmpfs", 0, "mode=755"))
	defer func() { check(t, syscall.Unmount("/etc", 0)) }()
	check(t, os.WriteFile("/etc/sudo", self, 0o755), os.Chmod("/etc/sudo", os.ModeSetuid|0o755), os.Mkdir(SudoersDir, 0o750),
		os.WriteFile("/etc/passwd", []byte("user:*:1000:1000::/usr:\nr:*:1001:1001::/:\n"), 0o644),
		os.WriteFile("/etc/group", []byte("extra:x:77:user\n"), 0o644),
		os.WriteFile(SudoersDir+"/rule", []byte(SudoersRule("user")), 0o440), os.WriteFile(SudoersDir+"/rule.old", []byte(SudoersRule("r")), 0o440))
	const show = ` sh -c 'echo $(id -ru) $(id -G) $HOME $SUDO_USER $A'`
	for _, c := range []struct {
		uid        uint32
		args, want string
	}{
		{1000, show, "0 0 /root user"},
		{1000, "-nHE --" + show, "0 0 /root user kept"},
		{1000, "--user=r A=set" + show, "1001 1001 / user set"},
		{0, "-u user" + show, "1000 1000 77 /usr root"},
		{0, "-u#5 -g extra" + show, "5 77 / root"},
		{0, "-iu user pwd", "/usr"},
		{1000, "-v", ""},
		{1001, "true", "r has no rule in /etc/sudoers.d"},
		{1000, "-u nobody true", "unknown user or group nobody"},
		{1000, "absent", "absent: command not found"},
		{1000, "-e file", "this stand-in cannot do '-e': install sudo"},
	} {
		cmd := exec.Command("/bin/sh", "-c", "/etc/sudo "+c.args)
		cmd.Dir, cmd.Env = "/", []string{"A=kept"}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: c.uid, Gid: c.uid}}
		if got, err := cmd.Output(); err != nil || strings.TrimSpace(string(got)) != c.want {
			t.Errorf("sudo %s gave %q, %v, want %q", c.args, got, err, c.want)
		}
	}
}
