// Package lineage says where the state of a sandbox or a snapshot came from.
//
// Each carries its own ancestors, and stores them with itself. So they outlast a
// restart and any ancestor, reach every server that shares the repository, and
// need no collection. A tree is those paths laid over one another.
package lineage

import (
	"slices"
	"time"
)

// Kind is how a step came to be.
type Kind string

// The kinds. The last three are sandboxes.
const (
	Template Kind = "template"
	Image    Kind = "image"
	Snapshot Kind = "snapshot"
	Created  Kind = "sandbox"
	Fork     Kind = "fork"
	Rollback Kind = "rollback"
)

// maxSteps bounds a path, and so what it adds to each write of a record.
const maxSteps = 32

// Step is one generation.
type Step struct {
	// Node is unique, which ID is not: a name is used again, and a sandbox takes a new step at each rollback.
	Node string `json:"node"`
	Kind Kind   `json:"kind"`
	// ID is what users call it.
	ID        string    `json:"id"`
	CreatedAt time.Time `json:"createdAt,omitzero"`
	// Skipped counts the forgotten generations between it and the step before.
	Skipped int `json:"skipped,omitempty"`
}

// Path leads from a template or an image to its owner, which is the last step. It never changes.
type Path []Step

// Then returns p with one more step. A path that is full forgets the oldest but for its root.
func (p Path) Then(step Step) Path {
	next := append(slices.Clip(p), step)
	if len(next) > maxSteps {
		next[2].Skipped += next[1].Skipped + 1
		next = slices.Delete(next, 1, 2)
	}
	return next
}
