package images

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"agentenv/image"
)

// Request asks for an image.
type Request struct {
	Name string
	// DiskMB is zero for whatever size is stored, or else the default.
	DiskMB int
	// Refresh asks the registry even if the image is stored.
	Refresh     bool
	Credentials *image.Credentials
	// Upload is the hash of an archive to read instead of a registry.
	Upload string
}

func (l *Library) check(r *Request) (err error) {
	if r.Name, err = image.Canonical(r.Name); err != nil {
		return err
	}
	if r.DiskMB != 0 && (r.DiskMB < MinDiskMB || r.DiskMB > MaxDiskMB) {
		return fmt.Errorf("%w: diskSizeMB must be from %d to %d, not %d", image.ErrInvalid, MinDiskMB, MaxDiskMB, r.DiskMB)
	}
	if r.Upload != "" {
		if _, err := l.Uploads.Find(r.Upload); err != nil {
			return err
		}
	}
	return r.Credentials.Check()
}

// Begin returns the conversion that serves a request: a finished one if the
// image is stored, one that is under way, or else a new one. The caller releases it.
func (l *Library) Begin(r Request) (*Conversion, error) {
	if err := l.check(&r); err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		return nil, errStopping
	}
	r.DiskMB = cmp.Or(r.DiskMB, l.usualSize(r.Name))
	k := key{r.Name, r.DiskMB}
	if c := l.joinable(k, r); c != nil {
		return c.hold(), nil
	}
	if snap, stored := l.shelf.Get(k.String()); snap != nil {
		if r.Upload == "" && !r.Refresh {
			return finished(snap, stored), nil
		}
		snap.Release()
	}
	if err := l.checkSize(r); err != nil {
		return nil, err
	}
	delete(l.failed, k)
	c := newConversion(l.ctx, r)
	l.converting[k] = append(l.converting[k], c)
	l.running.Go(func() { l.run(k, c) })
	return c.hold(), nil
}

// checkSize keeps a registry's image from being taken for an archive's of the same name.
func (l *Library) checkSize(r Request) error {
	if r.Upload != "" || r.Refresh {
		return nil
	}
	for _, stored := range l.shelf.Labels() {
		if stored.Name == r.Name && stored.Uploaded {
			return fmt.Errorf("%w: %s came from an archive and has a disk of %d MiB; load it again for one of %d", image.ErrInvalid, r.Name, stored.DiskMB, r.DiskMB)
		}
	}
	return nil
}

// Stored describes what a request for this name and size would be given at once, if anything.
func (l *Library) Stored(name string, diskMB int) (Stored, bool) {
	name, _ = image.Canonical(name) // nothing is stored under a bad one
	l.mu.Lock()
	defer l.mu.Unlock()
	snap, stored := l.shelf.Get(key{name, cmp.Or(diskMB, l.usualSize(name))}.String())
	defer snap.Release()
	return stored, snap != nil
}

// joinable finds a conversion whose result will do for r. A refresh joins none,
// since the tag may have moved since that one looked; their layers are still shared.
func (l *Library) joinable(k key, r Request) *Conversion {
	stored, label := l.shelf.Get(k.String())
	defer stored.Release()
	for _, c := range slices.Backward(l.converting[k]) {
		switch {
		case r.Upload != "" || r.Refresh || c.Status().CreatedAt.Before(label.CreatedAt):
		case c.usable(), stored == nil && (r.Credentials == nil || reflect.DeepEqual(c.request.Credentials, r.Credentials)):
			return c
		}
	}
	return nil
}

// usualSize is the default, unless the image is known only at other sizes: then it is the largest.
func (l *Library) usualSize(name string) (size int) {
	if snap, _ := l.shelf.Get(key{name, DefaultDiskMB}.String()); snap != nil {
		snap.Release()
		return DefaultDiskMB
	}
	keys := slices.Collect(maps.Keys(l.converting))
	for _, stored := range l.shelf.Labels() {
		keys = append(keys, key{stored.Name, stored.DiskMB})
	}
	for _, k := range keys {
		if k.name == name && size != DefaultDiskMB && (k.diskMB > size || k.diskMB == DefaultDiskMB) {
			size = k.diskMB
		}
	}
	return cmp.Or(size, DefaultDiskMB)
}
