package jail

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"agentenv/internal/sock"
	"agentenv/internal/testenv"
)

func TestLinksInAVMsDirectoryAreNotFollowed(t *testing.T) {
	must, dir := testenv.Must, t.TempDir()
	socket, file := filepath.Join(dir, "socket"), filepath.Join(dir, "file")
	l, err := sock.Listen(socket)
	must(t, err)
	defer l.Close()
	must(t, errors.Join(os.WriteFile(file, []byte("state"), 0o600), os.Symlink(socket, socket+".link"), os.Symlink(file, file+".link")))

	conn, err := DialStaged(t.Context(), socket)
	must(t, err)
	conn.Close()
	if _, err := DialStaged(t.Context(), socket+".link"); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("dialling a link gave %v", err)
	}
	_, err = ReadStaged(file, 5)
	must(t, err)
	if _, err := ReadStaged(file+".link", 5); !errors.Is(err, syscall.ELOOP) {
		t.Errorf("reading a link gave %v", err)
	}
}
