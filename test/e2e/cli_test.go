package e2e

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"agentenv/image/imagetest"
)

// cliUser runs the client commands, with a home of their own and no other way to find a server.
type cliUser struct {
	t    *testing.T
	home string
}

func (u cliUser) in(t *testing.T) cliUser { return cliUser{t, u.home} }

func (u cliUser) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(u.t.Context(), aenv, args...)
	cmd.Dir = u.home
	cmd.Env = append(cleanEnv(), "HOME="+u.home, "XDG_CONFIG_HOME=", "AENV_HOME="+filepath.Join(u.home, "none"), "TERM=xterm")
	return cmd
}

type cliResult struct {
	stdout, stderr string
	status         int
}

func (u cliUser) try(input string, args ...string) cliResult {
	u.t.Helper()
	var stdout, stderr strings.Builder
	cmd := u.command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	must(u.t, cmd.Start())
	status := u.wait(cmd)
	return cliResult{stdout.String(), stderr.String(), status}
}

func (u cliUser) wait(cmd *exec.Cmd) int {
	u.t.Helper()
	if err := cmd.Wait(); !errors.As(err, new(*exec.ExitError)) {
		must(u.t, err)
	}
	return cmd.ProcessState.ExitCode()
}

func (u cliUser) run(args ...string) string {
	u.t.Helper()
	r := u.try("", args...)
	if r.status != 0 {
		u.t.Fatalf("aenv %q: %+v", args, r)
	}
	return strings.TrimSpace(r.stdout)
}

func (u cliUser) fails(status int, text string, args ...string) {
	u.t.Helper()
	if r := u.try("", args...); r.status != status || !strings.Contains(r.stderr, text) {
		u.t.Fatalf("aenv %q: got %+v, want status %d and %q", args, r, status, text)
	}
}

// started returns a command once it has printed its first line.
func (u cliUser) started(args ...string) (*exec.Cmd, *bufio.Reader, io.Closer) {
	u.t.Helper()
	cmd := u.command(args...)
	cmd.Stderr = u.t.Output()
	pipe, err := cmd.StdoutPipe()
	must(u.t, errors.Join(err, cmd.Start()))
	out := bufio.NewReader(pipe)
	_, err = out.ReadString('\n')
	must(u.t, err)
	return cmd, out, pipe
}

// cliTerminal is a command on a terminal of 100 by 30.
type cliTerminal struct {
	cliUser
	cmd         *exec.Cmd
	master, tty *os.File
	modes       unix.Termios
	screen      struct {
		sync.Mutex
		unread []byte
	}
}

func (u cliUser) terminal(args ...string) *cliTerminal {
	u.t.Helper()
	master, tty, err := pty.Open()
	must(u.t, err)
	u.t.Cleanup(func() { master.Close(); tty.Close() })
	c := &cliTerminal{cliUser: u, cmd: u.command(args...), master: master, tty: tty}
	c.resize(100, 30)
	c.modes = c.termios()
	c.cmd.Stdin, c.cmd.Stdout, c.cmd.Stderr = tty, tty, tty
	c.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	must(u.t, c.cmd.Start())
	go io.Copy(c, master) //nolint:errcheck // it ends with the terminal
	return c
}

func (c *cliTerminal) Write(p []byte) (int, error) {
	c.screen.Lock()
	defer c.screen.Unlock()
	c.screen.unread = append(c.screen.unread, p...)
	return len(p), nil
}

func (c *cliTerminal) termios() unix.Termios {
	modes, err := unix.IoctlGetTermios(int(c.master.Fd()), unix.TCGETS)
	must(c.t, err)
	return *modes
}

func (c *cliTerminal) resize(cols, rows uint16) {
	must(c.t, pty.Setsize(c.master, &pty.Winsize{Cols: cols, Rows: rows}))
}

func (c *cliTerminal) press(keys string) {
	_, err := c.master.WriteString(keys)
	must(c.t, err)
}

// see waits for text, and returns what came before it.
func (c *cliTerminal) see(text string) string {
	c.t.Helper()
	var passed []byte
	eventually(c.t, func() error {
		c.screen.Lock()
		defer c.screen.Unlock()
		before, after, ok := bytes.Cut(c.screen.unread, []byte(text))
		if !ok {
			return fmt.Errorf("the terminal shows %q, not %q", c.screen.unread, text)
		}
		passed, c.screen.unread = before, after
		return nil
	})
	return string(passed)
}

