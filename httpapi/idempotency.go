package httpapi

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox"
)

// keyForm is wider than E2B's, which has only lower case, digits and hyphens.
var keyForm = regexp.MustCompile(`^[!-~]{1,255}$`)

type requestKey struct{}

// requestOf is what a handler under idempotent stores with each sandbox that it makes.
func requestOf(c *fasthttp.RequestCtx) sandbox.Request {
	request, _ := c.UserValue(requestKey{}).(sandbox.Request)
	return request
}

// idempotent makes a request that repeats an Idempotency-Key get the first one's
// reply, and do nothing. A handler that makes sandboxes must give them requestOf.
func (s *server) idempotent(h handler) handler {
	return func(c *fasthttp.RequestCtx) error {
		key := string(c.Request.Header.Peek("Idempotency-Key"))
		if key == "" {
			return h(c)
		}
		if !keyForm.MatchString(key) {
			return invalid("Idempotency-Key must be at most 255 ASCII characters with no spaces, not %.40q", key)
		}
		request := sandbox.Request{Key: key, Digest: digest(c), Time: time.Now().UTC()}
		if first, repeated := s.replies.claim(request); repeated {
			return replay(c, request, first)
		}
		defer s.replies.release(key)
		if made := s.Sandboxes.MadeBy(key, request.Time.Add(-keyRetention)); len(made) > 0 {
			return s.replayRecords(c, request, made)
		}
		c.SetUserValue(requestKey{}, request)
		serve(h)(c)
		if status := c.Response.StatusCode(); !MayBeRetried(status) {
			s.replies.keep(key, status, bytes.Clone(c.Response.Body()))
		}
		return nil
	}
}

// MayBeRetried is true of a failure of the server or a registry, and of a full quota. They changed nothing, and a retry may fare better.
func MayBeRetried(status int) bool {
	return status >= fasthttp.StatusInternalServerError || status == fasthttp.StatusTooManyRequests || status == fasthttp.StatusFailedDependency
}

// digest stands for a request's path and body, however its JSON is spaced and ordered.
func digest(c *fasthttp.RequestCtx) string {
	body := c.PostBody()
	var value any = map[string]any{}
	if decode(c, &value) == nil {
		body, _ = json.Marshal(value) // what was decoded encodes
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%s\x00%s", c.Path(), body))
	return hex.EncodeToString(sum[:])
}

func replay(c *fasthttp.RequestCtx, request sandbox.Request, first keptReply) error {
	switch {
	case first.Digest != request.Digest:
		return refuseMismatch(c)
	case first.status == 0:
		return RefuseInProgress(c)
	}
	return reply(c, first.status, json.RawMessage(first.body))
}

// replayRecords answers a repeat whose first reply has gone, as after a restart,
// from the sandboxes that it made. They cannot tell which of a fork's children failed.
func (s *server) replayRecords(c *fasthttp.RequestCtx, request sandbox.Request, made []sandbox.Info) error {
	if made[0].Request.Digest != request.Digest {
		return refuseMismatch(c)
	}
	if made[0].State != sandbox.Lost && !bytes.HasSuffix(c.Path(), []byte("/fork")) {
		return reply(c, fasthttp.StatusCreated, s.sandboxView(c, made[0]))
	}
	names := make([]string, len(made))
	for i, info := range made {
		names[i] = fmt.Sprintf("%s (%s)", info.ID, info.State)
	}
	return refuseKey(c, fasthttp.StatusUnprocessableEntity, "idempotency_outcome_unknown",
		"the first reply to this Idempotency-Key is no longer kept; that request made "+strings.Join(names, ", "))
}

// RefuseInProgress answers a repeat of a request that has yet to be answered.
func RefuseInProgress(c *fasthttp.RequestCtx) error {
	return refuseKey(c, fasthttp.StatusConflict, "idempotency_in_progress", "the first request with this Idempotency-Key is still running")
}

func refuseMismatch(c *fasthttp.RequestCtx) error {
	return refuseKey(c, fasthttp.StatusConflict, "idempotency_request_mismatch", "this Idempotency-Key was used for a different request")
}

// refuseKey replies with an error that has one of E2B's codes for programs.
func refuseKey(c *fasthttp.RequestCtx, status int, code, message string) error {
	return reply(c, status, map[string]any{"code": status, "error_code": code, "message": message})
}
