package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"sync/atomic"
	"time"

	"agentenv/internal/sleep"
)

// A guest may be waiting for a range, so its retries come sooner than a download's.
const (
	firstRangePause = 20 * time.Millisecond
	lastRangePause  = 2 * time.Second
	// stallsPerRead is how many requests that hang fit into the time of one read.
	stallsPerRead = 4
)

// Blob is a blob in a registry. It is safe for concurrent use.
type Blob struct {
	session *session
	digest  string
	size    int64
	timeout time.Duration

	redirect      atomic.Pointer[string] // where the registry last sent us, until that fails
	ignoresRanges atomic.Bool
}

// IgnoresRanges reports whether a read has been answered with the whole blob.
func (b *Blob) IgnoresRanges() bool { return b.ignoresRanges.Load() }

// Fetch fills p from off on, with one request if all goes well. What may pass is
// tried again, from the byte that was reached, until the streamer's timeout.
func (b *Blob) Fetch(ctx context.Context, p []byte, off int64) error {
	if off < 0 || int64(len(p)) > b.size-off {
		return fmt.Errorf("%d bytes at %d are outside %s", len(p), off, b.digest)
	}
	if err := b.fetch(ctx, p, off); err != nil {
		return fmt.Errorf("layer %s of %s: %w", b.digest, b.session.named.Name(), err)
	}
	return nil
}

func (b *Blob) fetch(ctx context.Context, p []byte, off int64) error {
	deadline, pause := time.Now().Add(b.timeout), firstRangePause
	var refused *repository
	for len(p) > 0 {
		redirect := b.redirect.Load()
		repo, n, cause := b.attempt(ctx, min(b.timeout/stallsPerRead, time.Until(deadline)), refused, redirect, p, off)
		if cause == nil {
			return nil
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		b.redirect.CompareAndSwap(redirect, nil)
		p, off = p[n:], off+int64(n)
		transient, err := b.judge(repo, cause)
		var wait time.Duration
		switch {
		case n > 0 || redirect != nil: // a signed URL expires, and the registry gives another
		case errors.Is(err, ErrDenied) && refused == nil && repo != nil:
			refused = repo
		case !transient:
			return err
		default:
			wait, pause = pause-rand.N(pause/2), min(2*pause, lastRangePause)
			if status, ok := errors.AsType[*statusError](cause); ok {
				wait = max(wait, status.retryAfter)
			}
		}
		if wait >= time.Until(deadline) {
			return fmt.Errorf("%w (a read has %s)", err, b.timeout)
		}
		if !sleep.For(ctx, wait) {
			return ctx.Err()
		}
	}
	return nil
}

// judge takes a nil repo for one that was never signed in to.
func (b *Blob) judge(repo *repository, cause error) (transient bool, _ error) {
	switch host := b.session.at.host; {
	case errors.Is(cause, context.DeadlineExceeded):
		return true, fmt.Errorf("%s is too slow to answer", host)
	case repo == nil:
		return peer{host: host, reached: true}.judge(cause)
	}
	return repo.judge(cause)
}

// attempt makes one request, and says how much of p it filled.
func (b *Blob) attempt(ctx context.Context, limit time.Duration, refused *repository, redirect *string, p []byte, off int64) (repo *repository, n int, err error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if repo, err = b.session.connected(ctx, refused); err != nil {
		return repo, 0, err
	}
	url := repo.url + "/blobs/" + b.digest
	if redirect != nil {
		url = *redirect
	}
	resp, err := repo.get(ctx, url, http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", off, off+int64(len(p))-1)}})
	if status, ok := errors.AsType[*statusError](err); ok && status.code == http.StatusRequestedRangeNotSatisfiable {
		err = fail(ErrInvalid, "cut off: %s has fewer than the %d bytes that its manifest gives", repo.host, b.size)
	}
	if err != nil {
		return repo, 0, err
	}
	defer resp.Body.Close()
	first, end, err := b.span(resp, off)
	if err != nil {
		return repo, 0, err
	}
	if _, err := io.CopyN(io.Discard, resp.Body, off-first); err != nil {
		return repo, 0, err
	}
	if n, err = io.ReadFull(resp.Body, p[:min(int64(len(p)), end-off)]); err == nil && n < len(p) {
		err = io.ErrUnexpectedEOF
	}
	if err == nil && resp.Request.Response != nil {
		b.redirect.Store(new(resp.Request.URL.String()))
	}
	if err == nil && end == off+int64(n) {
		_, _ = resp.Body.Read(make([]byte, 1)) // a connection is used again only once its body has ended
	}
	return repo, n, err
}

// span says which of the blob's bytes an answer holds. They must include the one at off.
func (b *Blob) span(resp *http.Response, off int64) (first, end int64, _ error) {
	host, last, size := clip(resp.Request.URL.Host), b.size-1, resp.ContentLength
	if encoding := resp.Header.Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		return 0, 0, fail(ErrInvalid, "%s sent it encoded as %q", host, clip(encoding))
	}
	if resp.StatusCode == http.StatusPartialContent {
		size = -1 // it may be "*"
		if n, _ := fmt.Sscanf(resp.Header.Get("Content-Range"), "bytes %d-%d/%d", &first, &last, &size); n < 2 || first < 0 || first > off || last < off {
			return 0, 0, fail(ErrInvalid, "%s sent another part of it than was asked for", host)
		}
	} else {
		b.ignoresRanges.Store(true)
	}
	if size >= 0 && size != b.size {
		return 0, 0, fail(ErrInvalid, "corrupt: %s has %d bytes of it, and its manifest gives %d", host, size, b.size)
	}
	return first, min(last, b.size-1) + 1, nil
}
