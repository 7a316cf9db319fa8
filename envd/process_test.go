package envd_test

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	pb "agentenv/envd/proto/processpb"
)

// command reads the stream of one process.
type command struct {
	*testing.T
	next       func() (*pb.ProcessEvent, error)
	disconnect context.CancelFunc
	pid        uint32

	stdout, stderr, pty string
	keepalives          int
	end                 *pb.ProcessEvent_EndEvent
}

func follow[Res any](t *testing.T, stream *connect.ServerStreamForClient[Res], cancel context.CancelFunc) (*command, error) {
	c := &command{T: t, disconnect: cancel, next: func() (*pb.ProcessEvent, error) {
		if !stream.Receive() {
			return nil, stream.Err()
		}
		return any(stream.Msg()).(interface{ GetEvent() *pb.ProcessEvent }).GetEvent(), nil
	}}
	first, err := c.next()
	if c.pid = first.GetStart().GetPid(); err == nil && c.pid == 0 {
		t.Fatalf("the first event is %v", first)
	}
	return c, err
}

func (g *guest) tryStart(msg *pb.StartRequest, headers ...string) (*command, error) {
	ctx, cancel := context.WithCancel(g.Context())
	req := connect.NewRequest(msg)
	for i := 0; i < len(headers); i += 2 {
		req.Header().Set(headers[i], headers[i+1])
	}
	stream, err := g.process.Start(ctx, req)
	check(g.T, err)
	return follow(g.T, stream, cancel)
}

func (g *guest) start(msg *pb.StartRequest, headers ...string) *command {
	g.Helper()
	c, err := g.tryStart(msg, headers...)
	check(g.T, err)
	return c
}

func (g *guest) connect(sel *pb.ProcessSelector) (*command, error) {
	ctx, cancel := context.WithCancel(g.Context())
	stream, err := g.process.Connect(ctx, connect.NewRequest(&pb.ConnectRequest{Process: sel}))
	check(g.T, err)
	return follow(g.T, stream, cancel)
}

func script(text string) *pb.StartRequest {
	return &pb.StartRequest{Process: &pb.ProcessConfig{Cmd: "/bin/bash", Args: []string{"-c", text}}}
}

func (g *guest) run(text string, headers ...string) *command {
	g.Helper()
	return g.start(script(text), headers...).wait()
}

// until reads events until done holds.
func (c *command) until(done func() bool) *command {
	c.Helper()
	for !done() {
		event, err := c.next()
		if event == nil {
			c.Fatalf("the stream ended with %v after %q %q %q", err, c.stdout, c.stderr, c.pty)
		}
		c.stdout += string(event.GetData().GetStdout())
		c.stderr += string(event.GetData().GetStderr())
		c.pty += string(event.GetData().GetPty())
		if event.GetKeepalive() != nil {
			c.keepalives++
		}
		c.end = event.GetEnd()
	}
	return c
}

func (c *command) expect(output string) *command {
	c.Helper()
	return c.until(func() bool { return strings.Contains(c.stdout+c.pty, output) })
}

func (c *command) wait() *command {
	c.Helper()
	c.until(func() bool { return c.end != nil })
	if event, err := c.next(); event != nil || err != nil {
		c.Fatalf("after the end came %v, %v", event, err)
	}
	return c
}

func (c *command) selector() *pb.ProcessSelector {
	return &pb.ProcessSelector{Selector: &pb.ProcessSelector_Pid{Pid: c.pid}}
}

func (c *command) gone() bool { return !exists(fmt.Sprint("/proc/", c.pid)) }

func (g *guest) signal(c *command, sig pb.Signal) {
	g.Helper()
	call(g, g.process.SendSignal, &pb.SendSignalRequest{Process: c.selector(), Signal: sig})
}

func as(user string) []string {
	return []string{"Authorization", "Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"))}
}

