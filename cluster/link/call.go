package link

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/valyala/fasthttp"
)

// bufferSize is that of a read buffer, and so the limit on a reply's head.
const bufferSize = 32 << 10

type buffers struct {
	r *bufio.Reader
	w *bufio.Writer
}

var spareBuffers = sync.Pool{New: func() any {
	return &buffers{bufio.NewReaderSize(nil, bufferSize), bufio.NewWriterSize(nil, bufferSize/2)}
}}

// Do sends a request once, and reads all of its reply. If ctx ends first, the peer sees its client hang up.
// An error is ErrNotSent or ErrNoReply.
func (l *Link) Do(ctx context.Context, req *fasthttp.Request, resp *fasthttp.Response) error {
	c, err := l.Get(ctx)
	if err != nil {
		return err
	}
	var silence error
	stopWatching := l.Watch(func(err error) {
		silence = err
		c.Close()
	})
	stillWanted := context.AfterFunc(ctx, func() { c.Close() })
	reusable, err := c.exchange(req, resp)
	stopWatching()
	if stillWanted() && silence == nil && reusable {
		c.Recycle()
		return nil
	}
	c.Close()
	switch {
	case err == nil:
		return nil
	case silence != nil:
		return silence
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	}
	return l.failure(ErrNoReply, err)
}

func (c *Conn) exchange(req *fasthttp.Request, resp *fasthttp.Response) (reusable bool, err error) {
	b := spareBuffers.Get().(*buffers)
	defer spareBuffers.Put(b)
	b.r.Reset(c)
	b.w.Reset(c)
	if len(req.Header.Host()) == 0 {
		req.Header.SetHost("cluster")
	}
	if err = req.Write(b.w); err == nil {
		err = b.w.Flush()
	}
	if err != nil {
		return false, err
	}
	resp.SkipBody = req.Header.IsHead()
	err = resp.Read(b.r)
	return err == nil && b.r.Buffered() == 0 && !resp.ConnectionClose() && !req.ConnectionClose(), err
}

// Failure is a reply that is no success, in the shape of the API's.
type Failure struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (f *Failure) Error() string { return f.Message }

// headerCall tells a member's own request from a client's that it passes on, from which it has taken such headers.
const headerCall = "Aenv-Call"

// Call posts in to one of the cluster's own routes, and reads the reply into out, which may be nil.
// An error is a Failure, or as for Do.
func (l *Link) Call(ctx context.Context, route string, in, out any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	req, resp := fasthttp.AcquireRequest(), fasthttp.AcquireResponse()
	defer fasthttp.ReleaseRequest(req)
	defer fasthttp.ReleaseResponse(resp)
	req.Header.SetMethod(fasthttp.MethodPost)
	req.SetRequestURI(route)
	req.Header.Set(headerCall, "1")
	req.SetBodyRaw(body)
	if err := l.Do(ctx, req, resp); err != nil {
		return err
	}
	if status := resp.StatusCode(); status != fasthttp.StatusOK {
		failure := &Failure{Message: fmt.Sprintf("%s answered %s with %d", l.peer.ID, route, status)}
		_ = json.Unmarshal(resp.Body(), failure) // the message above stands in
		failure.Code = status
		return failure
	}
	if out == nil {
		return nil
	}
	return l.failure(ErrNoReply, json.Unmarshal(resp.Body(), out))
}

// Handler serves a route for Call.
func Handler[In, Out any](serve func(*fasthttp.RequestCtx, In) (Out, error)) fasthttp.RequestHandler {
	return func(c *fasthttp.RequestCtx) {
		var in In
		if len(c.Request.Header.Peek(headerCall)) == 0 {
			Fail(c, &Failure{fasthttp.StatusForbidden, "only the cluster's own processes may call this"})
		} else if err := json.Unmarshal(c.PostBody(), &in); err != nil {
			Fail(c, &Failure{fasthttp.StatusBadRequest, "the body is not what this route takes: " + err.Error()})
		} else if out, err := serve(c, in); err != nil {
			Fail(c, err)
		} else {
			Reply(c, fasthttp.StatusOK, out)
		}
	}
}

// Fail replies with an error: a 500, unless it is a Failure.
func Fail(c *fasthttp.RequestCtx, err error) {
	code := fasthttp.StatusInternalServerError
	if failure, ok := errors.AsType[*Failure](err); ok {
		code = failure.Code
	}
	Reply(c, code, Failure{code, err.Error()})
}

// Reply replies with JSON.
func Reply(c *fasthttp.RequestCtx, status int, body any) {
	data, err := json.Marshal(body)
	if err != nil {
		Fail(c, err)
		return
	}
	c.SetStatusCode(status)
	c.SetContentType("application/json")
	c.SetBody(data)
}
