package image

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"
)

// Layer is one tar of changes to the filesystem, or one overlaybd layer.
type Layer struct {
	Digest string // of the stored bytes; DiffID again if an archive records none
	DiffID string // of the uncompressed tar
	Size   int64  // stored

	stored digest.Digest // empty if there is none to check
	open   opener
}

// Open streams the uncompressed tar, working a few megabytes ahead of the
// reader. Read gives io.EOF only once both the digest and the diff id were
// verified. Anything else, or more than limit uncompressed bytes, is an error
// that names the layer. A tar reader stops early: drain the stream after it.
//
// progress may be nil. It gets the stored bytes read so far, on another
// goroutine, and never after Close has returned.
func (l Layer) Open(ctx context.Context, limit int64, progress func(done int64)) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancel(ctx)
	source, err := l.open(ctx)
	if err != nil {
		cancel()
		return nil, l.blame(err)
	}
	return readAhead(ctx, cancel, l.blame, func(w io.Writer) error {
		defer source.Close()
		return l.expand(w, &storedReader{r: source, size: l.Size, progress: progress}, limit)
	}), nil
}

func (l Layer) blame(err error) error { return fmt.Errorf("layer %s: %w", l.Digest, err) }

// expand writes the tar to w, and returns nil if it was the right one.
func (l Layer) expand(w io.Writer, stored *storedReader, limit int64) error {
	if l.stored != "" {
		stored.verifier = l.stored.Verifier()
	}
	diff := digest.Digest(l.DiffID).Verifier()
	out := &boundedWriter{w: io.MultiWriter(diff, w), limit: limit}
	tar, _, err := decompress(stored)
	if err == nil {
		defer tar.Close()
		_, err = io.CopyBuffer(out, struct{ io.Reader }{tar}, make([]byte, chunkSize)) // gzip's WriteTo makes small writes
	}
	if err == nil {
		_, err = io.Copy(io.Discard, stored)
	}
	switch {
	case out.err != nil:
		return out.err
	case stored.err != nil: // the cause of whatever the decompressor made of it
		return stored.err
	case err != nil:
		return damaged(err)
	case !diff.Verified():
		return fail(ErrInvalid, "corrupt: the content does not match diff id %s", l.DiffID)
	}
	return nil
}

// storedReader checks a layer's bytes as they are stored.
type storedReader struct {
	r          io.Reader
	size, done int64
	verifier   digest.Verifier // may be nil
	progress   func(int64)     // may be nil
	err        error           // the first but io.EOF
}

func (s *storedReader) Read(p []byte) (int, error) {
	if s.err != nil {
		return 0, s.err
	}
	n, err := s.r.Read(p)
	s.done += int64(n)
	if s.verifier != nil {
		_, _ = s.verifier.Write(p[:n]) // a hash takes everything
	}
	if s.progress != nil && n > 0 {
		s.progress(min(s.done, s.size))
	}
	switch {
	case s.done > s.size:
		s.err = fail(ErrInvalid, "corrupt: longer than the %d bytes that its manifest gives", s.size)
	case !errors.Is(err, io.EOF):
		s.err = err
	case s.done < s.size:
		s.err = fail(ErrInvalid, "cut off after %d of %d bytes", s.done, s.size)
	case s.verifier != nil && !s.verifier.Verified():
		s.err = errMismatch
	default:
		return n, io.EOF
	}
	return n, s.err
}

// boundedWriter refuses to pass on more than limit bytes. It keeps its error,
// so that the caller of a copy can tell which side failed.
type boundedWriter struct {
	w           io.Writer
	limit, done int64
	err         error
}

func (b *boundedWriter) Write(p []byte) (n int, _ error) {
	if b.done += int64(len(p)); b.done > b.limit {
		b.err = tooLarge(b.limit)
	} else {
		n, b.err = b.w.Write(p)
	}
	return n, b.err
}
