// Package uploads keeps the files that clients send ahead of a build or an image
// conversion. It is a cache: a file goes some hours after it was last asked for,
// and its name is whatever the client chose to know it by.
package uploads

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"agentenv/internal/fsutil"
)

const (
	retention  = 6 * time.Hour
	pruneEvery = 10 * time.Minute
	partial    = "partial"
)

// Errors that are the client's.
var (
	ErrBadName = errors.New("an upload's hash must be 64 lowercase hex digits")
	ErrMissing = errors.New("the files have not been uploaded")
)

var validName = regexp.MustCompile(`^[0-9a-f]{64}$`)

// Store is a directory of uploads. It is safe for concurrent use.
type Store struct {
	dir           string
	stop, stopped chan struct{}
}

// Open prepares dir, and removes what an earlier server left unfinished.
func Open(dir string) (*Store, error) {
	s := &Store{dir, make(chan struct{}), make(chan struct{})}
	if err := errors.Join(os.RemoveAll(s.Scratch()), os.MkdirAll(s.Scratch(), 0o700)); err != nil {
		return nil, err
	}
	go func() {
		defer close(s.stopped)
		for {
			s.prune(time.Now().Add(-retention))
			select {
			case <-time.After(pruneEvery):
			case <-s.stop:
				return
			}
		}
	}()
	return s, nil
}

// Close ends the pruning.
func (s *Store) Close() {
	close(s.stop)
	<-s.stopped
}

// Scratch is a directory for large temporary files, emptied at each start.
func (s *Store) Scratch() string { return filepath.Join(s.dir, partial) }

func (s *Store) prune(before time.Time) {
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		if info, statErr := entry.Info(); statErr == nil && validName.MatchString(entry.Name()) && info.ModTime().Before(before) {
			err = errors.Join(err, s.Remove(entry.Name()))
		}
	}
	if err != nil {
		slog.Warn("could not remove old uploads", "error", err)
	}
}

func (s *Store) path(hash string) (string, error) {
	if !validName.MatchString(hash) {
		return "", fmt.Errorf("%w, not %.100q", ErrBadName, hash)
	}
	return filepath.Join(s.dir, hash), nil
}

// Put stores all that body gives, or nothing.
func (s *Store) Put(hash string, body io.Reader) error {
	path, err := s.path(hash)
	if err != nil {
		return err
	}
	return fsutil.Replace(path, s.Scratch(), 0o600, func(w io.Writer) error {
		_, err := io.Copy(w, body)
		return err
	})
}

// Find returns an upload's path, and keeps it for another while.
func (s *Store) Find(hash string) (string, error) {
	path, err := s.path(hash)
	if err != nil {
		return "", err
	}
	if err = os.Chtimes(path, time.Time{}, time.Now()); errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w: %s", ErrMissing, hash)
	}
	return path, err
}

// Remove deletes an upload, if it is there.
func (s *Store) Remove(hash string) error {
	path, err := s.path(hash)
	if err != nil {
		return err
	}
	return fsutil.Remove(path)
}
