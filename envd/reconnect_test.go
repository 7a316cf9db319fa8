package envd_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	pb "agentenv/envd/proto/processpb"
)

const (
	mebibyte = 1 << 20
	// gated starts a script that waits until the test has called open.
	gated = "until [ -e go ]; do sleep 0.01; done; "
)

// promptConn acknowledges what it reads at once, as the proxy does.
type promptConn struct {
	*net.TCPConn
	closes *atomic.Int32
}

func (c promptConn) Close() error {
	defer c.closes.Add(1)
	return c.TCPConn.Close()
}

func (c promptConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) })
	}
	return n, err
}

// dialing returns g with a process client whose sockets take at most buffer bytes unread.
func (g *guest) dialing(buffer int) *guest {
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, buffer) })
	}}
	other := *g
	other.closes = new(atomic.Int32)
	other.http = &http.Client{Transport: withToken{&http.Transport{DialContext: func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return promptConn{conn.(*net.TCPConn), other.closes}, nil
	}}}}
	other.process = pb.NewProcessClient(other.http, g.url, connect.WithProtoJSON())
	return &other
}

func newPromptGuest(t *testing.T) *guest { return newGuest(t).dialing(128 << 10) }

func (g *guest) open() { g.put(g.home+"/go", "") }

func (g *guest) reconnect(sel *pb.ProcessSelector) *command {
	g.Helper()
	c, err := g.connect(sel)
	check(g.T, err)
	return c
}

// awaitEnd waits until envd has read all of a command's output, without attaching to it.
func (g *guest) awaitEnd(c *command) {
	g.Helper()
	eventually(g.T, "the command is over", func() bool {
		_, err := g.process.Update(g.Context(), connect.NewRequest(&pb.UpdateRequest{Process: c.selector()}))
		return connect.CodeOf(err) == connect.CodeNotFound
	})
}

// drain reads a stream that is to break, and returns how it did.
func (c *command) drain() error {
	for {
		event, err := c.next()
		if event == nil {
			return err
		}
		c.stdout += string(event.GetData().GetStdout())
	}
}

// numbers is what seq prints.
func numbers(last int) string {
	var text []byte
	for i := 1; i <= last; i++ {
		text = append(strconv.AppendInt(text, int64(i), 10), '\n')
	}
	return string(text)
}

// hangUp waits for the socket to close, which the client leaves for later. Until then its kernel would take output.
func (g *guest) hangUp(c *command) {
	before := g.closes.Load()
	c.disconnect()
	eventually(g.T, "the connection is closed", func() bool { return g.closes.Load() > before })
}

func TestReconnectGetsWhatNobodyWasSent(t *testing.T) {
	for name, leave := range map[string]func(*guest, *command){
		"a disconnect": (*guest).hangUp,
		"a restore":    func(g *guest, _ *command) { g.init(api.Init{}) },
	} {
		t.Run(name, func(t *testing.T) {
			g := newPromptGuest(t)
			piped, terminal := script("echo seen; "+gated+"echo out; echo err >&2; exit 7"), script("echo seen; "+gated+"echo out; exit 8")
			terminal.Pty, terminal.Tag = &pb.PTY{}, new("terminal")
			first, second := g.start(piped).expect("seen\n"), g.start(terminal).expect("seen\r\n")
			leave(g, first)
			leave(g, second)
			g.open()
			g.awaitEnd(first)
			g.awaitEnd(second)

			c := g.reconnect(first.selector()).wait()
			equal(t, []any{c.stdout, c.stderr, c.end.ExitCode}, []any{"out\n", "err\n", int32(7)})
			c = g.reconnect(&pb.ProcessSelector{Selector: &pb.ProcessSelector_Tag{Tag: "terminal"}}).wait()
			equal(t, []any{c.pid, c.pty, c.end.ExitCode}, []any{second.pid, "out\r\n", int32(8)})
			c = g.reconnect(first.selector()).wait()
			equal(t, []any{c.stdout + c.stderr, c.end.ExitCode}, []any{"", int32(7)})
		})
	}
}

