package repo

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/minio/minio-go/v7"
)

// What is stored with an object.
const (
	sumHeader   = "X-Amz-Meta-Sha256" // of its bytes, unless it was sent in parts
	writeHeader = "X-Amz-Meta-Write"  // sets the write that made it apart from any other
)

var errReplaced = errors.New("it changed while it was being read")

// download is a read that goes on, over as many replies as it takes, from where the last one stopped.
type download struct {
	*oss
	k      key
	whole  bool // the first reply gives the size of buf
	buf    []byte
	off    int64
	got    int
	object minio.ObjectInfo // that the bytes so far are from
}

func (d *download) attempt(ctx context.Context, p *pace) error {
	var opts minio.GetObjectOptions
	from, to, ranged := d.off+int64(d.got), d.off+int64(len(d.buf))-1, !d.whole || d.got > 0
	if ranged {
		opts.Set("Range", fmt.Sprintf("bytes=%d-%d", from, to))
	}
	body, object, header, err := d.client.GetObject(ctx, d.bucket, d.key(d.k), opts)
	if replyOf(err).StatusCode == http.StatusRequestedRangeNotSatisfiable {
		if d.got == 0 {
			return final{errShort}
		}
		d.got = 0
		return errReplaced
	}
	if err != nil {
		return err
	}
	defer body.Close()
	if d.got > 0 && object.ETag != d.object.ETag {
		d.got = 0
		return errReplaced
	}
	d.object = object
	switch given := header.Get("Content-Range"); {
	case ranged:
		err = checkRange(given, object.Size, from, to)
	case given != "" || object.Size < 0:
		err = errors.New("the reply is not the whole object")
	case object.Size > MaxSmall:
		err = final{errLarge}
	default:
		d.buf = make([]byte, object.Size)
	}
	for err == nil && d.got < len(d.buf) {
		var n int
		if n, err = body.Read(d.buf[d.got:]); n > 0 {
			d.got += n
			p.reach(d.got)
		}
	}
	if d.got == len(d.buf) && (d.got > 0 || err == nil) {
		return nil
	}
	return err
}

// checkRange accepts a reply, of that length, only if it holds just the bytes from..to.
func checkRange(contentRange string, length, from, to int64) error {
	first, last, size := int64(0), length-1, length // with no Content-Range it is the whole object
	if contentRange != "" {
		if _, err := fmt.Sscanf(contentRange, "bytes %d-%d/%d", &first, &last, &size); err != nil {
			return fmt.Errorf("the reply has the range %q", contentRange)
		}
	}
	switch {
	case size >= 0 && size <= to:
		return final{errShort}
	case first != from || last != to || length >= 0 && length != to-from+1:
		return fmt.Errorf("the reply has bytes %d-%d, not %d-%d", first, last, from, to)
	}
	return nil
}

func (s *oss) readAt(ctx context.Context, k key, p []byte, off int64) error {
	return s.retry(ctx, (&download{oss: s, k: k, buf: p, off: off}).attempt)
}

func (s *oss) load(ctx context.Context, k key) ([]byte, Version, error) {
	d, wrong := &download{oss: s, k: k, whole: true}, map[string]int{}
	err := s.retry(ctx, func(ctx context.Context, p *pace) error {
		if err := d.attempt(ctx, p); err != nil {
			return err
		}
		// An object that another program has copied here may have no checksum.
		got, want := fmt.Sprintf("%x", sha256.Sum256(d.buf)), d.object.Metadata.Get(sumHeader)
		if want == "" || got == want {
			return nil
		}
		d.got = 0
		if wrong[got]++; wrong[got] == 3 { // damage on the way would differ
			return final{ErrDamaged}
		}
		return ErrDamaged
	})
	if err == nil && d.object.ETag == "" {
		err = errors.New("the store gives no ETag")
	}
	if err != nil {
		return nil, "", err
	}
	return d.buf, Version(d.object.ETag), nil
}

// head describes an object. It asks for a byte, since the 404 of a HEAD does not say whether the key or the bucket is missing.
func (s *oss) head(ctx context.Context, k key) (object minio.ObjectInfo, err error) {
	err = s.retry(ctx, func(ctx context.Context, _ *pace) error {
		var opts minio.GetObjectOptions
		opts.Set("Range", "bytes=0-0")
		body, info, header, err := s.client.GetObject(ctx, s.bucket, s.key(k), opts)
		if replyOf(err).StatusCode == http.StatusRequestedRangeNotSatisfiable { // it is empty
			if object, err = s.client.StatObject(ctx, s.bucket, s.key(k), minio.StatObjectOptions{}); replyOf(err).StatusCode == http.StatusNotFound {
				return errReplaced
			}
			return err
		}
		if err != nil {
			return err
		}
		defer body.Close()
		_, _ = io.CopyN(io.Discard, body, 2) // only so that the connection is kept
		if object = info; header.Get("Content-Range") != "" {
			_, err = fmt.Sscanf(header.Get("Content-Range"), "bytes %d-%d/%d", new(int64), new(int64), &object.Size)
		}
		return err
	})
	return object, err
}

func (s *oss) stat(ctx context.Context, k key) (Entry, error) {
	object, err := s.head(ctx, k)
	if err != nil {
		return Entry{}, err
	}
	return Entry{k.name, object.Size, object.LastModified}, nil
}

// wrote reports whether the object is what a write made whose reply was lost.
func (s *oss) wrote(ctx context.Context, k key, write string) (bool, error) {
	object, err := s.head(ctx, k)
	if errors.Is(err, errMissing) {
		return false, nil
	}
	return err == nil && object.Metadata.Get(writeHeader) == write, err
}
