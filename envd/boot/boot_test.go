package boot

import (
	"errors"
	"os"
	"runtime"
	"runtime/debug"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/internal/isolate"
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

func TestMain(m *testing.M) { isolate.Main(m) }

// scratch returns a directory that is unmounted, with all that is mounted in it, after the test.
func scratch(t *testing.T) string {
	dir := t.TempDir()
	check(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { check(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	return dir
}

func TestConfigureNames(t *testing.T) {
	const resolver = "nameserver 169.254.0.22\n"
	etc := scratch(t) + "/etc"
	check(t, configureNames(etc, scratch(t)), configureNames(etc, scratch(t)))
	wantFile(t, etc+"/hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\taenv\n")
	wantFile(t, etc+"/resolv.conf", resolver)
	wantFile(t, etc+"/hostname", "aenv\n")

	const hosts = "127.0.0.1 mine localhost # aenv"
	etc = scratch(t)
	check(t, os.WriteFile(etc+"/hosts", []byte(hosts), 0o644), os.WriteFile(etc+"/hostname", []byte("theirs"), 0o644),
		os.Symlink("absent/resolv.conf", etc+"/resolv.conf"), configureNames(etc, scratch(t)))
	wantFile(t, etc+"/hosts", hosts+"\n127.0.1.1\taenv\n")
	wantFile(t, etc+"/resolv.conf", resolver)
	wantFile(t, etc+"/hostname", "aenv\n")

	check(t, syscall.Unmount(etc+"/hostname", 0), syscall.Unmount(etc+"/resolv.conf", unix.UMOUNT_NOFOLLOW))
	wantFile(t, etc+"/hostname", "theirs")
	if target, err := os.Readlink(etc + "/resolv.conf"); target != "absent/resolv.conf" {
		t.Errorf("the image's link is now %q, %v", target, err)
	}

	etc = scratch(t)
	check(t, os.WriteFile(etc+"/resolv.conf", []byte("search test\n"+resolver), 0o644), configureNames(etc, scratch(t)))
	wantFile(t, etc+"/resolv.conf", "search test\n"+resolver)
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
