package httpapi

import (
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/image"
	"agentenv/sandbox"
	"agentenv/team"
)

// keyedCalls is a handler under idempotent that replies with how often it has run.
type keyedCalls struct {
	t      *testing.T
	serve  fasthttp.RequestHandler
	runs   int
	during func() error
}

func newKeyedCalls(t *testing.T) *keyedCalls {
	k := &keyedCalls{t: t, during: func() error { return nil }}
	s := &server{Sandboxes: new(sandbox.Manager).Of(team.Operator)}
	k.serve = serve(s.idempotent(func(c *fasthttp.RequestCtx) error {
		k.runs++
		if err := k.during(); err != nil {
			return err
		}
		return reply(c, fasthttp.StatusCreated, []int{k.runs})
	}))
	return k
}

func (k *keyedCalls) want(status int, text, key, path, body string) {
	k.t.Helper()
	if got, reply := ask(k.serve, "POST "+path, body, "Idempotency-Key", key); got != status || !strings.Contains(reply, text) {
		k.t.Fatalf("got %d %s, want %d with %q", got, reply, status, text)
	}
}

func TestARepeatGetsTheFirstReply(t *testing.T) {
	k := newKeyedCalls(t)
	k.want(201, "[1]", "a", "/x", `{"p":1,"q":2}`)
	k.want(201, "[1]", "a", "/x", `{ "q": 2, "p": 1 }`)
	k.want(409, `"error_code":"idempotency_request_mismatch"`, "a", "/x", `{"p":1,"q":3}`)
	k.want(409, "idempotency_request_mismatch", "a", "/y", `{"p":1,"q":2}`)
	k.want(201, "[2]", "b", "/x", "")
	k.want(201, "[2]", "b", "/x", "{}")
	k.want(201, "[3]", "", "/x", "")
	k.want(201, "[4]", "", "/x", "")
	k.want(400, "Idempotency-Key must", "a b", "/x", "")
	k.want(400, "Idempotency-Key must", strings.Repeat("a", 256), "/x", "")
}

func TestARepeatDuringTheFirstIsRefused(t *testing.T) {
	k := newKeyedCalls(t)
	k.during = func() error {
		k.want(409, "idempotency_in_progress", "a", "/x", "")
		return nil
	}
	k.want(201, "[1]", "a", "/x", "")
	k.want(201, "[1]", "a", "/x", "")
}

func TestOnlyAFailureThatMayPassFreesAKey(t *testing.T) {
	k := newKeyedCalls(t)
	k.during = func() error { return sandbox.ErrClosed }
	k.want(503, "shutting down", "a", "/x", "")
	k.during = func() error { return image.ErrRegistry }
	k.want(424, "registry", "a", "/x", "")
	k.during = func() error { return team.ErrQuota }
	k.want(429, "over quota", "a", "/x", "")
	k.during = func() error { return sandbox.ErrPaused }
	k.want(409, "paused", "a", "/x", "")
	k.during = func() error { return nil }
	k.want(409, "paused", "a", "/x", "")
}

func TestKeysAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := newKeyedCalls(t)
		k.want(201, "[1]", "a", "/x", "")
		time.Sleep(keyRetention - time.Second)
		k.want(201, "[1]", "a", "/x", "")
		time.Sleep(time.Second)
		k.want(201, "[2]", "a", "/x", "")
	})
	for size, want := range map[int]int{1: maxKeys, maxReplyBytes / 10: 10} {
		var r replies
		body := make([]byte, size)
		for i := range want + 5 {
			r.claim(sandbox.Request{Key: strconv.Itoa(i), Time: time.Now()})
			r.keep(strconv.Itoa(i), 201, body)
		}
		if _, repeated := r.claim(sandbox.Request{Key: "5"}); !repeated || len(r.byKey) != want {
			t.Errorf("%d replies of %d bytes are kept, want the latest %d", len(r.byKey), size, want)
		}
	}
}
