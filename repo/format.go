package repo

import (
	"context"
	"errors"
	"io/fs"

	"agentenv/internal/format"
)

// layoutVersion is that of the repository as a whole: which kinds there are, and which keep
// others alive. No object's own version could warn a collector of a kind that it never lists.
const layoutVersion = 1

const meta Kind = "meta"

const layoutName = "format"

// CheckFormat refuses a repository that a later release has taken over, and marks a new one.
func (r *Repo) CheckFormat(ctx context.Context) error {
	for {
		data, err := r.Read(ctx, meta, layoutName)
		if err == nil {
			return failure("read", key{meta, layoutName}, format.CheckMark(data, layoutVersion))
		}
		if errors.Is(err, fs.ErrNotExist) {
			err = r.Swap(ctx, meta, layoutName, "", format.Mark(layoutVersion))
		}
		if !errors.Is(err, ErrConflict) {
			return err
		}
	}
}
