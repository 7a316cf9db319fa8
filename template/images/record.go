package images

import (
	"slices"
	"time"

	"agentenv/snapshot"
)

// Stored describes a converted image.
type Stored struct {
	Name      string    `json:"name"`
	DiskMB    int       `json:"diskMB"`
	Digest    string    `json:"digest"`    // of its config
	Converter int       `json:"converter"` // its version
	CreatedAt time.Time `json:"createdAt"`
	Layers    []Layer   `json:"layers"`
	// OwnLayers is how many of its disk's layers lie below the one that adapts it.
	OwnLayers int `json:"ownLayers"`
	// User and Workdir are the image's own, and may be empty.
	User    string `json:"user,omitempty"`
	Workdir string `json:"workdir,omitempty"`
	// Uploaded says that it came from an archive, so that no registry knows better.
	Uploaded bool `json:"uploaded,omitempty"`
}

// Layer is one layer of an image, and how much of it has been read.
type Layer struct {
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
	Done   int64  `json:"done"`
	Reused bool   `json:"reused"`
	// Streamed says that it stays in its registry, and is read from there.
	Streamed bool `json:"streamed,omitempty"`
}

// record is what is stored under an image's name: its disk at each size.
type record []disk

type disk struct {
	Stored
	Snapshot string `json:"snapshot"`
}

func (r record) Title() string {
	if len(r) == 0 {
		return ""
	}
	return r[0].Name
}

func (r record) Pointers() (pointers []snapshot.Pointer) {
	for _, d := range r {
		pointers = append(pointers, snapshot.Pointer{Snapshot: d.Snapshot})
	}
	return pointers
}

// at returns the disk of one size, or the zero one.
func (r record) at(diskMB int) disk {
	if i := slices.IndexFunc(r, func(d disk) bool { return d.DiskMB == diskMB }); i >= 0 {
		return r[i]
	}
	return disk{}
}

// latest is when the newest of the disks was asked for.
func (r record) latest() (at time.Time) {
	for _, d := range r {
		if d.CreatedAt.After(at) {
			at = d.CreatedAt
		}
	}
	return at
}

// put adds a disk, unless a later conversion contradicts it. A name has one meaning, whatever the size.
func (r *record) put(mine disk) {
	rival := func(d disk) bool { return d.DiskMB == mine.DiskMB || d.Digest != mine.Digest }
	if !slices.ContainsFunc(*r, func(d disk) bool { return rival(d) && d.CreatedAt.After(mine.CreatedAt) }) {
		*r = append(slices.DeleteFunc(*r, rival), mine)
	}
}

// usualSize is the default, unless the image is stored or being converted only at other sizes: then it is the largest.
func (r record) usualSize(converting []*Conversion) int {
	var sizes []int
	for _, c := range converting {
		sizes = append(sizes, c.request.DiskMB)
	}
	for _, d := range r {
		sizes = append(sizes, d.DiskMB)
	}
	if len(sizes) == 0 || slices.Contains(sizes, DefaultDiskMB) {
		return DefaultDiskMB
	}
	return slices.Max(sizes)
}
