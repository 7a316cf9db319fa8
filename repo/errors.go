package repo

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
)

// ErrConflict means that an object is no longer the version that Swap was told.
var ErrConflict = errors.New("another node has changed it")

// ErrDamaged means that an object's bytes are not those that were stored.
var ErrDamaged = errors.New("its bytes do not match their checksum")

// ErrUnavailable means that the store or filesystem has not served a call within the timeout.
var ErrUnavailable = errors.New("the repository is unavailable")

// ErrLarge means that Swap was given more than MaxSmall.
var ErrLarge = fmt.Errorf("it would be larger than the limit of %d MiB", MaxSmall>>20)

var (
	errMissing = fmt.Errorf("the repository has no such object (%w)", fs.ErrNotExist)
	errShort   = fmt.Errorf("it is cut short (%w)", io.ErrUnexpectedEOF)
	errLarge   = fmt.Errorf("it is larger than %d MiB", MaxSmall>>20)
)

// failure says what failed. Callers take a missing object for a deleted one, so a
// missing directory or credentials file must not pass for it.
func failure(verb string, what any, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist) && !errors.Is(err, errMissing):
		return fmt.Errorf("%s %v: %s", verb, what, err.Error())
	}
	return fmt.Errorf("%s %v: %w", verb, what, err)
}