// ends also checks that the terminal is as it was found.
func (c *cliTerminal) ends(status int) {
	c.t.Helper()
	equal(c.t, c.wait(c.cmd), status)
	equal(c.t, c.termios(), c.modes)
}

func TestCLI(t *testing.T) {
	slowInLab(t)
	s, u := newServer(t), cliUser{t, t.TempDir()}

	u.fails(1, "aenv auth", "ls")
	u.fails(1, "refuses the key", "auth", s.URL, "--api-key", "e2b_00")
	prompt := u.terminal("auth")
	prompt.see("Server URL: ")
	prompt.press(s.URL + "\r")
	prompt.see("API key: ")
	prompt.press(s.Key + "\r")
	equal(t, strings.Contains(prompt.see("Stored"), s.Key), false)
	prompt.ends(0)

	id := u.run("start", "-d", "--timeout", "1h", "-e", "GREETING=a,b \"c\"", "-m", "a b=c&d%20")
	for _, part := range []struct {
		name string
		test func(cliUser, *server, string)
	}{{"exec", cliExec}, {"terminal", cliShell}, {"files", cliFiles}, {"lifecycle", cliLifecycle}, {"upkeep", cliUpkeep}} {
		t.Run(part.name, func(t *testing.T) { part.test(u.in(t), s, id) })
	}
}

func cliExec(u cliUser, _ *server, id string) {
	t := u.t
	equal(t, u.try("", "exec", id, `echo "$GREETING"; echo oops >&2; exit 3`), cliResult{"a,b \"c\"\n", "oops\n", 3})
	equal(t, u.run("exec", "-u", "root", id, "-w", "/etc", "--", "sh", "-c", `echo $USER $PWD "$0"`, "-x  $y"), "root /etc -x  $y")
	u.fails(127, "nonesuch", "exec", id, "nonesuch", "-l")
	u.fails(125, "invalid username", "exec", "-u", "nonesuch", id, "true")
	u.fails(128+11, "", "exec", id, "kill -SEGV $$")

	data := make([]byte, 300<<10)
	rand.Read(data)
	equal(t, u.try(string(data), "exec", id, "cat") == cliResult{stdout: string(data)}, true)
	equal(t, u.try(string(data), "exec", id, "true"), cliResult{})
	equal(t, u.try("echo $((6*7))\nexit 4\n", "connect", id), cliResult{"42\n", "", 4})

	// The trap runs only once sleep has ended, so the signal must reach the whole group.
	cmd, out, _ := u.started("exec", id, `trap 'echo caught; exit 7' INT; sh -c 'echo ready; exec sleep 1000'`)
	must(t, cmd.Process.Signal(syscall.SIGINT))
	rest, _ := io.ReadAll(out)
	equal(t, string(rest), "caught\n")
	equal(t, u.wait(cmd), 7)

	cmd, out, _ = u.started("exec", id, `trap 'echo no' TERM; echo ready; while :; do sleep 1000 & wait; done`)
	must(t, cmd.Process.Signal(syscall.SIGTERM))
	_, err := out.ReadString('\n')
	must(t, errors.Join(err, cmd.Process.Signal(syscall.SIGTERM)))
	equal(t, u.wait(cmd), 128+9)

	cmd, _, pipe := u.started("exec", id, "while echo again; do sleep 0.1; done")
	must(t, pipe.Close())
	equal(t, u.wait(cmd), 128+13)
	u.noneRuns(id, "again|1000")
}

// noneRuns waits until no command line in the sandbox matches pattern.
func (u cliUser) noneRuns(id, pattern string) {
	u.t.Helper()
	eventually(u.t, func() error {
		if r := u.try(pattern+"\n", "exec", id, "grep -lEf - /proc/[0-9]*/cmdline"); r.stdout != "" || r.status == 0 || r.status > 2 {
			return fmt.Errorf("still running: %+v", r)
		}
		return nil
	})
}

