package repo

import (
	"bytes"
	"context"
	"crypto/md5"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"agentenv/internal/format"
)

const (
	// partSize lets every small object go in one request, with its checksum. After each
	// partsPerSize it doubles, since an upload may have only 10,000 parts.
	partSize     = MaxSmall
	partsPerSize = 4000
	// partsAtOnce bounds an upload's memory: that many are sent while one more is filled.
	partsAtOnce = 4
)

// body is one attempt's view of its bytes. The transport may go on reading after the attempt has ended.
type body struct {
	mu   sync.Mutex
	data *bytes.Reader // nil once it has
	pace *pace
}

func (b *body) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.data == nil {
		return 0, errGivenUp
	}
	n, err := b.data.Read(p)
	b.pace.reach(int(b.data.Size()) - b.data.Len())
	return n, err
}

// send tries a request that carries data, and gives it the MD5 by which the store checks that.
func (s *oss) send(ctx context.Context, data []byte, request func(ctx context.Context, body io.Reader, md5 string) error) error {
	sum := md5.Sum(data)
	return s.retry(ctx, func(ctx context.Context, p *pace) error {
		b := &body{data: bytes.NewReader(data), pace: p}
		err := request(ctx, b, base64.StdEncoding.EncodeToString(sum[:]))
		b.mu.Lock()
		defer b.mu.Unlock()
		b.data = nil
		return err
	})
}

// putSmall stores data with one request. If old is given, the store is asked to check it.
func (s *oss) putSmall(ctx context.Context, k key, data []byte, old *Version) error {
	sum, write, attempts := fmt.Sprintf("%x", sha256.Sum256(data)), unique(), 0
	opts := minio.PutObjectOptions{DisableContentSha256: true, UserMetadata: map[string]string{sumHeader: sum, writeHeader: write}}
	if old != nil && *old == "" {
		opts.SetMatchETagExcept("*")
	} else if old != nil {
		opts.SetMatchETag(string(*old))
	}
	err := s.send(ctx, data, func(ctx context.Context, body io.Reader, md5 string) error {
		attempts++
		_, err := s.client.PutObject(ctx, s.bucket, s.key(k), body, int64(len(data)), md5, sum, opts)
		return err
	})
	if old == nil || !unmet(err) {
		return err
	}
	if attempts > 1 {
		if ours, err := s.wrote(ctx, k, write); ours || err != nil {
			return err
		}
	}
	return ErrConflict
}

func (s *oss) put(ctx context.Context, k key, fill func(io.Writer) error) (Info, error) {
	u := &upload{oss: s, k: k, write: unique(), free: make(chan []byte, partsAtOnce+1)}
	sending, cancel := context.WithCancel(ctx)
	defer cancel()
	u.senders, u.ctx = errgroup.WithContext(sending)
	u.senders.SetLimit(partsAtOnce)
	info, err := measured(u, fill)
	if err == nil {
		err = u.finish(ctx)
	}
	if err != nil && u.id != "" {
		cancel()
		_ = u.senders.Wait() // err is the first
		// One short try, since the store may be what failed. The note is left for DiscardPartial.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.timeout/stallShare)
		defer cancel()
		_ = s.abort(ctx, u.noteName(), u.note())
	}
	return info, err
}

// upload gathers what is written, and starts sending parts once there is more than one.
type upload struct {
	*oss
	k         key
	write, id string
	ctx       context.Context // ends when a part fails
	senders   *errgroup.Group
	parts     []*minio.CompletePart
	buf       []byte
	free      chan []byte
	err       error
}

// note is stored among tmp while an upload is unfinished, since a store does not say whose each is.
type note struct {
	Version int    `json:"version"`
	Key     string `json:"key"`
	Upload  string `json:"upload"`
}

const noteVersion = 1

func (u *upload) note() note       { return note{noteVersion, u.k.String(), u.id} }
func (u *upload) noteName() string { return u.owner + u.write }

