package boot

import (
	"errors"
	"os"
	"runtime"
	"runtime/debug"
	"syscall"
	"testing"
	"time"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func wantFile(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Fatalf("%s holds %q, %v, want %q", path, got, err, want)
	}
}

func TestConfigureNames(t *testing.T) {
	const resolver = "nameserver 169.254.0.22\n"
	t.Chdir(t.TempDir())
	check(t, configureNames("empty"), configureNames("empty"))
	wantFile(t, "empty/hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\taenv\n")
	wantFile(t, "empty/resolv.conf", resolver)

	const hosts = "127.0.0.1 mine localhost # aenv"
	check(t, os.WriteFile("hosts", []byte(hosts), 0o644), os.Symlink("absent/resolv.conf", "resolv.conf"), configureNames("."))
	wantFile(t, "hosts", hosts+"\n127.0.1.1\taenv\n")
	wantFile(t, "resolv.conf", resolver)

	check(t, os.WriteFile("resolv.conf", []byte("search test\n"+resolver), 0o644), configureNames("."))
	wantFile(t, "resolv.conf", "search test\n"+resolver)
}

func TestCopyDirs(t *testing.T) {
	t.Chdir(t.TempDir())
	const mode = os.ModeDir | os.ModeSetgid | 0o775
	check(t, os.MkdirAll("from/a/b", 0o755), os.Chown("from/a/b", 7, 8), os.Chmod("from/a/b", mode), os.WriteFile("from/a/pid", nil, 0o644),
		os.Mkdir("to", 0o755), copyDirs("from", "to"), copyDirs("absent", "to"))
	info, err := os.Stat("to/a/b")
	check(t, err)
	if stat := info.Sys().(*syscall.Stat_t); info.Mode() != mode || stat.Uid != 7 || stat.Gid != 8 {
		t.Errorf("the copy is %v %d:%d", info.Mode(), stat.Uid, stat.Gid)
	}
	if _, err := os.Stat("to/a/pid"); err == nil {
		t.Error("a file was copied")
	}
}

func TestQuietCollectorFollowsTheHeap(t *testing.T) {
	QuietCollector()
	// A limit of -1 reads the limit without changing it.
	settle := func(what string, ok func(limit int64) bool) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); !ok(debug.SetMemoryLimit(-1)); runtime.GC() {
			if time.Now().After(deadline) {
				t.Fatalf("the limit did not %s", what)
			}
		}
	}
	const size = 64 << 20
	live := make([]byte, size)
	settle("rise", func(limit int64) bool { return limit >= 2*size })
	runtime.KeepAlive(live)
	settle("fall", func(limit int64) bool { return limit < size })
}
