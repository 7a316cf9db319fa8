// Package testenv tells the suites that start guests where they are running.
//
// They run twice: on the machine itself with QEMU and FUSE, and in the lab with
// Firecracker and ublk.
package testenv

import (
	"os"
	"os/exec"
	"testing"
	"time"
)

// InLab reports whether KVM and ublk are there to be tested.
func InLab() bool { return os.Getenv("AENV_LAB") == "1" }

// VMM names the VMM under test. Without a Firecracker to test, it skips the test.
func VMM(t testing.TB) string {
	t.Helper()
	if !InLab() {
		return "qemu"
	}
	if _, err := exec.LookPath("firecracker"); err != nil {
		t.Skipf("%s DID NOT RUN ON FIRECRACKER: there is no firecracker on PATH", t.Name())
	}
	return "firecracker"
}

// GuestDir is where `make test` has built the guest's files.
func GuestDir(t testing.TB) string {
	t.Helper()
	dir := os.Getenv("AENV_GUEST_DIR")
	if dir == "" {
		t.Fatal("AENV_GUEST_DIR is not set: run `make test`, or set it to .cache/guest after that")
	}
	return dir
}

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually calls check until it returns nil. Its limit only ends a test that
// would hang: it is far above what anything takes, even emulated twice over.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	limit := 2 * time.Minute
	if InLab() {
		limit *= 4
	}
	for start := time.Now(); ; time.Sleep(10*time.Millisecond + time.Since(start)/20) {
		err := check()
		if err == nil {
			return
		}
		if time.Since(start) > limit {
			t.Fatal(err)
		}
	}
}