// waitUntilStalled waits until the child of the shell whose pid is in ~/pid is
// blocked on its output, and has stayed so.
func (g *guest) waitUntilStalled() {
	g.Helper()
	read := func(format string, args ...any) string {
		data, _ := os.ReadFile(fmt.Sprintf(format, args...))
		return strings.TrimSpace(string(data))
	}
	eventually(g.T, "the writer stalls", func() bool {
		child := read("/proc/%s/task/%[1]s/children", read("%s/pid", g.home))
		before := read("/proc/%s/status", child)
		time.Sleep(200 * time.Millisecond)
		return child != "" && strings.Contains(before, "sleeping") && before == read("/proc/%s/status", child)
	})
}

func TestExitStatus(t *testing.T) {
	g := newGuest(t)
	for text, want := range map[string]string{
		"exit 0":      "0 true exit status 0 ",
		"exit 3":      "3 true exit status 3 exit status 3",
		"kill -9 $$":  "-1 false signal: killed signal: killed",
		"kill -HUP 0": "-1 false signal: hangup signal: hangup",
	} {
		c := g.run("echo out; echo err > /dev/stderr; " + text)
		equal(t, c.stdout+c.stderr, "out\nerr\n")
		equal(t, fmt.Sprintf("%d %t %s %s", c.end.ExitCode, c.end.Exited, c.end.Status, c.end.GetError()), want)
	}
}

func TestBinaryCodec(t *testing.T) {
	g := newGuest(t)
	g.process = pb.NewProcessClient(g.http, g.url)
	equal(t, g.run("kill -9 $$").end.ExitCode, -1)
}

func TestUsersAndEnvironment(t *testing.T) {
	g := newGuest(t)
	const who = "echo $(id -u) $(id -G) $USER $LOGNAME $HOME $PWD"
	equal(t, g.run(who).stdout, "1234 2345 77 user user "+g.home+" "+g.home+"\n")
	equal(t, g.run("id -u", as("root")...).stdout, "0\n")
	_, err := g.tryStart(script("true"), as("late")...)
	equal(t, err.Error(), "unauthenticated: invalid username: 'late'")
	g.put(g.etc+"/passwd", g.get(g.etc+"/passwd")+"late:x:9:9::/nowhere:/bin/sh\n")
	equal(t, g.run(who, as("late")...).stdout, "9 9 late late /nowhere /\n")

	g.init(api.Init{DefaultUser: "4000:extra", EnvVars: map[string]string{"A": "sandbox", "B": "sandbox", "HOME": "/h"}})
	req := script(who + " $A $B $E2B_SANDBOX_ID")
	req.Process.Envs = map[string]string{"B": "request"}
	equal(t, g.start(req).wait().stdout, "4000 77 4000 4000 /h / sandbox request sbx\n")

	check(t, os.RemoveAll(g.etc))
	equal(t, g.run("echo $HOME", as("root")...).stdout, "/h\n")
}

func TestDescriptorsDoNotLeak(t *testing.T) {
	g := newGuest(t)
	open := func() (n int) {
		entries, err := os.ReadDir("/proc/self/fd")
		check(t, err)
		for _, entry := range entries {
			if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); !strings.HasPrefix(target, "socket:") {
				n++
			}
		}
		return n
	}
	const list = "ls /proc/$$/fd; true"
	before, inherited := open(), g.run(list).stdout
	for _, pty := range []*pb.PTY{nil, {}} {
		other := g.start(&pb.StartRequest{Process: &pb.ProcessConfig{Cmd: "cat"}, Pty: pty})
		equal(t, g.run(list).stdout, inherited)
		g.signal(other, pb.Signal_SIGNAL_SIGKILL)
		other.wait()
		_, err := g.tryStart(&pb.StartRequest{Process: &pb.ProcessConfig{Cmd: "/no/such/program"}, Pty: pty})
		wantCode(t, err, connect.CodeInvalidArgument)
	}
	eventually(t, "every pipe and terminal is closed", func() bool { return open() <= before })
}

