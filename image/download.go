package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// download is a blob's bytes, over as many connections as it takes.
type download struct {
	ctx     context.Context
	repo    *repository
	blob    oci.Descriptor
	done    int64
	body    io.ReadCloser // nil between connections
	backoff backoff
}

func (r *repository) blob(blob oci.Descriptor) opener {
	return func(ctx context.Context) (io.ReadCloser, error) {
		d := &download{ctx: ctx, repo: r, blob: blob, backoff: backoff{peer: r.peer}}
		if err := d.connect(); err != nil {
			return nil, err
		}
		return d, nil
	}
}

func (d *download) Read(p []byte) (int, error) {
	for {
		if d.body == nil {
			if err := d.connect(); err != nil {
				return 0, err
			}
		}
		n, err := d.body.Read(p)
		d.done += int64(n)
		switch {
		case n > 0: // a body repeats its error
			d.backoff.failures = 0
			return n, nil
		case err == nil:
			return 0, nil
		case d.done >= d.blob.Size:
			return 0, io.EOF
		}
		_ = d.Close()
		if err := d.backoff.wait(d.ctx, err); err != nil {
			return 0, d.gaveUp(err)
		}
	}
}

// gaveUp tells a blob that keeps ending early from a registry that has gone.
func (d *download) gaveUp(err error) error {
	if errors.Is(err, errBroken) && d.done > 0 {
		return fail(ErrInvalid, "cut off after %d of %d bytes: %v", d.done, d.blob.Size, err)
	}
	return err
}

func (d *download) connect() error {
	for {
		err := d.request()
		if err == nil {
			return nil
		}
		if err := d.backoff.wait(d.ctx, err); err != nil {
			return d.gaveUp(err)
		}
	}
}

// request asks for the bytes from d.done on.
func (d *download) request() error {
	header := http.Header{}
	if d.done > 0 {
		header.Set("Range", fmt.Sprintf("bytes=%d-", d.done))
	}
	resp, err := d.repo.get(d.ctx, d.repo.url+"/blobs/"+d.blob.Digest.String(), header)
	if status, ok := errors.AsType[*statusError](err); ok && status.code == http.StatusRequestedRangeNotSatisfiable {
		return fail(ErrInvalid, "cut off after %d of %d bytes", d.done, d.blob.Size)
	}
	if err != nil {
		return err
	}
	if resp.StatusCode == http.StatusOK { // it knows no ranges, or was asked for none
		_, err = io.CopyN(io.Discard, resp.Body, d.done)
	} else if !strings.HasPrefix(resp.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", d.done)) {
		err = fail(ErrInvalid, "%s sent another part of it than was asked for", d.repo.host)
	}
	if err != nil {
		resp.Body.Close()
		return err
	}
	d.body = resp.Body
	return nil
}

func (d *download) Close() error {
	if d.body == nil {
		return nil
	}
	body := d.body
	d.body = nil
	return body.Close()
}
