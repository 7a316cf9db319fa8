package proxy

import (
	"bytes"
	"errors"
	"strconv"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/envd/api"
	"agentenv/sandbox"
)

// ErrTooManySearches means that signed URLs are not being looked into just now.
var ErrTooManySearches = errors.New("too many signed URLs that no sandbox signed; try again in a second")

// signedURL is a request for /files that carries its own authority.
type signedURL struct{ path, op, user, expiry, signature string }

func parseSignedURL(method, uri []byte) (signedURL, bool) {
	query, ok := bytes.CutPrefix(uri, []byte("/files?"))
	if !ok {
		return signedURL{}, false
	}
	var args fasthttp.Args
	args.ParseBytes(query)
	get := func(name string) string { return string(args.Peek(name)) }
	url := signedURL{get("path"), "read", get("username"), get("signature_expiration"), get("signature")}
	if string(method) == fasthttp.MethodPost {
		url.op = "write"
	}
	return url, url.signature != ""
}

func (u signedURL) signedWith(token string) bool {
	return same([]byte(u.signature), api.Signature(u.path, u.op, u.user, token, u.expiry))
}

func (u signedURL) expired() bool {
	at, err := strconv.ParseInt(u.expiry, 10, 64)
	return u.expiry != "" && (err != nil || time.Now().Unix() > at)
}

// Signer is the id of the sandbox that signed a request for /files, or empty if none of these did.
func Signer(sandboxes []sandbox.Info, method, uri string) string {
	if url, ok := parseSignedURL([]byte(method), []byte(uri)); ok {
		for i := range sandboxes {
			if url.signedWith(sandboxes[i].AccessToken) {
				return sandboxes[i].ID
			}
		}
	}
	return ""
}

// searchHere tries every sandbox's token, since the URL names no sandbox.
func (s *Server) searchHere(method, uri string) (string, error) {
	if s.searches.Tokens() < 1 {
		return "", ErrTooManySearches
	}
	if id := Signer(s.sandboxes.List(), method, uri); id != "" {
		return id, nil
	}
	s.searches.Allow()
	return "", sandbox.ErrNotFound
}

// routeBySignature names the signer in the request too, so that no other node need search.
func (s *Server) routeBySignature(h *fasthttp.RequestHeader) (destination, *refusal) {
	id, err := s.findSigner(string(h.Method()), string(h.RequestURI()))
	switch {
	case errors.Is(err, sandbox.ErrNotFound):
		return destination{}, refuse(fasthttp.StatusUnauthorized, "invalid signature")
	case errors.Is(err, ErrTooManySearches):
		return destination{}, refuse(fasthttp.StatusTooManyRequests, "%v", err)
	case err != nil:
		return destination{}, destination{}.unreachable(err)
	}
	h.Set(headerSandboxID, id)
	h.Set(headerSandboxPort, strconv.Itoa(api.Port))
	return destination{id, api.Port}, nil
}