// The first reader's socket is small and unread, so most of the output is written but not acknowledged.
func TestOutputInABrokenConnectionIsSentAgain(t *testing.T) {
	g := newPromptGuest(t)
	want := numbers(60_000)
	old := g.dialing(16 << 10).start(script("echo 1; " + gated + "seq 2 60000; exit 3")).expect("1\n")
	g.open()
	g.awaitEnd(old)
	g.init(api.Init{})
	if old.drain() == nil || len(old.stdout) > len(want)/2 {
		t.Fatalf("the old stream was not broken, but gave %d bytes", len(old.stdout))
	}
	c := g.reconnect(old.selector()).wait()
	if !strings.HasPrefix(want, old.stdout) || !strings.HasSuffix(want, c.stdout) || len(old.stdout+c.stdout) < len(want) || c.stdout == want {
		t.Fatalf("the streams gave %d and %d bytes of %d", len(old.stdout), len(c.stdout), len(want))
	}
	equal(t, c.end.ExitCode, 3)
}

func TestRestoresAtRandomLoseNoOutput(t *testing.T) {
	for seed := range byte(5) {
		source := rand.NewChaCha8([32]byte{seed})
		random, want := rand.New(source), make([]byte, 800_000)
		_, _ = source.Read(want)
		g := newGuest(t).dialing(16 << 10)
		g.put(g.home+"/data", string(want))
		c, have := g.start(script("for i in $(seq 0 39); do dd if=data bs=1000 count=20 skip=$((i*20)) status=none; done; exit 9")), 0
		for {
			events := random.IntN(12)
			c.until(func() bool { events--; return events < 0 || c.end != nil })
			if c.end == nil {
				g.init(api.Init{})
				_ = c.drain() // it may have ended in time
			}
			if at := strings.Index(string(want), c.stdout); at < 0 || at > have {
				t.Fatalf("seed %d: after %d bytes, a stream began at %d", seed, have, at)
			} else if have = max(have, at+len(c.stdout)); c.end != nil {
				break
			}
			c = g.reconnect(c.selector())
		}
		equal(t, []int{have, int(c.end.ExitCode)}, []int{len(want), 9})
	}
}

func TestUnsentOutputIsBounded(t *testing.T) {
	g := newPromptGuest(t)
	want := numbers(500_000)
	unattended := func(scripts ...string) (commands []*command) {
		for _, text := range scripts {
			commands = append(commands, g.start(script(gated+text)))
		}
		g.init(api.Init{})
		g.open()
		for _, c := range commands {
			g.awaitEnd(c)
		}
		check(t, os.Remove(g.home+"/go"))
		return commands
	}
	latest := func(c *command) int {
		got := g.reconnect(c.selector()).wait().stdout
		equal(t, strings.HasSuffix(want, got), true)
		return len(got)
	}
	if n := latest(unattended("seq 500000")[0]); n < mebibyte || n > mebibyte+64<<10 {
		t.Fatalf("one command kept %d bytes", n)
	}
	g.control(api.RouteEvents, nil).want(200, "output was dropped")

	quiet, sum := unattended("echo quiet")[0], 0
	for _, c := range unattended(strings.Split(strings.Repeat("seq 500000,", 11)+"seq 500000", ",")...) {
		n := latest(c)
		if sum += n; n < mebibyte/2 {
			t.Fatalf("one of 12 commands kept only %d bytes", n)
		}
	}
	if sum > 8*mebibyte {
		t.Fatalf("12 commands kept %d bytes", sum)
	}
	equal(t, g.reconnect(quiet.selector()).wait().stdout, "quiet\n")
}

func TestAnUnheardExitOutlastsOthers(t *testing.T) {
	g := newPromptGuest(t)
	heard, unheard := g.run("true"), g.start(script(gated+"echo result; exit 5"))
	g.init(api.Init{})
	g.open()
	g.awaitEnd(unheard)
	for range 256 {
		g.start(&pb.StartRequest{Process: &pb.ProcessConfig{Cmd: "true"}}).wait()
	}
	c := g.reconnect(unheard.selector()).wait()
	equal(t, []any{c.stdout, c.end.ExitCode}, []any{"result\n", int32(5)})
	_, err := g.connect(heard.selector())
	wantCode(t, err, connect.CodeNotFound)
}

