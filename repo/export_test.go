package repo

import (
	"context"
	"encoding/json"
	"errors"
)

// What tests reach inside for.
var (
	StaleAfter = &staleAfter
	ListPage   = &listPage
)

const PartSize = partSize

func Stuck(r *Repo) int32 { return r.backend.(*posix).stuck.Load() }

// OwnerPrefix begins the names of r's unfinished writes.
func OwnerPrefix(r *Repo) string { return r.owner }

// PartsArrived fails while an unfinished upload to an S3 store has no part there.
func PartsArrived(ctx context.Context, r *Repo) error {
	s, ok := r.backend.(*oss)
	if !ok {
		return nil
	}
	entries, err := r.List(ctx, tmp, r.owner)
	for _, e := range entries {
		var n note
		data, readErr := r.Read(ctx, tmp, e.Name)
		err = errors.Join(err, readErr, json.Unmarshal(data, &n))
		if listed, listErr := s.client.ListObjectParts(ctx, s.bucket, s.prefix+n.Key, n.Upload, 0, 1); len(listed.ObjectParts) == 0 {
			err = errors.Join(err, listErr, errors.New("no part has arrived"))
		}
	}
	return err
}
