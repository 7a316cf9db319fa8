package envd_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"

	pb "agentenv/envd/proto/processpb"
)

func stdin(c *command, data string) *pb.SendInputRequest {
	return &pb.SendInputRequest{Process: c.selector(), Input: &pb.ProcessInput{Input: &pb.ProcessInput_Stdin{Stdin: []byte(data)}}}
}

func keys(c *command, data string) *pb.SendInputRequest {
	return &pb.SendInputRequest{Process: c.selector(), Input: &pb.ProcessInput{Input: &pb.ProcessInput_Pty{Pty: []byte(data)}}}
}

func TestStdin(t *testing.T) {
	g := newGuest(t)
	c := g.start(script("wc -c; exec sleep 600"))
	call(g, g.process.SendInput, stdin(c, strings.Repeat("x", 1<<20)))
	refused(g, connect.CodeInternal, g.process.SendInput, keys(c, "x"))
	refused(g, connect.CodeInvalidArgument, g.process.SendInput, &pb.SendInputRequest{Process: c.selector()})
	refused(g, connect.CodeInternal, g.process.Update, &pb.UpdateRequest{Process: c.selector(), Pty: &pb.PTY{Size: &pb.PTY_Size{}}})
	for range 2 {
		call(g, g.process.CloseStdin, &pb.CloseStdinRequest{Process: c.selector()})
	}
	c.expect("1048576\n")
	refused(g, connect.CodeInternal, g.process.SendInput, stdin(c, "x"))
	g.signal(c, pb.Signal_SIGNAL_SIGKILL)
	c.wait()
	refused(g, connect.CodeNotFound, g.process.SendInput, stdin(c, "x"))
	refused(g, connect.CodeNotFound, g.process.CloseStdin, &pb.CloseStdinRequest{Process: c.selector()})
	refused(g, connect.CodeNotFound, g.process.Update, &pb.UpdateRequest{Process: c.selector()})

	req := script("cat; echo empty; exec sleep 600")
	req.Stdin = new(false)
	c = g.start(req).expect("empty")
	refused(g, connect.CodeInternal, g.process.SendInput, stdin(c, "x"))
	g.signal(c, pb.Signal_SIGNAL_SIGKILL)
}

func TestAbandonedInputDoesNotBlockTheNext(t *testing.T) {
	g := newGuest(t)
	c := g.start(script("until [ -e go ]; do sleep 0.01; done; tail -c 4"))
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	_, err := g.process.SendInput(ctx, connect.NewRequest(stdin(c, strings.Repeat("x", 200_000))))
	wantCode(t, err, connect.CodeDeadlineExceeded)
	call(g, g.process.SendInput, stdin(c, ""))
	g.put(g.home+"/go", "")
	call(g, g.process.SendInput, stdin(c, "last"))
	call(g, g.process.CloseStdin, &pb.CloseStdinRequest{Process: c.selector()})
	equal(t, c.wait().stdout, "last")
}

func TestStreamInput(t *testing.T) {
	g := newGuest(t)
	c := g.start(script("cat"))
	stream := g.process.StreamInput(t.Context())
	check(t, stream.Send(&pb.StreamInputRequest{Event: &pb.StreamInputRequest_Start{Start: &pb.StreamInputRequest_StartEvent{Process: c.selector()}}}))
	for _, word := range []string{"one ", "two "} {
		check(t, stream.Send(&pb.StreamInputRequest{Event: &pb.StreamInputRequest_Keepalive{Keepalive: &pb.Keepalive{}}}))
		check(t, stream.Send(&pb.StreamInputRequest{Event: &pb.StreamInputRequest_Data{Data: &pb.StreamInputRequest_DataEvent{Input: stdin(c, word).Input}}}))
		c.expect(word)
	}
	_, err := stream.CloseAndReceive()
	check(t, err)
	call(g, g.process.SendInput, stdin(c, "three"))
	c.expect("one two three")

	// Each of these is answered while its request is still open.
	for _, bad := range []struct{ timeout, message, code string }{
		{"60000", `{"start":{"process":{"pid":1}}}`, "not_found"},
		{"60000", `{"data":{"input":{"stdin":"eA=="}}}`, "invalid_argument"},
		{"200", fmt.Sprintf(`{"start":{"process":{"pid":%d}}}`, c.pid), "deadline_exceeded"},
	} {
		chunk := frame(bad.message)
		_, r := g.send("127.0.0.1", pb.ProcessStreamInputProcedure,
			"Content-Type: application/connect+json\r\nTransfer-Encoding: chunked\r\nConnect-Timeout-Ms: "+bad.timeout,
			fmt.Sprintf("%x\r\n%s\r\n", len(chunk), chunk))
		resp, err := http.ReadResponse(r, nil)
		check(t, err)
		body, err := io.ReadAll(resp.Body)
		check(t, err)
		reply{t: t, status: resp.StatusCode, body: string(body)}.want(200, bad.code)
	}
	g.signal(c, pb.Signal_SIGNAL_SIGKILL)
}

func TestTerminal(t *testing.T) {
	g := newGuest(t)
	c := g.start(&pb.StartRequest{
		Process: &pb.ProcessConfig{Cmd: "bash", Args: []string{"--norc", "-i"}, Envs: map[string]string{"PS1": "status=$? "}},
		Pty:     &pb.PTY{Size: &pb.PTY_Size{Cols: 100, Rows: 30}},
	})
	enter := func(line, want string) {
		t.Helper()
		call(g, g.process.SendInput, keys(c, line))
		c.expect(want)
	}
	enter("stty size; stat -c owner=%u $(tty)\n", "owner=1234")
	c.expect("30 100")
	call(g, g.process.Update, &pb.UpdateRequest{Process: c.selector(), Pty: &pb.PTY{Size: &pb.PTY_Size{Cols: 120, Rows: 40}}})
	enter("stty size\n", "40 120")
	// The job itself says that it runs, since a shell can lose an interrupt that comes just before its exec.
	enter("echo job=x | sed -u s/x/2/ - /dev/tty\n", "job=2")
	enter("\x03", "status=130")
	refused(g, connect.CodeInternal, g.process.SendInput, stdin(c, "x"))
	refused(g, connect.CodeInternal, g.process.CloseStdin, &pb.CloseStdinRequest{Process: c.selector()})

	// A job that still holds the terminal does not delay the end.
	enter("(until [ -e go ]; do sleep 0.01; done; touch done) & exit 6\n", "")
	equal(t, c.wait().end.ExitCode, 6)
	g.put(g.home+"/go", "")
	eventually(t, "the job finishes", func() bool { return exists(g.home + "/done") })
}
