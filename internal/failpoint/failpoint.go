// Package failpoint lets a test fail a step, or kill the process at it.
//
// It does nothing unless AENV_FAILPOINTS names a directory. A file in it that is
// called NAME.fail or NAME.kill then acts once, and is removed as it does.
package failpoint

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// Variable names the directory.
const Variable = "AENV_FAILPOINTS"

// ErrInjected is the error of a step that was asked to fail.
var ErrInjected = errors.New("a test asked for this failure")

var dir = os.Getenv(Variable)

// Point is a place between two steps.
type Point string

// The points of the API daemon.
const (
	CaptureReserved Point = "capture-reserved"
	CaptureFrozen   Point = "capture-frozen"
	CaptureSaved    Point = "capture-saved"
	CaptureCut      Point = "capture-cut"
	CaptureStaged   Point = "capture-staged"
	CommitPinned    Point = "commit-pinned"
	CommitLayers    Point = "commit-layers"
	CommitManifest  Point = "commit-manifest"
	RestoreAttached Point = "restore-attached"
	RestoreLoaded   Point = "restore-loaded"
	RecordBefore    Point = "record-before"
	RecordAfter     Point = "record-after"
	NameBefore      Point = "name-before"
	NameAfter       Point = "name-after"
)

// The points of the storage process.
const (
	PagesTaken    Point = "pages-taken"
	DiskCut       Point = "disk-cut"
	LayerPut      Point = "layer-put"
	LayerReplaced Point = "layer-replaced"
)

// Daemon and Storage list the points of each process.
var (
	Daemon = []Point{
		CaptureReserved, CaptureFrozen, CaptureSaved, CaptureCut, CaptureStaged, CommitPinned, CommitLayers, CommitManifest,
		RestoreAttached, RestoreLoaded, RecordBefore, RecordAfter, NameBefore, NameAfter,
	}
	Storage = []Point{PagesTaken, DiskCut, LayerPut, LayerReplaced}
)

// CanFail is false for a point at which no error can arise, and which only Pass is called at.
func (p Point) CanFail() bool {
	switch p {
	case CaptureCut, CaptureStaged, RecordAfter, NameAfter, DiskCut, LayerReplaced:
		return false
	}
	return true
}

// Pass kills the process, if it has been asked to.
func (p Point) Pass() {
	if !p.take(".kill") {
		return
	}
	if self, err := os.FindProcess(os.Getpid()); err == nil && self.Kill() == nil {
		select {}
	}
}

// Check is Pass, and returns an error if it has been asked to.
func (p Point) Check() error {
	if p.Pass(); p.take(".fail") {
		return fmt.Errorf("%s: %w", p, ErrInjected)
	}
	return nil
}

func (p Point) take(action string) bool {
	return dir != "" && os.Remove(filepath.Join(dir, string(p)+action)) == nil
}
