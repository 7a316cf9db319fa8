package httpapi

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"fmt"
	"strconv"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/team"
)

// linkLifetime is how long after an upload's URL was given its request may begin.
const linkLifetime = time.Hour

// WrongKey is the message for a key that nobody has.
const WrongKey = "the API key is wrong or has been revoked; `aenv env` prints the operator's"

type callerKey struct{}

// keyOf is the key that an authenticated request came with. The operator's is the zero one.
func keyOf(c *fasthttp.RequestCtx) team.Key { return c.UserValue(callerKey{}).(team.Key) }

// teamOf is an authenticated request's team.
func teamOf(c *fasthttp.RequestCtx) string { return keyOf(c).Team }

func (n *node) authenticate(c *fasthttp.RequestCtx) error {
	key, err := n.identify(c)
	if err == nil {
		c.SetUserValue(callerKey{}, key)
	}
	return err
}

// KeyGiven is what a request offers as its key. For metrics that may be a bearer token, which is all that Prometheus could send before 2.55.
func KeyGiven(c *fasthttp.RequestCtx) []byte {
	key := c.Request.Header.Peek("X-API-Key")
	if len(key) == 0 && string(c.URI().PathOriginal()) == "/metrics" {
		if scheme, token, _ := bytes.Cut(c.Request.Header.Peek(fasthttp.HeaderAuthorization), []byte(" ")); bytes.EqualFold(scheme, []byte("Bearer")) {
			return token
		}
	}
	return key
}

func (n *node) identify(c *fasthttp.RequestCtx) (key team.Key, err error) {
	secret := KeyGiven(c)
	switch {
	case len(secret) == 0 && c.IsPut() && c.QueryArgs().Has("signature"):
		return n.checkLink(c)
	case len(secret) == 0:
		return key, fail(fasthttp.StatusUnauthorized, "the X-API-Key header is missing; `aenv env` prints the key")
	case subtle.ConstantTimeCompare(secret, []byte(n.Key)) == 1:
		return key, nil
	}
	key, ok := n.Teams.Authenticate(secret)
	if !ok {
		return key, fail(fasthttp.StatusUnauthorized, WrongKey)
	}
	return key, nil
}

// link adds to path what lets a PUT of it, and nothing else, count as made with a key.
func (n *node) link(path string, by team.Key) string {
	expires := time.Now().Add(linkLifetime).Unix()
	return fmt.Sprintf("%s?expires=%d&keyID=%s&signature=%s", path, expires, by.ID, n.sign(path, expires, by.ID))
}

func (n *node) sign(path string, expires int64, keyID string) string {
	mac := hmac.New(sha256.New, []byte(n.Key))
	fmt.Fprintf(mac, "PUT %q %d %q", path, expires, keyID)
	return hex.EncodeToString(mac.Sum(nil))
}

func (n *node) checkLink(c *fasthttp.RequestCtx) (team.Key, error) {
	expires, _ := strconv.ParseInt(query(c, "expires"), 10, 64) // zero was never signed
	id := query(c, "keyID")
	key, known := n.Teams.Key(id)
	switch {
	case !hmac.Equal(c.QueryArgs().Peek("signature"), []byte(n.sign(string(c.URI().PathOriginal()), expires, id))):
		return key, fail(fasthttp.StatusUnauthorized, "the URL's signature is wrong")
	case time.Now().Unix() > expires:
		return key, fail(fasthttp.StatusUnauthorized, "the URL has expired; ask for another")
	case id != "" && !known:
		return key, fail(fasthttp.StatusUnauthorized, "the key that asked for the URL has been revoked")
	}
	return key, nil
}
