package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/valyala/fasthttp"
)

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
	left    int64 // of the body, or of its current chunk
	chunked bool  // whether more chunks follow
	begun   bool
	err     error
}

func (u *upload) ended() bool { return u.left == 0 && !u.chunked }

func (u *upload) Read(p []byte) (n int, err error) {
	if u.err == nil && !u.ended() {
		u.within(requestTimeout)
		if n, err = u.read(p); errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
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
