package httpapi

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/valyala/fasthttp"

	"agentenv/template/uploads"
)

// uploadLink gives a URL that needs no key, since the SDKs send none to it.
func (s *server) uploadLink(c *fasthttp.RequestCtx) error {
	hash := pathValue(c, "hash")
	_, err := s.Uploads.Find(hash)
	if err != nil && !errors.Is(err, uploads.ErrMissing) {
		return err
	}
	scheme := "http"
	if c.IsTLS() || string(c.Request.Header.Peek("X-Forwarded-Proto")) == "https" {
		scheme = "https"
	}
	return reply(c, fasthttp.StatusCreated, map[string]any{
		"present": err == nil,
		"url":     fmt.Sprintf("%s://%s%s", scheme, c.Request.Header.Host(), s.link("/uploads/"+hash, keyOf(c))),
	})
}

// clientBody marks a failure to read as the client's.
type clientBody struct{ io.Reader }

func (b clientBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // only a bare EOF is a clean end
		err = invalid("the upload did not arrive whole: %v", err)
	}
	return n, err
}

func (s *server) upload(c *fasthttp.RequestCtx) error {
	body := c.RequestBodyStream()
	if body == nil {
		body = bytes.NewReader(c.PostBody())
	}
	if err := s.checkUpload(int64(c.Request.Header.ContentLength()), 0); err != nil {
		return err
	}
	if err := s.Uploads.Put(pathValue(c, "hash"), &checkedUpload{Reader: clientBody{body}, server: s}); err != nil {
		return err
	}
	return noContent(c)
}

func (s *server) uploaded(c *fasthttp.RequestCtx) error {
	if _, err := s.Uploads.Find(pathValue(c, "hash")); errors.Is(err, uploads.ErrMissing) {
		return fail(fasthttp.StatusNotFound, "%v", err)
	} else if err != nil {
		return err
	}
	return noContent(c)
}
