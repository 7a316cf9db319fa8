package build

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/klauspost/compress/gzip"

	"agentenv/cli/build/bundle"
	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
)

// parcel is something to upload, under its hash.
type parcel struct {
	label, hash string
	size        int64
	// write gives size bytes to progress as it goes. If it fails, nothing is stored.
	write func(ctx context.Context, w, progress io.Writer) error
}

func compressed(label string, files *bundle.Bundle) parcel {
	return parcel{label, files.Hash, files.Size, func(ctx context.Context, w, progress io.Writer) error {
		zipped, err := gzip.NewWriterLevel(w, gzip.BestSpeed)
		if err == nil {
			err = files.WriteTar(ctx, zipped, progress)
		}
		if err != nil {
			return err
		}
		return zipped.Close()
	}}
}

func isNotFound(err error) bool { return e2b.Status(err) == http.StatusNotFound }

// upload sends p, unless the server has it.
func (r remote) upload(ctx context.Context, p parcel) error {
	route := "/uploads/" + p.hash
	if err := r.Call(ctx, http.MethodHead, route, nil, nil); !isNotFound(err) {
		return err
	}
	r.sayf("%s: uploading %s", p.label, session.Size(p.size))
	progress := r.bytesBar(p.label)
	defer progress.remove()
	progress.set(0, p.size)

	body, w := io.Pipe()
	written := make(chan error, 1)
	go func() {
		err := p.write(ctx, w, progress)
		w.CloseWithError(err) // an error cuts the request off
		written <- err
	}()
	err := r.put(ctx, route, body)
	body.Close()
	if cause := <-written; cause != nil && !errors.Is(cause, io.ErrClosedPipe) {
		return cause
	}
	return err
}

func (r remote) put(ctx context.Context, route string, body io.Reader) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPut, r.URL+route, body)
	if err != nil {
		return err
	}
	req.Header.Set("X-API-Key", r.Key)
	resp, err := r.HTTP.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode < http.StatusMultipleChoices {
		return nil
	}
	var failure struct{ Message string }
	_ = json.NewDecoder(io.LimitReader(resp.Body, 64<<10)).Decode(&failure) // the status stands without it
	return fmt.Errorf("upload: %w", &e2b.Error{Code: resp.StatusCode, Message: failure.Message})
}
