package driver

import (
	"errors"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestLayouts(t *testing.T) {
	for name, c := range map[string][2]uintptr{
		"dev_info":               {unsafe.Sizeof(deviceInfo{}), 64},
		"dev_info.flags":         {unsafe.Offsetof(deviceInfo{}.features), 24},
		"dev_info.ublksrv_flags": {unsafe.Offsetof(deviceInfo{}.owner), 32},
		"params.dev_sectors":     {unsafe.Offsetof(params{}.sectors), 24},
		"params.discard_segment": {unsafe.Offsetof(params{}.maxDiscardSegments), 56},
	} {
		if c[0] != c[1] {
			t.Errorf("%s: %d, want %d", name, c[0], c[1])
		}
	}
}

func TestTheLimitOnDevicesIsNamed(t *testing.T) {
	if err := explainAdd(unix.EACCES); !errors.Is(err, unix.EACCES) || !strings.Contains(err.Error(), "ublks_max") {
		t.Errorf("got %v", err)
	}
}

func TestTheLimitOnDevicesCanBeRaised(t *testing.T) {
	before, err := os.ReadFile(limitPath)
	if err != nil && os.Getenv("AENV_LAB") != "1" {
		t.Skipf("%s needs ublk; run it in the lab: %v", t.Name(), err)
	}
	err = errors.Join(err, raiseLimit())
	after, _ := os.ReadFile(limitPath)
	if err := errors.Join(err, os.WriteFile(limitPath, before, 0)); err != nil || strings.TrimSpace(string(after)) != raisedLimit {
		t.Fatalf("the limit went from %q to %q, %v", before, after, err)
	}
}

// Newer kernels still have the delete that 6.8 depends on.
func TestWaitingDeleteReturnsWhileTheDeviceIsHeld(t *testing.T) {
	c, err := Open()
	if err != nil && os.Getenv("AENV_LAB") != "1" {
		t.Skipf("%s needs ublk; run it in the lab: %v", t.Name(), err)
	} else if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	for range 10 {
		owner := rand.Uint64()
		id, _, err := c.Add(owner, Shape{Queues: 1, Depth: 1, MaxTransfer: pageSize})
		if err != nil {
			t.Fatal(err)
		}
		if got, err := c.Owner(id); got != owner {
			t.Errorf("owner %x, %v; want %x", got, err, owner)
		}
		channel, err := OpenChannel(id)
		if err != nil {
			t.Fatal(errors.Join(err, c.Delete(id)))
		}
		if err := c.deleteAndInterrupt(id); err != nil || Exists(id) {
			t.Errorf("delete: %v; exists: %t", err, Exists(id))
		}
		if err := channel.Close(); err != nil {
			t.Error(err)
		}
	}
}
