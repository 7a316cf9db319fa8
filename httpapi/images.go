package httpapi

import (
	"slices"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/image"
	"agentenv/template/images"
)

type imageView struct {
	Image      string         `json:"image"`
	DiskSizeMB int            `json:"diskSizeMB"`
	Status     images.State   `json:"status"`
	Error      string         `json:"error,omitempty"`
	Digest     string         `json:"digest,omitempty"`
	CreatedAt  time.Time      `json:"createdAt"`
	Layers     []images.Layer `json:"layers"`
}

func viewImage(s images.Status) imageView {
	v := imageView{Image: s.Name, DiskSizeMB: s.DiskMB, Status: s.State, Digest: s.Digest, CreatedAt: s.CreatedAt, Layers: orEmpty(s.Layers)}
	if s.Err != nil {
		v.Error = s.Err.Error()
	}
	return v
}

// orEmpty is for lists that must be [] and not null.
func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}

func (s *server) pullImage(c *fasthttp.RequestCtx) error {
	var r struct {
		Image      string             `json:"image"`
		DiskSizeMB int                `json:"diskSizeMB"`
		Refresh    bool               `json:"refresh"`
		Registry   *image.Credentials `json:"fromImageRegistry"`
		Upload     string             `json:"upload"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	if r.Image == "" {
		return invalid("image is required")
	}
	conversion, err := s.Images.Begin(images.Request{Name: r.Image, DiskMB: r.DiskSizeMB, Refresh: r.Refresh, Credentials: r.Registry, Upload: r.Upload})
	if err != nil {
		return err
	}
	defer conversion.Release()
	status := conversion.Status()
	if status.State == images.Ready {
		return reply(c, fasthttp.StatusOK, viewImage(status))
	}
	return reply(c, fasthttp.StatusAccepted, viewImage(status))
}

func (s *server) listImages(c *fasthttp.RequestCtx) error {
	diskMB, err := queryInt(c, "diskSizeMB", 0, images.MaxDiskMB, 0)
	if err != nil {
		return err
	}
	list, err := s.Images.List(query(c, "image"))
	if err != nil {
		return err
	}
	return replyEach(c, slices.DeleteFunc(list, func(s images.Status) bool { return diskMB != 0 && s.DiskMB != diskMB }), viewImage)
}

func (s *server) deleteImage(c *fasthttp.RequestCtx) error {
	name := query(c, "image")
	if name == "" {
		return invalid("the parameter image is required")
	}
	if err := s.Images.Delete(name); err != nil {
		return err
	}
	return noContent(c)
}
