package images

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"

	"agentenv/image"
	"agentenv/snapshot"
	"agentenv/team"
)

// Request asks for an image.
type Request struct {
	Name string
	// DiskMB is zero for whatever size is stored, or else the default.
	DiskMB int
	// AnySize lets an overlaybd image keep its own size, as a DiskMB of zero does.
	AnySize bool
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
		if _, err := l.uploads.Find(r.Upload); err != nil {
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
	// One of these may store the image and end just after it has been looked for.
	earlier := l.conversionsOf(r.Name)
	defer release(earlier)
	wanted := r.DiskMB
	r.AnySize = r.AnySize || wanted == 0
	known, snap, err := l.shelf.Hold(snapshot.Key(r.Name), func(known record) string {
		r.DiskMB = cmp.Or(wanted, known.usualSize(earlier))
		return known.at(r.DiskMB).Snapshot
	})
	if err != nil && !snapshot.Gone(err) { // one that is gone is converted again
		return nil, err
	}
	defer snap.Release()
	k, stored := key{r.Name, r.DiskMB}, known.at(r.DiskMB).Stored

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		return nil, errStopping
	}
	if c := joinable(append(usable(earlier, r.DiskMB), l.converting[k]...), r, snap != nil, stored); c != nil {
		return c.hold(), nil
	}
	if r.Upload == "" && !r.Refresh {
		if snap != nil {
			return finished(snap.Hold(), stored), nil
		}
		// A registry's image must not be taken for an archive's of the same name.
		if i := slices.IndexFunc(known, func(d disk) bool { return d.Uploaded }); i >= 0 {
			return nil, fmt.Errorf("%w: %s came from an archive and has a disk of %d MiB; load it again for one of %d", image.ErrInvalid, r.Name, known[i].DiskMB, r.DiskMB)
		}
	}
	if err := l.checkRoomLocked(); err != nil {
		return nil, err
	}
	delete(l.failed, k)
	c := newConversion(l.ctx, r, snapshot.Later(known.latest()))
	l.converting[k] = append(l.converting[k], c)
	l.running.Go(func() { l.run(k, c) })
	return c.hold(), nil
}

func (l *Library) checkRoomLocked() error {
	n := 0
	for _, conversions := range l.converting {
		n += len(conversions)
	}
	if l.MaxUnfinished > 0 && n >= l.MaxUnfinished {
		return fmt.Errorf("%w: the team has %d conversions under way, and the limit is %d", team.ErrQuota, n, l.MaxUnfinished)
	}
	return nil
}

// hold holds an image's stored disk of one size, if it has one.
func (l *Library) hold(name string, diskMB int) (*snapshot.Snapshot, Stored, error) {
	known, snap, err := l.shelf.Hold(snapshot.Key(name), func(known record) string { return known.at(diskMB).Snapshot })
	return snap, known.at(diskMB).Stored, err
}

// Stored describes what a request for this name and size would be given at once, if anything.
func (l *Library) Stored(name string, diskMB int) (_ Stored, ok bool, err error) {
	name, _ = image.Canonical(name) // nothing is stored under a bad one
	known, err := l.shelf.Read(snapshot.Key(name))
	converting := l.conversionsOf(name)
	defer release(converting)
	d := known.at(cmp.Or(diskMB, known.usualSize(converting)))
	return d.Stored, d.Snapshot != "", err
}

// joinable finds a conversion whose result will do for r. A refresh joins none,
// since the tag may have moved since that one looked; their layers are still shared.
func joinable(conversions []*Conversion, r Request, isStored bool, stored Stored) *Conversion {
	for _, c := range slices.Backward(conversions) {
		switch {
		case r.Upload != "" || r.Refresh || c.Status().CreatedAt.Before(stored.CreatedAt):
		case c.request.AnySize != r.AnySize && (!c.usable() || c.Status().DiskMB != r.DiskMB): // the two may end differently
		case c.usable(), !isStored && (r.Credentials == nil || reflect.DeepEqual(c.request.Credentials, r.Credentials)):
			return c
		}
	}
	return nil
}

// conversionsOf holds those of an image that are under way.
func (l *Library) conversionsOf(name string) (held []*Conversion) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for k, conversions := range l.converting {
		for i := 0; k.name == name && i < len(conversions); i++ {
			held = append(held, conversions[i].hold())
		}
	}
	return held
}

func usable(conversions []*Conversion, diskMB int) []*Conversion {
	return slices.DeleteFunc(slices.Clone(conversions), func(c *Conversion) bool { return c.request.DiskMB != diskMB || !c.usable() })
}

func release(conversions []*Conversion) {
	for _, c := range conversions {
		c.Release()
	}
}