func cliShell(u cliUser, _ *server, id string) {
	c := u.terminal("cn", id)
	c.see("$ ")
	c.press("stty size\r")
	c.see("30 100")
	c.resize(90, 25)
	c.press("until [ \"$(stty size)\" = '25 90' ]; do :; done; sh -c 'echo $((6*7))x; exec sleep 1000'\r")
	c.see("42x")
	c.press("\x03")
	c.see("$ ")
	c.press("exit $?\r")
	c.ends(130)

	c = u.terminal("exec", id, "tty; exec sleep 1001")
	c.see("/dev/pts/")
	must(u.t, c.cmd.Process.Signal(syscall.SIGTERM))
	c.ends(128 + 15)

	c = u.terminal("exec", id, "echo ready; exec sleep 1002")
	c.see("ready")
	c.press("\r~.")
	c.ends(125)
	u.noneRuns(id, "100[012]")

	c = u.terminal("ls")
	c.see("EXPIRES IN")
	c.see(id + "   base")
	c.ends(0)
}

// cliTree describes all that a copy must keep.
func cliTree(t *testing.T, dir string) map[string]string {
	tree := map[string]string{}
	must(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		content, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			data, _ := os.ReadFile(path)
			content = fmt.Sprintf("%d %x", info.ModTime().Unix(), data)
		}
		tree[strings.TrimPrefix(path, dir)] = fmt.Sprint(info.Mode()&(fs.ModeType|0o700), " ", content)
		return nil
	}))
	return tree
}

func cliFiles(u cliUser, _ *server, id string) {
	t, project := u.t, filepath.Join(u.home, "my project")
	must(t, os.MkdirAll(filepath.Join(project, "sub/empty"), 0o755))
	for name, mode := range map[string]fs.FileMode{"run.sh": 0o755, ".hidden": 0o600, "sub/caf\xe9 *\n": 0o644, "sub/" + strings.Repeat("é", 100): 0o400} {
		file := filepath.Join(project, name)
		must(t, errors.Join(os.WriteFile(file, []byte("#!/bin/sh\necho ran\n#"+name), mode), os.Chtimes(file, time.Time{}, time.Unix(1e9, 0))))
	}
	for i := range 201 { // more than are moved at once
		must(t, os.WriteFile(filepath.Join(project, fmt.Sprint("sub/", i)), nil, 0o644))
	}
	must(t, os.Symlink("../run.sh", filepath.Join(project, "sub/link")))

	u.run("upload", id, "my project", "/work/space/")
	equal(t, u.run("exec", id, `cd /work/space/my*; sub/link; stat -c %U . .. sub/link run.sh | uniq; ls -A ..
		ln -s /etc/passwd out; echo new | tee sub/0 sub/99 >run.sh; echo mine >extra`), "ran\nuser\nmy project")
	u.run("upload", id, "my project/.", "/work/space/my project")
	r := u.try("", "download", id, "/work/space/my project", "copy")
	equal(t, r, cliResult{stderr: "Left out out: it is a link to /etc/passwd, which may be outside the copy\n"})
	must(t, os.Remove(filepath.Join(u.home, "copy/extra")))
	equal(t, cliTree(t, filepath.Join(u.home, "copy")), cliTree(t, project))

	u.run("upload", id, "my project/run.sh")
	equal(t, u.run("exec", id, "./run.sh; ls -A | grep aenv; mkdir -p clash/run.sh"), "ran")
	u.fails(1, "/home/user/clash/run.sh is a directory", "upload", id, "my project/.", "clash")
	equal(t, u.run("exec", id, "ls", "-A", "clash"), "run.sh")

	u.run("download", id, "run.sh")
	u.fails(1, "--force", "download", id, "/proc/version", "run.sh")
	u.run("download", "--force", id, "/proc/version", "run.sh")
	version, err := os.ReadFile(filepath.Join(u.home, "run.sh"))
	must(t, err)
	equal(t, strings.HasPrefix(string(version), "Linux version"), true)
	u.fails(1, "does not exist", "download", id, "nonesuch")
}

