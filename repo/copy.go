package repo

import (
	"context"
	"io"
)

// CopyTo puts every object of some kinds, in their order, into another repository. No node may be using either.
func (r *Repo) CopyTo(ctx context.Context, to *Repo, kinds ...Kind) error {
	buf := make([]byte, 8<<20)
	for _, kind := range kinds {
		entries, err := r.List(ctx, kind, "")
		if err != nil {
			return err
		}
		for _, e := range entries {
			_, err := to.Put(ctx, kind, e.Name, func(w io.Writer) error {
				_, err := io.CopyBuffer(w, io.NewSectionReader(r.Reader(ctx, kind, e.Name), 0, e.Size), buf)
				return err
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}
