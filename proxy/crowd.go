package proxy

import (
	"errors"
	"time"

	"github.com/valyala/fasthttp"
)

// A client that is waiting has yet to send the whole head of its next request.
const (
	waiting int32 = iota
	busy
	dropped
)

// lookAtMost bounds the search for an idle client, which begins at a random place.
const lookAtMost = 1024

// makeRoomLocked reports whether another client fits. A full server hangs up on
// one that has no request under way, so silent clients keep no one out.
func (s *Server) makeRoomLocked() bool {
	if s.capacity == 0 || len(s.clients) < s.capacity {
		return true
	}
	looked := 0
	for c := range s.clients {
		if s.dropLocked(c) {
			return true
		}
		if looked++; looked == lookAtMost {
			break
		}
	}
	return false
}

// dropLocked hangs up on a client, unless it has a request under way.
func (s *Server) dropLocked(c *client) bool {
	if !c.state.CompareAndSwap(waiting, dropped) {
		return false
	}
	_ = c.tcp.SetLinger(-1) // its last reply may still be on its way
	c.tcp.Close()
	delete(s.clients, c)
	return true
}

// turnAway says why, if that takes no handshake. A new socket takes so little at once.
func (s *Server) turnAway(c *client, plain bool) {
	defer c.close()
	if !plain {
		return
	}
	c.setRefusal(refuse(fasthttp.StatusServiceUnavailable, "the server has %d connections in use, which is its limit (max-connections)", s.capacity))
	c.ctx.Response.SetConnectionClose()
	c.within(time.Second)
	c.send()
}

// rest leaves a client between requests with no more than its fixed buffers.
func (c *client) rest() {
	if c.begun.sent { // by a lane
		return
	}
	c.ctx.Request.ReleaseBody(bufferSize)
	c.ctx.Response.ReleaseBody(bufferSize)
	c.state.Store(waiting)
}

// isTimeout goes by the method, since fasthttp has an error of its own for it.
func isTimeout(err error) bool {
	var timeout interface{ Timeout() bool }
	return errors.As(err, &timeout) && timeout.Timeout()
}

func tooSlow(part string) *refusal {
	return refuse(fasthttp.StatusRequestTimeout, "the request's %s took over %v, which is the limit", part, requestTimeout)
}
