package build

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"agentenv/cli/internal/session"
	"agentenv/image"
	"agentenv/internal/sleep"
)

const pollEvery = 200 * time.Millisecond

func pause(ctx context.Context) error { return sleep.OrErr(ctx, pollEvery) }

// conversion is the body of POST /images.
type conversion struct {
	Image      string             `json:"image"`
	DiskSizeMB int                `json:"diskSizeMB,omitempty"`
	Refresh    bool               `json:"refresh,omitempty"`
	Upload     string             `json:"upload,omitempty"`
	Registry   *image.Credentials `json:"fromImageRegistry,omitempty"`
}

// storedImage is an image as the server describes it.
type storedImage struct {
	Image      string    `json:"image"`
	DiskSizeMB int       `json:"diskSizeMB"`
	Status     string    `json:"status"`
	Error      string    `json:"error,omitempty"`
	Digest     string    `json:"digest,omitempty"`
	CreatedAt  time.Time `json:"createdAt"`
	Layers     []layer   `json:"layers"`
}

type layer struct {
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
	Done   int64  `json:"done"`
	Reused bool   `json:"reused"`
	// Streamed says that it stays in its registry.
	Streamed bool `json:"streamed,omitempty"`
}

func (l layer) outcome() string {
	switch {
	case l.Streamed:
		return "streamed from the registry"
	case l.Reused:
		return "reused"
	}
	return "converted"
}

func (i storedImage) progress() (done, total int64) {
	for _, l := range i.Layers {
		done, total = done+l.Done, total+l.Size
	}
	return done, total
}

func short(digest string) string { return fmt.Sprintf("%.12s", strings.TrimPrefix(digest, "sha256:")) }

// images lists what the server has. The filters may be zero.
func (r remote) images(ctx context.Context, name string, diskSizeMB int) (list []storedImage, err error) {
	query := url.Values{}
	if name != "" {
		query.Set("image", name)
	}
	if diskSizeMB != 0 {
		query.Set("diskSizeMB", strconv.Itoa(diskSizeMB))
	}
	err = r.Call(ctx, http.MethodGet, "/images?"+query.Encode(), nil, &list)
	return list, err
}

// stored returns the image that c asks for, if the server has it ready.
func (r remote) stored(ctx context.Context, c conversion) (*storedImage, error) {
	list, err := r.images(ctx, c.Image, c.DiskSizeMB)
	for _, img := range list {
		if img.Status == "ready" {
			return &img, nil
		}
	}
	return nil, err
}

// convert waits until the server has the image. A watcher sees each report on the way.
func (r remote) convert(ctx context.Context, c conversion, w watcher) (img storedImage, err error) {
	defer w.close()
	if c.Upload == "" {
		if c.Registry, err = image.LocalCredentials(c.Image); err != nil {
			// Most images need none, and if this one does, the registry will say so.
			r.sayf("warning: %s: going without Docker's credentials: %v", c.Image, err)
		}
	}
	if err := r.Call(ctx, http.MethodPost, "/images", c, &img); err != nil {
		return img, err
	}
	for img.Status == "converting" {
		w.see(img)
		if err := pause(ctx); err != nil {
			return img, err
		}
		list, err := r.images(ctx, img.Image, img.DiskSizeMB)
		if err == nil && len(list) == 0 && c.DiskSizeMB == 0 { // an overlaybd image turns out to have a size of its own
			list, err = r.images(ctx, img.Image, 0)
			list = slices.DeleteFunc(list, func(other storedImage) bool { return other.CreatedAt.Before(img.CreatedAt) })
		}
		if err != nil {
			return img, err
		}
		if len(list) == 0 {
			return img, fmt.Errorf("%s was removed, or the server restarted, while it was being converted", img.Image)
		}
		img = list[0]
	}
	if img.Status != "ready" {
		return img, errors.New(img.Error)
	}
	w.see(img)
	return img, nil
}

// A watcher shows a conversion.
type watcher interface {
	see(storedImage)
	close()
}

// byImage is one bar, for when there are many images.
type byImage struct{ bar }

func (w byImage) see(img storedImage) { w.set(img.progress()) }
func (w byImage) close()              { w.remove() }

// byLayer has a bar for each layer that is still to come, and a line for each that is done.
type byLayer struct {
	*display
	began bool
	bars  []bar
	told  int
}

func (w *byLayer) see(img storedImage) {
	if !w.began && img.Status == "converting" {
		w.began = true
		w.sayf("%s: converting", img.Image)
	}
	for i := w.told; w.began && i < len(img.Layers); i++ {
		l := img.Layers[i]
		if i == len(w.bars) {
			w.bars = append(w.bars, w.bytesBar("layer "+short(l.Digest)))
		}
		w.bars[i].set(l.Done, l.Size)
		// A layer that has been read is not done until the next has begun.
		if i == w.told && (img.Status == "ready" || l.Reused || i+1 < len(img.Layers) && img.Layers[i+1].Done > 0) {
			w.bars[i].remove()
			w.sayf("layer %s: %s, %s", short(l.Digest), session.Size(l.Size), l.outcome())
			w.told++
		}
	}
}

func (w *byLayer) close() {
	for _, b := range w.bars[w.told:] {
		b.remove()
	}
}
