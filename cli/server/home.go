package server

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
)

// homeVersion is that of the home's layout, and of each file in it that has no version of its own.
const homeVersion = 1

func formatPath(home string) string { return filepath.Join(home, "format") }

// checkHome refuses the home of a later release. One who may not look in it cannot harm it.
func checkHome(home string) error {
	data, err := os.ReadFile(formatPath(home))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	if err == nil {
		err = format.CheckMark(data, homeVersion)
	}
	if err != nil {
		return fmt.Errorf("cannot read %s: %w", formatPath(home), err)
	}
	return nil
}

// markHome needs the home's lock.
func markHome(home string) error {
	if _, err := os.Stat(formatPath(home)); !errors.Is(err, fs.ErrNotExist) {
		return checkHome(home)
	}
	return fsutil.Replace(formatPath(home), home, 0o644, fsutil.Bytes(format.Mark(homeVersion)))
}