// The reader's socket is small and unread, so the exit is written but not acknowledged.
func TestAnExitInABrokenConnectionIsUnheard(t *testing.T) {
	g := newPromptGuest(t)
	old := g.dialing(2 << 10).start(script(gated + "seq 4000; exit 5"))
	g.open()
	g.awaitEnd(old)
	for range 256 {
		g.start(&pb.StartRequest{Process: &pb.ProcessConfig{Cmd: "true"}}).wait()
	}
	g.init(api.Init{})
	if old.drain() == nil {
		t.Fatal("the old stream was not broken")
	}
	c := g.reconnect(old.selector()).wait()
	equal(t, []any{strings.HasSuffix(c.stdout, "\n4000\n"), c.end.ExitCode}, []any{true, int32(5)})
}

// The reader's socket is small, so envd is done with the stream before most of it has arrived.
func TestAStreamThatClosesItsConnectionIsNotRepeated(t *testing.T) {
	g := newPromptGuest(t)
	conn := g.dialing(2 << 10)
	transport := conn.http.Transport.(withToken)
	transport.DisableKeepAlives = true
	first := conn.start(script(gated + "seq 4000; exit 5"))
	g.open()
	g.awaitEnd(first)
	equal(t, first.wait().stdout == numbers(4000), true)
	c := g.reconnect(first.selector()).wait()
	equal(t, []int{len(c.stdout), int(c.end.ExitCode)}, []int{0, 5})
}

func TestOnlyABuildsCommandsAreForgotten(t *testing.T) {
	for name, test := range map[string]struct {
		ids  []string // the first is that of the guest that runs the commands
		kept bool
	}{
		"a create":        {[]string{"", "a"}, false},
		"a warm create":   {[]string{"", "", "a"}, false},
		"a resume":        {[]string{"a", "a"}, true},
		"a fork":          {[]string{"a", "b"}, true},
		"a warm fork":     {[]string{"a", "", "b"}, true},
		"a warm rollback": {[]string{"a", "", "a"}, true},
	} {
		t.Run(name, func(t *testing.T) {
			g := blankGuest(t).dialing(128 << 10)
			g.control(api.RouteRoot, nil).want(204, "")
			g.initAs(test.ids[0], api.Init{DefaultUser: "user"})
			ended := g.start(script(gated + "echo result; exit 5"))
			// It writes more than a pipe holds, so envd has read "early" by the time of "said".
			running := g.start(script(gated + "echo early; head -c 300000 /dev/zero; touch said; until [ -e on ]; do sleep 0.01; done; echo late"))
			g.initAs(test.ids[0], api.Init{}) // which leaves them with no reader
			g.open()
			g.awaitEnd(ended)
			eventually(t, "the output is written", func() bool { return exists(g.home + "/said") })
			for _, id := range test.ids[1:] {
				g.initAs(id, api.Init{})
			}
			g.put(g.home+"/on", "")

			out := g.reconnect(running.selector()).wait().stdout
			equal(t, []bool{strings.HasPrefix(out, "early\n"), strings.HasSuffix(out, "late\n")}, []bool{test.kept, true})
			c, err := g.connect(ended.selector())
			if test.kept {
				check(t, err)
				equal(t, []any{c.wait().stdout, c.end.ExitCode}, []any{"result\n", int32(5)})
			} else {
				wantCode(t, err, connect.CodeNotFound)
			}
			logged := strings.Contains(g.control(api.RouteEvents, nil).body, "process started")
			equal(t, logged, test.ids[0] == test.ids[len(test.ids)-1])
		})
	}
}

