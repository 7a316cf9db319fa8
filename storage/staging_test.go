package storage

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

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
	s := newSpace(dirs)
	staged := filepath.Join(dirs.pages(), "layer")
	must(t, os.WriteFile(staged, make([]byte, 2<<20), 0o600))
	mustWait := func(n int64) {
		t.Helper()
		impatient, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		if _, err := s.reserve(impatient, n); !errors.Is(err, ErrStagingFull) {
			t.Fatalf("reserving %d bytes gave %v", n, err)
		}
	}

	release, err := s.reserve(t.Context(), 4<<20)
	must(t, err)
	mustWait(3 << 20)
	release()
	mustWait(1 << 30)

	// One that could never fit has its try when the area is as empty as it will get, and alone.
	waiter := make(chan error)
	go func() {
		_, err := s.reserve(t.Context(), 1<<30)
		waiter <- err
	}()
	must(t, os.Remove(staged))
	s.wake(0)
	must(t, <-waiter)
	mustWait(1)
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
