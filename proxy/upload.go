package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/valyala/fasthttp"
)

// uploadStride is how much of an upload must come in each requestTimeout, so that a trickle cannot last for ever.
const uploadStride = 64 << 10

func isUpload(c *fasthttp.RequestCtx) bool {
	return c.IsPut() && bytes.HasPrefix(c.URI().PathOriginal(), []byte("/uploads/"))
}

// serveUpload lets the API read a body from the connection, as RequestBodyStream.
func (s *Server) serveUpload(c *client) bool {
	length := requestLength(&c.ctx.Request.Header)
	body := &upload{client: c, left: int64(max(length, 0)), chunked: length == chunked}
	c.ctx.Request.SetBodyStream(body, length)
	s.api(&c.ctx)
	if !body.ended() {
		return c.sendLast()
	}
	return c.send()
}

// upload is a request's body, of any size. It ends in io.EOF only if it is whole.
type upload struct {
	*client
	left    int64         // of the body, or of its current chunk
	chunked bool          // whether more chunks follow
	owed    int           // of the current stride
	waited  time.Duration // for it, which leaves out the API's own delays
	begun   bool
	err     error
}

func (u *upload) ended() bool { return u.left == 0 && !u.chunked }

func (u *upload) Read(p []byte) (n int, err error) {
	if u.err == nil && !u.ended() {
		if u.owed <= 0 {
			u.owed, u.waited = uploadStride, 0
		}
		began := time.Now()
		u.within(max(requestTimeout-u.waited, time.Nanosecond))
		n, err = u.read(p)
		u.waited += time.Since(began)
		if u.owed -= n; errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		} else if errors.Is(err, os.ErrDeadlineExceeded) {
			err = fmt.Errorf("it came more slowly than the limit of %d KiB in %v", uploadStride>>10, requestTimeout)
		}
		if err != nil && !u.ended() {
			u.err = fmt.Errorf("the request's body broke off: %w", err)
		}
	}
	if n == 0 && u.ended() {
		return 0, io.EOF
	}
	return n, u.err
}

// read asks for the body only now, so that a client whom the API refuses need not send it.
func (u *upload) read(p []byte) (n int, err error) {
	switch {
	case !u.begun:
		u.begun, err = true, u.inviteBody()
	case u.left == 0:
		err = readChunkEnd(u.w, u.r)
	}
	if err == nil && u.left == 0 {
		err = u.nextChunk()
	}
	if err != nil || u.ended() {
		return 0, err
	}
	n, err = u.r.Read(p[:min(int64(len(p)), u.left)])
	u.left -= int64(n)
	return n, err
}

func (u *upload) nextChunk() (err error) {
	if u.left, err = readChunkSize(u.w, u.r); err != nil || u.left > 0 {
		return err
	}
	err = copyTrailers(bufio.NewWriter(io.Discard), u.r)
	u.chunked = err != nil
	return err
}
