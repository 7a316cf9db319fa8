package httpapi

import (
	"bytes"
	"cmp"
	"io"

	"github.com/valyala/fasthttp"
	"golang.org/x/time/rate"
)

// Limits are those that the operator chooses, each for every team alone. Zero is no limit.
type Limits struct {
	RequestRate int // a second
	UploadMB    int
}

// burstSeconds is how many seconds' requests a team may make at once.
const burstSeconds = 10

func (l Limits) newLimiter() *rate.Limiter {
	return rate.NewLimiter(cmp.Or(rate.Limit(l.RequestRate), rate.Inf), burstSeconds*l.RequestRate)
}

// checkRate always lets a kill through, since a refused one leaves a sandbox running.
func (s *server) checkRate(c *fasthttp.RequestCtx) error {
	if s.requests.Allow() || c.IsDelete() && bytes.HasPrefix(c.URI().PathOriginal(), []byte("/sandboxes/")) {
		return nil
	}
	c.Response.Header.Set(fasthttp.HeaderRetryAfter, "1")
	return fail(fasthttp.StatusTooManyRequests, "the team is over its limit of %d requests a second (request-rate)", s.RequestRate)
}

// checkUpload refuses an upload of size bytes, of which some are stored already. Guests' disks
// share the filesystem, and a write that fails there spoils every later capture.
func (s *server) checkUpload(size, stored int64) error {
	if s.UploadMB > 0 && size > int64(s.UploadMB)<<20 {
		return fail(fasthttp.StatusRequestEntityTooLarge, "the upload is over the limit of %d MiB (max-upload-mb)", s.UploadMB)
	}
	free, err := s.Uploads.Free()
	if room := (free + stored) / 2; err == nil && size > room {
		return fail(fasthttp.StatusRequestEntityTooLarge, "the upload is over the limit of half the server's free disk, which is %d MiB", room>>20)
	}
	return err
}

// uploadCheckEvery is how far an upload may go past a limit before that is noticed.
const uploadCheckEvery = 1 << 20

// checkedUpload applies the limits as a body comes: it may give no length, and others may be filling the disk.
type checkedUpload struct {
	io.Reader
	server        *server
	read, checked int64
}

func (u *checkedUpload) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if u.read += int64(n); err != nil || u.read-u.checked >= uploadCheckEvery {
		u.checked, err = u.read, cmp.Or(u.server.checkUpload(u.read, u.read-int64(n)), err)
	}
	return n, err
}
