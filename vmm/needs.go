package vmm

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// ErrCannotRestore means that a host lacks what a snapshot's memory needs.
var ErrCannotRestore = errors.New("this node cannot restore the snapshot")

// Needs is what a host must have to restore a snapshot. The zero value, that of a disk alone, is nothing.
type Needs struct {
	VMM     string `json:"vmm,omitempty"`
	Version string `json:"version,omitempty"`
	// CPU is the vendor and the features that the guest may be using, with spaces between.
	CPU string `json:"cpu,omitempty"`
}

// Abilities is what a host has.
type Abilities struct {
	// Releases are those of each VMM. One with none listed takes the state of any.
	Releases map[string][]string `json:"releases"`
	CPU      string              `json:"cpu"`
}

// Unmet is the error for a snapshot that a host cannot restore. It wraps ErrCannotRestore.
type Unmet struct {
	Needs
	lacks string
}

func (u *Unmet) Error() string { return fmt.Sprintf("%v: it lacks %s", ErrCannotRestore, u.lacks) }
func (u *Unmet) Unwrap() error { return ErrCannotRestore }

// Check returns nil, or an Unmet.
func (a Abilities) Check(n Needs) error {
	if n.VMM == "" {
		return nil
	}
	if releases, ok := a.Releases[n.VMM]; !ok || len(releases) > 0 && !slices.Contains(releases, n.Version) {
		return &Unmet{n, n.VMM + " " + n.Version}
	}
	if n.CPU == a.CPU {
		return nil
	}
	has := strings.Fields(a.CPU)
	if lacks := slices.DeleteFunc(strings.Fields(n.CPU), func(f string) bool { return slices.Contains(has, f) }); len(lacks) > 0 {
		return &Unmet{n, "a CPU with " + strings.Join(lacks, ", ")}
	}
	return nil
}
