package run

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/internal/isolate"
)

func TestMain(m *testing.M) { isolate.Main(m) }

type onWrite func()

func (f onWrite) Write(p []byte) (int, error) { f(); return len(p), nil }

func TestFailureQuotesTheLastLines(t *testing.T) {
	const script = "seq 100; printf 'the cause' >&2; exit 3"
	for _, err := range []error{Cmd{}.Run(t.Context(), "sh", "-c", script), Cmd{}.Finish("sh", "-c", script)} {
		if err == nil || !strings.HasSuffix(err.Error(), "100\n    the cause") || strings.Contains(err.Error(), "50") {
			t.Errorf("got %v", err)
		}
	}
}

// The detached child holds the output pipe, so Run returns only if it is dead too.
func TestCancelEndsChildrenAndMounts(t *testing.T) {
	dir := t.TempDir()
	ctx, cancel := context.WithCancel(t.Context())
	err := Cmd{Contain: true, Progress: onWrite(cancel)}.Run(ctx, "sh", "-ec",
		`mount -t tmpfs none "$0"; touch "$0/file"; setsid sh -c 'echo ready; exec sleep 3600' & wait`, dir)
	if !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	if entries, _ := os.ReadDir(dir); len(entries) != 0 {
		t.Errorf("the mount is still there, with %v", entries)
	}
}

func TestWaitsForARealAptLock(t *testing.T) {
	if _, err := Find("apt-get"); err != nil {
		t.Skip(err)
	}
	root := t.TempDir()
	config, lists := filepath.Join(root, "apt.conf"), filepath.Join(root, "var/lib/apt/lists")
	err := errors.Join(
		os.MkdirAll(lists, 0o755),
		os.WriteFile(config, []byte("Dir \""+root+"\";\nDir::State::status \"/dev/null\";\n"), 0o644))
	if err != nil {
		t.Fatal(err)
	}
	release := holdLock(t, filepath.Join(lists, "lock"))
	waited := false
	err = WhenAptIsFree(t.Context(), onWrite(func() { waited = true; release() }), func() error {
		return Cmd{Env: []string{"APT_CONFIG=" + config}}.Run(t.Context(), "apt-get", "update")
	})
	if err != nil || !waited {
		t.Errorf("error %v, waited: %v", err, waited)
	}
}

func holdLock(t *testing.T, path string) (release func()) {
	f, err := os.Create(path)
	if err != nil {
		t.Fatal(err)
	}
	if err := unix.FcntlFlock(f.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Whence: io.SeekStart}); err != nil {
		t.Fatal(err)
	}
	return func() { f.Close() }
}
