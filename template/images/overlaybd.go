package images

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/image"
	"agentenv/internal/ident"
	"agentenv/layer"
	"agentenv/repo"
	"agentenv/snapshot"
	"agentenv/storage"
)

// parallelProbes is how many of an image's layers are asked about at once.
const parallelProbes = 16

// part is a layer of an overlaybd image. It stays in its registry if it has a
// blob, and is otherwise copied into the repository.
type part struct {
	image.Layer
	blob     *image.Blob
	file     *os.File // the copy, once it has been downloaded
	progress func(done int64)

	inspected bool
	super     *superblock // nil if the layer leaves it as it was
}

// layOverlaybd returns a transient snapshot of the disk that an overlaybd image is.
func (l *Library) layOverlaybd(c *Conversion, img *image.Image) (*snapshot.Snapshot, error) {
	if n := len(img.Layers); n > layer.MaxUpstreamLayers {
		return nil, fmt.Errorf("%w: it has %d layers, and an overlaybd image has at most %d", image.ErrInvalid, n, layer.MaxUpstreamLayers)
	}
	parts := make([]*part, len(img.Layers))
	for i, each := range img.Layers {
		parts[i] = &part{Layer: each, progress: func(done int64) { c.update(func(s *Status) { s.Layers[i].Done = done }) }}
		defer parts[i].discard()
	}
	if err := l.probeAll(c, img.Repository, parts); err != nil {
		return nil, err
	}
	fs, err := l.filesystemOf(c.ctx, parts)
	if err != nil {
		return nil, err
	}
	if !c.request.AnySize && c.request.DiskMB != fs.sizeMB {
		return nil, fmt.Errorf("%w: an overlaybd image keeps the size of its filesystem: diskSizeMB must be %d, or be left out", errNoRoom, fs.sizeMB)
	}
	c.update(func(s *Status) { s.DiskMB = fs.sizeMB })

	disk := l.Snapshots.Borrow(snapshot.Manifest{Shape: l.Shape, DiskMB: fs.sizeMB})
	for i, p := range parts {
		var reused bool
		if disk, reused, err = l.layPart(c.ctx, disk, img.Repository, p); err != nil {
			return nil, err
		}
		c.update(func(s *Status) {
			s.Layers[i].Done, s.Layers[i].Reused, s.Layers[i].Streamed = p.Size, reused, p.blob != nil
		})
	}
	if !fs.needsReplay {
		return disk, nil
	}
	defer disk.Release()
	return l.replay(c.ctx, disk)
}

// filesIn passes on a layer that should be a tar of files. An overlaybd layer is a
// tar too, and without its annotations would become an image of one useless file.
func filesIn(tar io.Reader, digest string) (io.Reader, error) {
	files := bufio.NewReaderSize(tar, layer.HeadSize)
	head, err := files.Peek(layer.HeadSize)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case layer.Checksummed(head, math.MaxInt64) && bytes.HasPrefix(head, []byte("overlaybd.")):
		return nil, fmt.Errorf("%w: layer %s is an overlaybd layer, but the manifest has lost the annotations that say so: copy the image with a tool that keeps them", image.ErrInvalid, digest)
	}
	return files, nil
}

// probeAll gives a blob to each part that can be streamed, and inspects those.
func (l *Library) probeAll(c *Conversion, repository string, parts []*part) error {
	group, ctx := errgroup.WithContext(c.ctx)
	group.SetLimit(parallelProbes)
	for _, p := range parts {
		if repository == "" || !strings.HasPrefix(p.Digest, "sha256:") {
			continue
		}
		group.Go(func() error {
			blob, err := l.Streamer.Blob(repository, p.Digest, p.Size, l.anonymous())
			if err != nil {
				return err
			}
			head := make([]byte, min(p.Size, layer.HeadSize))
			switch err := blob.Fetch(ctx, head, 0); {
			case err == nil:
				if layer.Checksummed(head, p.Size) && !blob.IgnoresRanges() {
					p.blob = blob
					return p.inspect(ctx, l.Uploads.Scratch())
				}
			case c.request.Credentials != nil: // they may get at it, but are not kept for later reads
			case errors.Is(err, image.ErrInvalid): // a registry that botches ranges may still send it whole
			default:
				return err
			}
			return nil
		})
	}
	return group.Wait()
}

