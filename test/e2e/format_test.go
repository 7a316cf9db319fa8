package e2e

import (
	"crypto/sha256"
	"fmt"
	"os"
	"strings"
	"testing"

	"agentenv/internal/format"
	"agentenv/internal/fsutil"
)

// storedFiles gives the digest of each file that outlasts a server.
func (s *server) storedFiles() (files []string) {
	for _, name := range append(filesUnder(s.path("repo")), "/../format", "/../api-key") {
		files = append(files, fmt.Sprintf("%s %x", name, sha256.Sum256([]byte(s.read("repo"+name)))))
	}
	return files
}

func TestANewerHomeOrRepositoryIsLeftAlone(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	b.run("echo kept >note")
	b.pause()
	s.stop()
	write := func(name string, data []byte) {
		must(t, fsutil.Replace(s.path(name), s.home, 0o600, fsutil.Bytes(data)))
	}
	for _, name := range []string{"format", "repo/meta/format"} {
		ours, err := os.ReadFile(s.path(name))
		must(t, err)
		write(name, format.Mark(2))
		before, earlier := s.storedFiles(), len(s.read("server.log"))
		s.launch()
		failure := <-s.exited
		s.cmd = nil
		want := strings.TrimPrefix(name, "repo/") + ": it has format version 2 and this build reads up to 1: upgrade aenv"
		if said := s.read("server.log")[earlier:]; failure == nil || !strings.Contains(said, want) {
			t.Fatalf("the server ended with %v, and said %s", failure, said)
		}
		equal(t, s.storedFiles(), before)
		write(name, ours)
	}
	s.start()
	b.resume()
	equal(t, b.run("cat note"), "kept")
}