func TestWorkingDirectory(t *testing.T) {
	g := newGuest(t)
	g.put(g.home+"/sub/file", "")
	g.init(api.Init{DefaultWorkdir: "/usr"})
	in := func(cwd string) *pb.StartRequest {
		return &pb.StartRequest{Process: &pb.ProcessConfig{Cmd: "pwd", Cwd: &cwd}}
	}
	for cwd, want := range map[string]string{"": "/usr", "~": g.home, "~/sub": g.home + "/sub", "sub": g.home + "/sub", "/etc": "/etc"} {
		equal(t, g.start(in(cwd)).wait().stdout, want+"\n")
	}
	for _, cwd := range []string{"missing", "sub/file", "~root"} {
		_, err := g.tryStart(in(cwd))
		wantCode(t, err, connect.CodeInvalidArgument)
	}
}

func TestBadStart(t *testing.T) {
	g := newGuest(t)
	for _, req := range []*pb.StartRequest{
		{},
		{Process: &pb.ProcessConfig{Cmd: "no-such-program"}},
		{Process: &pb.ProcessConfig{Cmd: "/no/such/program"}},
		{Process: &pb.ProcessConfig{Cmd: g.etc + "/passwd"}},
		{Process: &pb.ProcessConfig{Cmd: "true", Args: []string{"\x00"}}},
		{Process: &pb.ProcessConfig{Cmd: "true", Envs: map[string]string{"": "x"}}},
		{Process: &pb.ProcessConfig{Cmd: "true"}, Pty: &pb.PTY{Size: &pb.PTY_Size{Cols: 1 << 16}}},
	} {
		_, err := g.tryStart(req)
		wantCode(t, err, connect.CodeInvalidArgument)
	}
}

func TestToolsStandInForAMissingShell(t *testing.T) {
	g := newGuest(t)
	g.put(g.tools+"/sh", "#!/bin/sh\necho $PATH\n")
	check(t, os.Chmod(g.tools+"/sh", 0o755))
	c := g.start(&pb.StartRequest{Process: &pb.ProcessConfig{Cmd: "sh", Envs: map[string]string{"PATH": "/none"}}}).wait()
	equal(t, c.stdout, "/none:"+g.tools+"\n")
}

func TestOutputAndStatusesAreNeverLost(t *testing.T) {
	g := newGuest(t)
	var commands []*command
	for i := range 40 {
		req := script(fmt.Sprintf("head -c %d /dev/zero; exit %d", i*5000, i))
		if i%2 == 1 {
			req.Pty = &pb.PTY{}
		}
		commands = append(commands, g.start(req))
	}
	for i, c := range commands {
		c.wait()
		equal(t, []int{len(c.stdout + c.pty), int(c.end.ExitCode)}, []int{i * 5000, i})
	}
}