func TestAStalledReaderBlocksNoOther(t *testing.T) {
	g := newPromptGuest(t)
	want := numbers(2_000_000)
	stalled := g.start(script("echo $$ > pid; seq 2000000; exit 2"))
	g.waitUntilStalled()
	c := g.reconnect(stalled.selector()).wait()
	equal(t, c.end.ExitCode, 2)

	// It is told, and never given output with a gap in it.
	wantCode(t, stalled.drain(), connect.CodeAborted)
	if !strings.HasPrefix(want, stalled.stdout) || !strings.HasSuffix(want, c.stdout) || len(stalled.stdout+c.stdout) < len(want) {
		t.Fatalf("the streams gave %d and %d bytes of %d", len(stalled.stdout), len(c.stdout), len(want))
	}
}

func TestALoneReaderLosesNothingByStalling(t *testing.T) {
	g := newPromptGuest(t)
	c := g.start(script("echo $$ > pid; seq 2000000; true"))
	g.waitUntilStalled()
	equal(t, c.wait().stdout == numbers(2_000_000), true)
}

func TestTimeoutEndsTheWholeTree(t *testing.T) {
	g := newPromptGuest(t)
	running := func(pid string) bool {
		stat, err := os.ReadFile("/proc/" + pid + "/stat")
		return err == nil && !strings.Contains(string(stat), ") Z ")
	}
	// A busy machine may not get as far as "ready" in time, and is then given longer.
	start := func(text string, terminal *pb.PTY) (c *command, pids []string) {
		for ms := 500; ; ms *= 2 {
			req := script(text)
			req.Pty = terminal
			check(t, os.RemoveAll(g.home+"/pids"))
			c, err := g.tryStart(req, "Connect-Timeout-Ms", strconv.Itoa(ms))
			if err != nil {
				continue
			}
			c.disconnect()
			g.awaitEnd(c)
			list, _ := os.ReadFile(g.home + "/pids")
			pids, ready := strings.CutSuffix(string(list), "ready\n")
			for pid := range strings.FieldsSeq(pids) {
				t.Cleanup(func() {
					if n, _ := strconv.Atoi(pid); running(pid) {
						_ = syscall.Kill(n, syscall.SIGKILL)
					}
				})
			}
			if ready {
				return c, strings.Fields(pids)
			}
		}
	}
	const job = "sleep 600 >/dev/null 2>&1 & echo $! >>pids"
	const tree = "trap '' HUP; setsid sh -c '" + job + "'; " + job + "; (" + job + "); set -m; (" + job + "); sleep 600 & echo $! >>pids; echo ready >>pids; "
	_, finished := start(job+"; echo ready >>pids", nil)
	for _, test := range []struct {
		last, status, failure string
		terminal              *pb.PTY
	}{
		{"wait", "signal: killed", "signal: killed; the command reached its timeout", nil},
		{"wait", "signal: killed", "signal: killed; the command reached its timeout", &pb.PTY{}},
		{"true", "exit status 0", "", nil}, // a job holds its output
	} {
		c, pids := start(tree+test.last, test.terminal)
		equal(t, len(pids), 5)
		end := g.reconnect(c.selector()).wait().end
		equal(t, []string{end.Status, end.GetError()}, []string{test.status, test.failure})
		for _, pid := range pids[1:] {
			eventually(t, fmt.Sprintf("job %s of %v is killed", pid, pids), func() bool { return !running(pid) })
		}
		equal(t, running(pids[0]), true)
	}
	equal(t, running(finished[0]), true)
}

func TestDisconnectAndAReadersTimeoutKillNothing(t *testing.T) {
	g := newPromptGuest(t)
	c := g.start(script(gated+"echo alive"), "Connect-Timeout-Ms", "600000")
	c.disconnect()
	_, err := io.ReadAll(g.sendStream("127.0.0.1", pb.ProcessConnectProcedure, "Connect-Timeout-Ms: 50\r\n", fmt.Sprintf(`{"process":{"pid":%d}}`, c.pid)).Body)
	check(t, err)
	g.open()
	equal(t, g.reconnect(c.selector()).wait().stdout, "alive\n")
}