// filesystemOf looks from the top for a layer that has the superblock, as nearly every layer does.
func (l *Library) filesystemOf(ctx context.Context, parts []*part) (filesystem, error) {
	for _, p := range slices.Backward(parts) {
		if err := p.inspect(ctx, l.Uploads.Scratch()); err != nil {
			return filesystem{}, err
		}
		if p.super != nil {
			return p.super.describe()
		}
	}
	return filesystem{}, errNotExt4
}

// layPart adds p to below, which it releases.
func (l *Library) layPart(ctx context.Context, below *snapshot.Snapshot, repository string, p *part) (*snapshot.Snapshot, bool, error) {
	defer below.Release()
	defer p.discard()
	name := ident.New() + ".disk"
	recipe, put := "copy "+p.DiffID, func() (storage.Stored, error) {
		if err := p.inspect(ctx, l.Uploads.Scratch()); err != nil {
			return storage.Stored{}, err
		}
		stored, err := l.Storage.ImportLayer(name, p.file.Name())
		return stored, p.blame(err)
	}
	if p.blob != nil {
		// Its digest is never checked, so one repository's blob must not stand for another's.
		recipe, put = "stream "+repository+"@"+p.Digest, func() (storage.Stored, error) {
			return storage.Stored{
				Info:   repo.Info{SHA256: strings.TrimPrefix(p.Digest, "sha256:"), Size: p.Size},
				Source: storage.Source{Repository: repository, Digest: p.Digest, Anonymous: l.anonymous()},
			}, nil
		}
	}
	return l.Snapshots.Derive(ctx, below, snapshot.Step{Recipe: recipe, Team: l.team, Make: func() (*snapshot.Snapshot, error) {
		m := below.DiskAlone()
		m.Disk = append(m.Disk, name)
		return l.Snapshots.Adopt(m, name, put)
	}})
}

// inspect checks the part's index and reads its superblock, unless that has been done.
func (p *part) inspect(ctx context.Context, dir string) error {
	if p.inspected {
		return nil
	}
	opened, err := p.open(ctx, dir)
	if err != nil {
		return err
	}
	p.inspected = true
	if slices.ContainsFunc(opened.Extents(), func(e layer.Extent) bool { return e.Offset <= superblockAt && superblockAt < e.Offset+e.Length }) {
		p.super = new(superblock)
		_, err = opened.ReadAt(p.super[:], superblockAt)
	}
	return p.blame(err)
}

// open reads the part's index, from its registry or from a copy that it makes in dir.
func (p *part) open(ctx context.Context, dir string) (layer.Layer, error) {
	if p.blob != nil {
		opened, err := layer.Open(fetcher{ctx, p.blob.Fetch}, p.Size)
		return opened, p.blame(err)
	}
	if err := p.download(ctx, dir); err != nil {
		return nil, err
	}
	size, err := p.file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	opened, err := layer.Open(p.file, size)
	return opened, p.blame(err)
}

// download may take half of the free space, as an archive that is expanded may.
func (p *part) download(ctx context.Context, dir string) error {
	var space unix.Statfs_t
	if err := unix.Statfs(dir, &space); err != nil {
		return fmt.Errorf("measure %s: %w", dir, err)
	}
	verified, err := p.Open(ctx, int64(space.Bavail*uint64(space.Bsize)/2), p.progress)
	if err != nil {
		return err
	}
	defer verified.Close()
	if p.file, err = os.CreateTemp(dir, "layer-"); err == nil {
		_, err = io.Copy(p.file, verified)
	}
	return err
}

func (p *part) discard() {
	if p.file != nil {
		p.file.Close()
		_ = os.Remove(p.file.Name()) // the next start clears the directory
		p.file = nil
	}
}

func (p *part) blame(err error) error {
	switch {
	case errors.Is(err, layer.ErrCorrupt):
		return fmt.Errorf("%w: layer %s: %w", image.ErrInvalid, p.Digest, err)
	case err != nil && p.blob == nil: // a blob's own errors name it
		return fmt.Errorf("layer %s: %w", p.Digest, err)
	}
	return err
}

// fetcher is an io.ReaderAt that must only be asked for bytes that exist.
type fetcher struct {
	ctx   context.Context
	fetch func(ctx context.Context, p []byte, off int64) error
}

func (f fetcher) ReadAt(p []byte, off int64) (int, error) {
	if err := f.fetch(f.ctx, p, off); err != nil {
		return 0, err
	}
	return len(p), nil
}