func TestOrphansAreReaped(t *testing.T) {
	check(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
	g := newGuest(t)
	c := g.run("(while kill -0 $$; do sleep 0.01; done 2>/dev/null; echo late >&2; exit 9) & echo $!")
	equal(t, c.stderr, "late\n")
	equal(t, c.end.ExitCode, 0)
	eventually(t, "the orphan is reaped", func() bool { return !exists("/proc/" + strings.TrimSpace(c.stdout)) })
}

func TestSignalDoesNotWaitForChildren(t *testing.T) {
	g := newGuest(t)
	c := g.start(script(`trap 'echo bye; exit 5' TERM
		(until [ -e go ]; do sleep 0.01; done; head -c 1000000 /dev/zero && touch done) & echo ready; wait`)).expect("ready")
	g.signal(c, pb.Signal_SIGNAL_SIGTERM)
	equal(t, c.wait().stdout, "ready\nbye\n")
	equal(t, c.end.ExitCode, 5)
	g.put(g.home+"/go", "")
	eventually(t, "the child has written all", func() bool { return exists(g.home + "/done") })
}

func TestListAndKill(t *testing.T) {
	g := newGuest(t)
	req := script("exec sleep 600")
	req.Tag = new("sleeper")
	c := g.start(req)
	list := call(g, g.process.List, &pb.ListRequest{}).Processes
	equal(t, len(list), 1)
	equal(t, []any{list[0].Pid, list[0].GetTag(), list[0].Config.Args}, []any{c.pid, "sleeper", req.Process.Args})

	byTag := &pb.ProcessSelector{Selector: &pb.ProcessSelector_Tag{Tag: "sleeper"}}
	refused(g, connect.CodeUnimplemented, g.process.SendSignal, &pb.SendSignalRequest{Process: byTag})
	refused(g, connect.CodeInvalidArgument, g.process.SendSignal, &pb.SendSignalRequest{})
	kill := &pb.SendSignalRequest{Process: byTag, Signal: pb.Signal_SIGNAL_SIGKILL}
	call(g, g.process.SendSignal, kill)
	equal(t, c.wait().end.Status, "signal: killed")
	equal(t, len(call(g, g.process.List, &pb.ListRequest{}).Processes), 0)
	refused(g, connect.CodeNotFound, g.process.SendSignal, kill)
}

func TestConnect(t *testing.T) {
	g := newPromptGuest(t)
	first := g.start(script("echo before; read x; echo $x >&2; read x; echo $x; exit 4")).expect("before")
	// Output may be repeated to a reader that attaches just as it is sent. Once more has followed, it is not.
	call(g, g.process.SendInput, stdin(first, "more\n"))
	_, err := first.next()
	check(t, err)
	second, err := g.connect(first.selector())
	check(t, err)
	third, err := g.connect(first.selector())
	check(t, err)
	first.disconnect()
	call(g, g.process.SendInput, stdin(first, "after\n"))
	equal(t, second.wait().stdout, "after\n")
	equal(t, third.wait().stdout, "after\n")

	late, err := g.connect(first.selector())
	check(t, err)
	equal(t, []any{late.pid, late.wait().stdout, late.end.ExitCode}, []any{first.pid, "", int32(4)})
	_, err = g.connect((&command{pid: 1}).selector())
	wantCode(t, err, connect.CodeNotFound)
}

func TestSlowReaderHoldsTheProcessBackUntilItGoes(t *testing.T) {
	g := newGuest(t)
	c := g.start(script("echo $$ > pid; head -c 100000000 /dev/zero; touch done"))
	g.waitUntilStalled()
	equal(t, exists(g.home+"/done"), false)
	c.disconnect()
	eventually(t, "the process finishes", func() bool { return exists(g.home + "/done") })
}

func TestTimeouts(t *testing.T) {
	g := newGuest(t)
	timeout := []string{"Connect-Timeout-Ms", "300"}
	// The header is sent by hand, so that it is the server that gives up.
	expires := func(method, message string) {
		body, err := io.ReadAll(g.sendStream("127.0.0.1", "/process.Process/"+method, "Connect-Timeout-Ms: 300\r\n", message).Body)
		if err != nil || !strings.Contains(string(body), `"deadline_exceeded"`) || strings.Contains(string(body), `"end"`) {
			t.Fatalf("%s gave %q, %v", method, body, err)
		}
	}
	expires("Start", `{"process":{"cmd":"sleep","args":["600"]}}`)
	eventually(t, "the process is killed", func() bool { return len(call(g, g.process.List, &pb.ListRequest{}).Processes) == 0 })

	abandoned := g.start(script("exec sleep 600"), timeout...)
	abandoned.disconnect()
	eventually(t, "the abandoned process is killed", abandoned.gone)

	c := g.start(script("cat"))
	expires("Connect", `{"process":{"pid":`+strconv.Itoa(int(c.pid))+`}}`)
	call(g, g.process.CloseStdin, &pb.CloseStdinRequest{Process: c.selector()})
	equal(t, c.wait().end.Status, "exit status 0")
}

func TestKeepalive(t *testing.T) {
	g := newGuest(t)
	c := g.start(script("cat"), "Keepalive-Ping-Interval", "1")
	c.until(func() bool { return c.keepalives == 1 })
	g.signal(c, pb.Signal_SIGNAL_SIGKILL)
	c.wait()
}