func (u *upload) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0 && u.err == nil; {
		size := partSize << (len(u.parts) / partsPerSize)
		n := min(size-len(u.buf), len(rest))
		if n == 0 {
			u.err = u.sendPart()
			continue
		}
		if len(u.parts) > 0 {
			u.buf = slices.Grow(u.buf, size-len(u.buf))
		} else if n > cap(u.buf)-len(u.buf) {
			u.buf = slices.Grow(u.buf, min(max(n, len(u.buf)), size-len(u.buf)))
		}
		u.buf, rest = append(u.buf, rest[:n]...), rest[n:]
	}
	if u.err != nil {
		return 0, u.err
	}
	return len(p), nil
}

func (u *upload) begin() error {
	err := u.retry(u.ctx, func(ctx context.Context, _ *pace) (err error) {
		u.id, err = u.client.NewMultipartUpload(ctx, u.bucket, u.key(u.k), minio.PutObjectOptions{UserMetadata: map[string]string{writeHeader: u.write}})
		return err
	})
	if err != nil {
		return err
	}
	data, err := json.Marshal(u.note())
	if err != nil {
		return err
	}
	return u.putSmall(u.ctx, key{tmp, u.noteName()}, data, nil)
}

func (u *upload) sendPart() error {
	if len(u.parts) == 0 {
		if err := u.begin(); err != nil {
			return err
		}
	}
	data, part := u.buf, &minio.CompletePart{PartNumber: len(u.parts) + 1}
	u.parts = append(u.parts, part)
	u.senders.Go(func() error {
		defer func() { u.free <- data[:0] }()
		return u.send(u.ctx, data, func(ctx context.Context, body io.Reader, md5 string) error {
			sent, err := u.client.PutObjectPart(ctx, u.bucket, u.key(u.k), u.id, part.PartNumber, body, int64(len(data)),
				minio.PutObjectPartOptions{Md5Base64: md5, DisableContentSha256: true})
			part.ETag = sent.ETag
			return err
		})
	})
	select {
	case u.buf = <-u.free:
	default:
		u.buf = nil
	}
	return context.Cause(u.ctx)
}

func (u *upload) finish(ctx context.Context) error {
	switch {
	case u.err != nil: // fill has ignored it
		return u.err
	case len(u.parts) == 0:
		return u.putSmall(ctx, u.k, u.buf, nil)
	}
	if err := u.sendPart(); err != nil {
		return err
	}
	if err := u.senders.Wait(); err != nil {
		return err
	}
	parts := make([]minio.CompletePart, len(u.parts))
	for i, part := range u.parts {
		parts[i] = *part
	}
	err := u.retry(ctx, func(ctx context.Context, _ *pace) error {
		_, err := u.client.CompleteMultipartUpload(ctx, u.bucket, u.key(u.k), u.id, parts, minio.PutObjectOptions{})
		return err
	})
	if replyOf(err).Code == minio.NoSuchUpload { // an earlier attempt may have completed it
		if ours, _ := u.wrote(ctx, u.k, u.write); ours {
			err = nil
		}
	}
	if err == nil {
		_ = u.remove(ctx, key{tmp, u.noteName()}) // or else DiscardPartial will
	}
	return err
}

func (s *oss) abort(ctx context.Context, name string, n note) error {
	err := s.retry(ctx, func(ctx context.Context, _ *pace) error {
		return s.client.AbortMultipartUpload(ctx, s.bucket, s.prefix+n.Key, n.Upload)
	})
	if err != nil && replyOf(err).Code != minio.NoSuchUpload && !errors.Is(err, errMissing) {
		return err
	}
	return s.remove(ctx, key{tmp, name})
}

func (s *oss) discard(ctx context.Context, name string) error {
	data, _, err := s.load(ctx, key{tmp, name})
	if err != nil && !errors.Is(err, errMissing) && !errors.Is(err, ErrDamaged) {
		return err
	}
	var n note
	switch err := format.Decode(data, noteVersion, &n); {
	case errors.Is(err, format.ErrNewer): // left for a release that can abort its upload
		return nil
	case err == nil && n.Key != "" && n.Upload != "":
		return s.abort(ctx, name, n)
	}
	return s.remove(ctx, key{tmp, name})
}
