package httpapi

import (
	"sync"
	"time"

	"agentenv/sandbox"
)

const (
	keyRetention  = 24 * time.Hour
	maxKeys       = 20_000
	maxReplyBytes = 32 << 20
)

// replies are those given to one team's requests with an Idempotency-Key. The oldest go
// first. The zero value is ready.
type replies struct {
	mu    sync.Mutex
	byKey map[string]keptReply
	kept  []string // the keys that have a reply, oldest first
	bytes int
}

type keptReply struct {
	sandbox.Request
	status int // 0 while the request runs
	body   []byte
}

// claim returns the earlier request with the same key, if there is one.
// Otherwise the key is the caller's, who must release it.
func (r *replies) claim(request sandbox.Request) (first keptReply, repeated bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.trim()
	if first, repeated = r.byKey[request.Key]; repeated {
		return first, true
	}
	if r.byKey == nil {
		r.byKey = map[string]keptReply{}
	}
	r.byKey[request.Key] = keptReply{Request: request}
	return keptReply{}, false
}

// keep gives a claimed key its reply.
func (r *replies) keep(key string, status int, body []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byKey[key] = keptReply{r.byKey[key].Request, status, body}
	r.kept, r.bytes = append(r.kept, key), r.bytes+len(body)
}

// release frees a claimed key that got no reply to keep.
func (r *replies) release(key string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byKey[key].status == 0 {
		delete(r.byKey, key)
	}
}

func (r *replies) trim() {
	for len(r.kept) > 0 {
		oldest := r.byKey[r.kept[0]]
		if len(r.kept) <= maxKeys && r.bytes <= maxReplyBytes && time.Since(oldest.Time) < keyRetention {
			return
		}
		delete(r.byKey, oldest.Key)
		r.kept, r.bytes = r.kept[1:], r.bytes-len(oldest.body)
	}
}
