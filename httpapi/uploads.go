package httpapi

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/template/uploads"
)

// linkLifetime is how long after an upload's URL was given its request may begin.
const linkLifetime = time.Hour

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
	path, expires := "/uploads/"+hash, time.Now().Add(linkLifetime).Unix()
	return reply(c, fasthttp.StatusCreated, map[string]any{
		"present": err == nil,
		"url":     fmt.Sprintf("%s://%s%s?expires=%d&signature=%s", scheme, c.Request.Header.Host(), path, expires, s.sign(path, expires)),
	})
}

func (s *server) sign(path string, expires int64) string {
	mac := hmac.New(sha256.New, []byte(s.Key))
	fmt.Fprintf(mac, "PUT %s %d", path, expires)
	return hex.EncodeToString(mac.Sum(nil))
}

func (s *server) checkUploadLink(c *fasthttp.RequestCtx) error {
	expires, _ := strconv.ParseInt(query(c, "expires"), 10, 64) // zero was never signed
	switch {
	case !hmac.Equal(c.QueryArgs().Peek("signature"), []byte(s.sign(string(c.URI().PathOriginal()), expires))):
		return fail(fasthttp.StatusUnauthorized, "the URL's signature is wrong")
	case time.Now().Unix() > expires:
		return fail(fasthttp.StatusUnauthorized, "the URL has expired; ask for another")
	}
	return nil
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
	if err := s.Uploads.Put(pathValue(c, "hash"), clientBody{body}); err != nil {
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
