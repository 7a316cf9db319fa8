package e2b

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"agentenv/envd/proto/processpb"
)

// scripted is a guest that answers any request with what it writes.
type scripted func(w io.Writer)

func (script scripted) RoundTrip(req *http.Request) (*http.Response, error) {
	r, w := io.Pipe()
	go func() {
		script(w)
		w.Close()
	}()
	context.AfterFunc(req.Context(), func() { w.CloseWithError(context.Cause(req.Context())) })
	return &http.Response{StatusCode: http.StatusOK, Body: r}, nil
}

func (script scripted) run(t *testing.T, stdout io.Writer) (int, error) {
	guest := Envd{HTTP: &http.Client{Transport: script}, URL: "http://guest.test"}
	p, err := guest.As("").Launch(t.Context(), Program{Argv: []string{"true"}})
	if err != nil {
		return 0, err
	}
	return p.Wait(stdout, io.Discard)
}

func emit(w io.Writer, events ...string) {
	for _, event := range events {
		var response processpb.StartResponse
		if err := protojson.Unmarshal([]byte(`{"event":{`+event+`}}`), &response); err != nil {
			panic(err)
		}
		encoded, _ := proto.Marshal(&response)
		_, _ = w.Write(append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(encoded))), encoded...))
	}
}

const started = `"start":{"pid":7}`

func TestStatusIsAShells(t *testing.T) {
	for end, want := range map[string]int{
		`"exited":true`: 0, `"exitCode":3`: 3, `"exitCode":256`: 255,
		`"exitCode":-1,"status":"signal: killed"`:                           137,
		`"exitCode":-1,"status":"signal: segmentation fault (core dumped)"`: 139,
		`"exitCode":-1,"status":"signal: bad system call"`:                  159,
		`"exitCode":-1,"status":"signal: signal 34"`:                        162,
		`"exitCode":-1,"status":"nonsense"`:                                 255,
	} {
		if got, err := scripted(func(w io.Writer) { emit(w, started, `"end":{`+end+`}`) }).run(t, io.Discard); got != want || err != nil {
			t.Errorf("%s gave %d, %v, want %d", end, got, err, want)
		}
	}
}

func TestBrokenStreamsFail(t *testing.T) {
	for want, script := range map[string]scripted{
		"was cut":               func(w io.Writer) { emit(w, started) },
		"which process":         func(w io.Writer) { emit(w, `"start":{"pid":1}`) },
		"not an event":          func(w io.Writer) { _, _ = w.Write([]byte{0, 0, 0, 0, 2, 10, 99}) },
		"how the process ended": func(w io.Writer) { _, _ = w.Write([]byte{2, 0, 0, 0, 2, '{', '}'}) },
		"too long":              func(w io.Writer) { _, _ = w.Write([]byte{0, 255, 255, 255, 255}) },
	} {
		if _, err := script.run(t, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestRequestsMatchTheProtocol(t *testing.T) {
	for _, c := range []struct {
		got  message
		kind proto.Message
		want string
	}{
		{
			startRequest(Program{Argv: []string{"a", "", "b"}, Env: map[string]string{"K": "v"}, Dir: "/d", Terminal: &Size{Cols: 9, Rows: 4}}), new(processpb.StartRequest),
			`{"process":{"cmd":"a","args":["","b"],"envs":{"K":"v"},"cwd":"/d"},"stdin":false,"pty":{"size":{"cols":9,"rows":4}}}`,
		},
		{inputRequest(7, false, []byte("hi")), new(processpb.SendInputRequest), `{"process":{"pid":7},"input":{"stdin":"aGk="}}`},
		{inputRequest(7, true, []byte("hi")), new(processpb.SendInputRequest), `{"process":{"pid":7},"input":{"pty":"aGk="}}`},
		{resizeRequest(7, Size{Cols: 9, Rows: 4}), new(processpb.UpdateRequest), `{"process":{"pid":7},"pty":{"size":{"cols":9,"rows":4}}}`},
	} {
		got, want := proto.Clone(c.kind), proto.Clone(c.kind)
		if err := errors.Join(proto.Unmarshal(c.got, got), protojson.Unmarshal([]byte(c.want), want)); err != nil || !proto.Equal(got, want) {
			t.Errorf("got %v, %v, want %s", got, err, c.want)
		}
	}
}

type stalledPipe struct{}

func (stalledPipe) Write(p []byte) (int, error) {
	time.Sleep(time.Hour)
	return len(p), nil
}

func TestOnlyAGuestsSilenceEndsAStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := scripted(func(w io.Writer) {
			emit(w, started, `"data":{"stdout":"aGk="}`)
			for range 1000 {
				time.Sleep(pingInterval)
				emit(w, `"keepalive":{}`)
			}
			emit(w, `"end":{}`)
		}).run(t, stalledPipe{})
		if err != nil {
			t.Fatal(err)
		}
		_, err = scripted(func(w io.Writer) {
			emit(w, started)
			<-t.Context().Done()
		}).run(t, io.Discard)
		if !errors.Is(err, ErrSilent) {
			t.Fatalf("got %v", err)
		}
	})
}
