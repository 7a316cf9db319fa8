package test

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"agentenv/internal/testenv"
)

var must = testenv.Must

// files gives the text of each file whose name ends so, by its path from this folder.
func files(t *testing.T, suffix string) map[string]string {
	found := map[string]string{}
	must(t, filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case entry.IsDir() && slices.Contains([]string{".git", ".cache", "bin", "dist", "node_modules"}, entry.Name()):
			return fs.SkipDir
		case strings.HasSuffix(path, suffix):
			var data []byte
			data, err = os.ReadFile(path)
			found[path] = string(data)
		}
		return err
	}))
	if len(found) == 0 {
		t.Fatalf("no file ends in %s", suffix)
	}
	return found
}
