package images

import (
	"context"
	"fmt"

	"agentenv/image"
	"agentenv/layer"
	"agentenv/repo"
	"agentenv/snapshot"
	"agentenv/storage"
)

// Export pushes snap's disk to a registry as an overlaybd image. With nil creds
// it uses the server's own for the operator, and none for a team.
func (l *Library) Export(ctx context.Context, snap *snapshot.Snapshot, ref string, creds *image.Credentials) (image.Pushed, error) {
	if err := image.CheckTarget(ref, creds); err != nil {
		return image.Pushed{}, err
	}
	disk, err := l.cleanDisk(ctx, snap)
	if err != nil {
		return image.Pushed{}, err
	}
	defer disk.Release()
	kept, err := disk.Keep()
	if err != nil {
		return image.Pushed{}, err
	}
	defer kept.Release()
	if err := kept.Durability.Wait(ctx); err != nil {
		return image.Pushed{}, err
	}
	compacted := l.Snapshots.Borrow(kept.DiskAlone())
	defer compacted.Release()
	if n := len(compacted.Disk); n > layer.MaxUpstreamLayers {
		return image.Pushed{}, fmt.Errorf("%w: the disk has %d layers, and overlaybd reads at most %d", image.ErrInvalid, n, layer.MaxUpstreamLayers)
	}
	files := make([]image.LayerFile, len(compacted.Disk))
	for i, each := range l.Snapshots.Describe(compacted.Disk) {
		if files[i], err = l.fileOf(ctx, each); err != nil {
			return image.Pushed{}, fmt.Errorf("layer %s: %w", each.Name, err)
		}
	}
	config := image.Config{Env: snap.Defaults.Env, User: snap.Defaults.User, Workdir: snap.Defaults.Workdir}
	return l.Registries.Push(ctx, ref, l.credentials(creds), config, files)
}

// cleanDisk holds snap's disk as an unmount would have left it. Even one that was
// frozen still has the deleted files that were open.
func (l *Library) cleanDisk(ctx context.Context, snap *snapshot.Snapshot) (*snapshot.Snapshot, error) {
	disk, err := l.Runtime.DiskOf(ctx, snap)
	if err != nil {
		return nil, err
	}
	defer disk.Release()
	return l.replay(ctx, disk)
}

func (l *Library) fileOf(ctx context.Context, stored storage.Layer) (image.LayerFile, error) {
	file := image.LayerFile{Name: stored.Name, SHA256: stored.SHA256, Size: stored.Size, Repository: stored.Source.Repository}
	if stored.Foreign() {
		blob, err := l.Streamer.Blob(stored.Source.Repository, stored.Source.Digest, stored.Size, stored.Source.Anonymous)
		file.Fetch = blob.Fetch
		return file, err
	}
	file.Fetch = func(ctx context.Context, p []byte, off int64) error {
		return l.Storage.Repo().ReadAt(ctx, repo.Layers, stored.Name, p, off)
	}
	return file, layer.CheckUpstream(fetcher{ctx, file.Fetch}, file.Size)
}
