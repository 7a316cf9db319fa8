package gateway

import (
	"cmp"
	"context"
	"encoding/json"
	"net/url"
	"slices"
	"sync/atomic"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/cluster/directory"
	"agentenv/image"
	"agentenv/template/images"
)

type imageView struct {
	Image      string       `json:"image"`
	DiskSizeMB int          `json:"diskSizeMB"`
	Status     images.State `json:"status"`
	CreatedAt  time.Time    `json:"createdAt"`
}

// whole is an object of a node's. It is passed on as it came, with the fields that this build does not know.
type whole[T any] struct {
	fields T
	raw    json.RawMessage
}

func (w *whole[T]) UnmarshalJSON(data []byte) error {
	w.raw = slices.Clone(data)
	return json.Unmarshal(data, &w.fields)
}

func (w whole[T]) MarshalJSON() ([]byte, error) { return w.raw, nil }

// pullImage sends all pulls of an image to one node, where they are one conversion. An archive is where it was uploaded.
func (g *Gateway) pullImage(c *call) error {
	crew, err := g.crew(c)
	if err != nil {
		return err
	}
	var r struct {
		Image  string `json:"image"`
		Upload string `json:"upload"`
	}
	c.skim(&r)
	if name, bad := image.Canonical(r.Image); bad == nil && r.Upload == "" {
		crew = rank(crew, name)
	}
	_, err = g.sendToFirst(c, crew)
	return err
}

// listImages shows each image by the latest that any node knows of it.
func (g *Gateway) listImages(c *call) error {
	crew, err := g.crew(c)
	if err != nil {
		return err
	}
	lists, err := gather[[]whole[imageView]](g, c, crew, "")
	if err != nil {
		return err
	}
	if len(lists) == 0 { // one of them will say why
		return g.toWorkshop(c)
	}
	same := func(a, b whole[imageView]) int {
		return cmp.Or(cmp.Compare(a.fields.Image, b.fields.Image), cmp.Compare(a.fields.DiskSizeMB, b.fields.DiskSizeMB))
	}
	all := append([]whole[imageView]{}, slices.Concat(lists...)...)
	slices.SortStableFunc(all, func(a, b whole[imageView]) int {
		return cmp.Or(same(a, b), b.fields.CreatedAt.Compare(a.fields.CreatedAt))
	})
	return c.reply(slices.CompactFunc(all, func(a, b whole[imageView]) bool { return same(a, b) == 0 }))
}

// converterOf finds a node that has an image which the reply so far says cannot be pulled. It may be
// converting it from an archive, or with credentials that were given to it alone, or have just finished.
// It gives nil if none has.
func (g *Gateway) converterOf(c *call, team, name string) *directory.Node {
	if !slices.Contains([]int{fasthttp.StatusNotFound, fasthttp.StatusForbidden, fasthttp.StatusFailedDependency}, c.status()) {
		return nil
	}
	var found atomic.Pointer[directory.Node]
	question := c.question("/images?image=" + url.QueryEscape(name))
	_, _ = g.each(c.ctx, g.crewOf(team), func(ctx context.Context, node directory.Node) error { // failing that, the reply stands
		return g.ask(ctx, node, question, "", func(resp *fasthttp.Response) error {
			var list []imageView
			err := json.Unmarshal(resp.Body(), &list)
			for _, v := range list {
				switch v.Status {
				case images.Converting:
					found.Store(&node)
				case images.Ready:
					found.CompareAndSwap(nil, &node)
				}
			}
			return err
		})
	})
	return found.Load()
}
