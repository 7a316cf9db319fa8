package snapshot

import (
	"context"
	"errors"
	"fmt"
	"regexp"

	"agentenv/internal/format"
	"agentenv/repo"
	"agentenv/storage"
	"agentenv/vmm"
)

// formatVersion is the newest format that this build reads, and the one it
// writes, of manifests and of all else that this package stores.
const formatVersion = 1

// maxLayers is far more than an image and its builds stack up.
const maxLayers = 4096

var validName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,99}$`)

// document is a manifest as it is stored.
type document struct {
	Version int `json:"version"`
	Manifest
	Layers map[string]layerFacts `json:"layers,omitempty"`

	State       repo.Info `json:"state,omitzero"`        // in the repository
	StagedState []byte    `json:"stagedState,omitempty"` // in staging
}

// layerFacts is what a manifest says of one layer.
type layerFacts struct {
	storage.Stored
	// Origin is set if Derive made it. Compaction leaves those of lasting steps as they are.
	Origin origin `json:"origin,omitzero"`
	// Common says that more than one line of snapshots may have it.
	Common bool `json:"common,omitempty"`
}

func manifestName(id string) string { return id + ".json" }

// parseDocument reads the manifest of the snapshot id.
func parseDocument(id string, data []byte, staged bool) (doc document, err error) {
	if err := format.Open(data, formatVersion, &doc); err != nil {
		return doc, err
	}
	if doc.ID != id {
		return doc, fmt.Errorf("it describes snapshot %.100q", doc.ID)
	}
	return doc, doc.check(staged)
}

func (d *document) check(staged bool) error {
	names := d.layers()
	switch {
	case len(names) > maxLayers:
		return fmt.Errorf("it has %d layers, and the most is %d", len(names), maxLayers)
	case d.CPUs < 0 || d.CPUs > vmm.MaxCPUs || d.MemoryMB < 0 || d.MemoryMB > vmm.MaxMemoryMB ||
		d.DiskMB < 0 || d.DiskMB > storage.DiskSize>>20 || d.ToolsBytes < 0 || d.ToolsBytes > storage.DiskSize:
		return errors.New("its shape is out of range")
	}
	for _, name := range names {
		facts := d.Layers[name]
		if !validName.MatchString(name) || facts.Origin.Key != "" && !validName.MatchString(facts.Origin.Key) {
			return fmt.Errorf("%.100q is not a layer", name)
		}
		if !staged && !facts.Durable() {
			return fmt.Errorf("it does not describe its layer %s", name)
		}
	}
	return nil
}

// objects lists what the repository must have for the snapshot to be whole.
func (d *document) objects() []object {
	objects := []object{{repo.Manifests, manifestName(d.ID)}}
	if !d.DiskOnly() {
		objects = append(objects, object{repo.States, d.ID})
	}
	for _, name := range d.layers() {
		if !d.Layers[name].Foreign() {
			objects = append(objects, object{repo.Layers, name})
		}
	}
	return objects
}

// ErrUnreadable means that a manifest is there, but is damaged or of a later release.
var ErrUnreadable = errors.New("the manifest is not usable")

// readDocument reads a manifest in the repository.
func (s *Store) readDocument(ctx context.Context, id string) (document, error) {
	data, err := s.repo.Read(ctx, repo.Manifests, manifestName(id))
	var doc document
	if err == nil {
		if doc, err = parseDocument(id, data, false); err != nil {
			err = fmt.Errorf("%w: %w", ErrUnreadable, err)
		}
	}
	return doc, unreadable(repo.Manifests, manifestName(id), err)
}

// read decodes one of the package's other objects into v.
func read(ctx context.Context, r *repo.Repo, kind repo.Kind, name string, v any) error {
	data, err := r.Read(ctx, kind, name)
	if err == nil {
		err = format.Open(data, formatVersion, v)
	}
	return unreadable(kind, name, err)
}

func unreadable(kind repo.Kind, name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot read %s/%s in the repository: %w", kind, name, err)
}
