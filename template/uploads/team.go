package uploads

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"
)

// View is one team's part of a store. A client chooses its hashes, so if teams shared
// them one could find, read or replace what another had sent.
type View struct {
	store *Store
	team  string
}

// Of returns a team's view.
func (s *Store) Of(team string) View { return View{s, team} }

// name is the store's for a team's hash. A bad one is left for the store to refuse.
func (v View) name(hash string) string {
	if v.team == "" || !validName.MatchString(hash) {
		return hash
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(v.team+"/"+hash)))
}

// Put is the store's.
func (v View) Put(hash string, body io.Reader) error { return v.store.Put(v.name(hash), body) }

// Find is the store's.
func (v View) Find(hash string) (string, error) {
	path, err := v.store.Find(v.name(hash))
	if errors.Is(err, ErrMissing) {
		err = fmt.Errorf("%w: %s", ErrMissing, hash)
	}
	return path, err
}

// Remove is the store's.
func (v View) Remove(hash string) error { return v.store.Remove(v.name(hash)) }

// Scratch is the store's.
func (v View) Scratch() string { return v.store.Scratch() }

// Free is the room left on the store's filesystem, in bytes.
func (v View) Free() (int64, error) {
	var fs unix.Statfs_t
	err := unix.Statfs(v.store.dir, &fs)
	return int64(fs.Bavail) * fs.Bsize, err
}