func cliLifecycle(u cliUser, s *server, id string) {
	t := u.t
	state := func(id string) (i info) {
		must(t, s.Call(t.Context(), "GET", "/sandboxes/"+id, nil, &i))
		return i
	}
	equal(t, u.run("ls", "-q", "-m", "a b=c&d%20", "--template", "base"), id)
	equal(t, u.run("ls", "-m", "a b=c"), "[]")
	u.run("timeout", id, "10h")
	equal(t, time.Until(state(id).EndAt) > 9*time.Hour, true)

	u.run("exec", id, "echo kept >/dev/shm/note")
	children := strings.Fields(u.run("fork", "-n", "2", "--timeout", "1h", id))
	equal(t, len(children), 2)
	logs, lines, _ := u.started("logs", "-f", children[0])
	u.run("pause", children[0], children[1])
	var paused []info
	must(t, json.Unmarshal([]byte(u.run("ls", "--state", "paused")), &paused))
	equal(t, len(paused), 2)
	equal(t, u.run("__complete", "pause", ""), id+"\tbase, running\n:4")
	u.run("resume", children[0])
	equal(t, state(children[0]).State, "running")
	equal(t, u.run("exec", children[1], "cat", "/dev/shm/note"), "kept")
	u.fails(1, "nonesuch: ", "rm", children[0], "nonesuch", children[1])
	equal(t, u.run("ls", "-q"), id)
	followed, _ := io.ReadAll(lines)
	equal(t, u.wait(logs), 0)
	_, whole, _ := strings.Cut(u.run("logs", children[0]), "\n")
	equal(t, slices.Sorted(strings.Lines(string(followed))), slices.Sorted(strings.Lines(whole+"\n")))
	equal(t, strings.Contains(strings.ToLower(whole), "pause"), true)

	snapshot := u.run("snapshot", "create", id, "--name", "saved")
	equal(t, u.run("snapshot", "ls", "-q", "--sandbox", id), snapshot)
	c := u.terminal("start", "--rm", "saved")
	c.see("$ ")
	c.press("cat /dev/shm/note; exit 5\r")
	c.see("kept")
	c.ends(5)
	equal(t, u.run("ls", "-q"), id)
	var templates []struct{ Aliases []string }
	must(t, json.Unmarshal([]byte(u.run("template", "ls")), &templates))
	equal(t, slices.ContainsFunc(templates, func(t struct{ Aliases []string }) bool { return slices.Contains(t.Aliases, "base") }), true)
	equal(t, u.run("__complete", "start", "ba"), "base\n:4")
	u.run("template", "rm", u.run("snapshot", "create", id))
	u.fails(1, "no such snapshot", "snapshot", "rm", "base")
	u.run("snapshot", "rm", "saved")
	equal(t, u.run("snapshot", "ls"), "[]")
}

// A command outlasts both the SDKs' limit of a minute and its sandbox's own deadline.
func TestCLIKeepsASandboxAlive(t *testing.T) {
	slow(t)
	s, u := newServer(t), cliUser{t, t.TempDir()}
	equal(t, u.try(s.Key+"\r\n", "auth", s.URL).status, 0)
	id := u.run("start", "-d", "--timeout", "30", "--on-timeout", "delete")
	equal(t, u.run("exec", id, "sleep 80; echo alive"), "alive")

	c := u.terminal("connect", id)
	c.see("$ ")
	u.run("rm", id)
	c.see("paused or deleted")
	c.ends(125)
}

func TestCLIStartsFromDisks(t *testing.T) {
	slow(t)
	s, u := newServer(t), cliUser{t, t.TempDir()}
	u.run("auth", s.URL, "--api-key", s.Key)
	archive := imagetest.DockerArchive(t, imagetest.Named{Name: "registry.test/task:1", Image: imagetest.Scratch()})

	id := u.run("start", "-d", "--image", archive, "--cpu", "1", "--memory", "384", "--timeout", "1h")
	equal(t, u.run("exec", id, "cat /hello.txt; nproc"), "hello\n1")
	u.run("upload", id, ".config")
	u.run("exec", id, "echo >/dev/shm/lost")
	u.run("pause", "--disk-only", id)
	equal(t, u.run("exec", id, "ls /dev/shm; ls ~/.config"), "aenv")
	u.run("download", id, ".config", "back")
	equal(t, cliTree(t, filepath.Join(u.home, "back")), cliTree(t, filepath.Join(u.home, ".config")))
}
