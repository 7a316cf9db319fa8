package storage

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"agentenv/internal/isolate"
	"agentenv/internal/testenv"
)

func TestMain(m *testing.M) { isolate.Main(m) }

var must = testenv.Must

func mounted(t *testing.T, size int64) Dirs {
	dirs := Dirs(t.TempDir())
	must(t, mountStaging(dirs, size))
	t.Cleanup(func() { must(t, unmountStaging(dirs)) })
	return dirs
}

func TestReservationsShareTheRoom(t *testing.T) {
	dirs := mounted(t, 8<<20)
	s := &space{dir: dirs.staging(), freed: make(chan struct{})}
	impatient, cancel := context.WithCancel(t.Context())
	cancel()
	staged := filepath.Join(dirs.pages(), "layer")
	must(t, os.WriteFile(staged, make([]byte, 2<<20), 0o600))

	_, err := s.reserve(impatient, 1<<30) // larger than the area, so it is given half
	must(t, err)
	if _, err := s.reserve(impatient, 3<<20); !errors.Is(err, ErrStagingFull) {
		t.Fatalf("got %v with 2 MiB free", err)
	}
	waiter := make(chan error)
	go func() {
		_, err := s.reserve(t.Context(), 3<<20)
		waiter <- err
	}()
	must(t, os.Remove(staged))
	s.wake(0)
	must(t, <-waiter)
}

// A cut is not synced, so after a reboot it may hold anything.
func TestCutsLastOnlyAsLongAsStaging(t *testing.T) {
	dirs := Dirs(t.TempDir())
	cut := filepath.Join(dirs.cuts(), "layer")
	must(t, errors.Join(os.MkdirAll(dirs.cuts(), 0o700), os.WriteFile(cut, nil, 0o600), mountStaging(dirs, 1<<20)))
	defer func() { must(t, unmountStaging(dirs)) }()
	if _, err := os.Stat(cut); err == nil {
		t.Fatal("a cut from before staging was mounted is kept")
	}
	must(t, errors.Join(os.WriteFile(cut, nil, 0o600), mountStaging(dirs, 1<<20)))
	if _, err := os.Stat(cut); err != nil {
		t.Fatalf("a cut did not outlive the server: %v", err)
	}
}
