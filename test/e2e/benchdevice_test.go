package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"agentenv/bench"
	"agentenv/internal/testenv"
)

func TestBenchDevice(t *testing.T) {
	slow(t)
	if _, err := os.Stat("/dev/ublk-control"); err != nil && !testenv.InLab() {
		t.Skip("it needs ublk; the lab runs it")
	}
	s := &server{t: t, vmm: testenv.VMM(t), home: t.TempDir()}
	loops := func() []string {
		attached, err := filepath.Glob("/sys/block/loop*/loop")
		must(t, err)
		return attached
	}
	before, loopsBefore := takeInventory(t, s), loops()
	cmd := s.command("bench", "storage", "--json", "--parts", "device", "--turns", "1", "--turn", "100ms")
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	var report bench.StorageReport
	must(t, errors.Join(err, json.Unmarshal(out, &report)))
	equal(t, len(report.Device.Rows), 6)
	for _, row := range report.Device.Rows {
		if min(row.Ublk, row.DirectLoop, row.BufferedLoop) <= 0 {
			t.Errorf("a rate is missing from %+v", row)
		}
	}
	must(t, takeInventory(t, s).differs(before))
	equal(t, loops(), loopsBefore)
	equal(t, filesUnder(s.home), nil)
}
