package build

import (
	"context"

	"agentenv/cli/build/bundle"
	"agentenv/cli/build/dockerfile"
)

// scratchArchive is what docker save would write of an image with no layers.
var scratchArchive = bundle.Selection{Inline: []bundle.File{
	{Name: "manifest.json", Content: `[{"Config":"config.json","Layers":[]}]`},
	{Name: "config.json", Content: `{"os":"linux","architecture":"amd64","rootfs":{"type":"layers","diff_ids":[]}}`},
}}

// provideScratch gives the server the one image that no registry has.
func (r remote) provideScratch(ctx context.Context) error {
	c := conversion{Image: dockerfile.Scratch}
	if stored, err := r.stored(ctx, c); stored != nil || err != nil {
		return err
	}
	files, err := new(bundle.Context).Select(ctx, scratchArchive)
	if err != nil {
		return err
	}
	if err := r.upload(ctx, compressed(c.Image, files)); err != nil {
		return err
	}
	c.Upload = files.Hash
	_, err = r.convert(ctx, c, &byLayer{display: r.display})
	return err
}
