package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/bench"
	"agentenv/image/imagetest"
	"agentenv/internal/testenv"
)

func TestBenchStorage(t *testing.T) {
	slow(t)
	s := &server{t: t, vmm: testenv.VMM(t), home: t.TempDir()}
	before := takeInventory(t, s)
	root := filepath.Join(t.TempDir(), "root.tar")
	must(t, os.WriteFile(root, append(imagetest.Debian(t).Layers[0], imagetest.Random("read", 4<<20), imagetest.Random("unread", 64<<20)).Tar(t), 0o600))
	cmd := s.command("bench", "storage", "--json", "--parts", "cold,churn", "--root", root, "--command", "cat /read >/dev/null",
		"--starts", "1", "--rounds", "10", "--churn-mb", "2")
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	var report bench.StorageReport
	must(t, errors.Join(err, json.Unmarshal(out, &report)))
	equal(t, strings.HasPrefix(report.Host.VMM, s.vmm), true)

	cold, churn := report.Cold, report.Churn
	between(t, "bytes of the first start", cold.First.Bytes, 4<<20, cold.StoredBytes-60<<20)
	between(t, "bytes of a cold start", cold.Cold.Bytes, 4<<20, cold.StoredBytes-60<<20)
	between(t, "bytes of a warm one", cold.Kept.Bytes, 1, cold.Cold.Bytes/4)
	equal(t, len(churn.RoundsMs), 10)
	between(t, "bytes after the last pause", churn.LastBytes, churn.CompactedBytes, churn.PeakBytes)
	between(t, "bytes of one snapshot", churn.CompactedBytes, 2<<20, 1<<30)
	equal(t, churn.LeftBytes, 0)
	must(t, takeInventory(t, s).differs(before))
	equal(t, filesUnder(s.home), nil)

	for want, args := range map[string][]string{"not \"nosuch\"": {"--parts", "nosuch"}, "needs --root": {"--parts", "cold"}, "rounds must be": {"--rounds", "1"}} {
		if out, err := s.command(append([]string{"bench", "storage"}, args...)...).CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%q gave %q, %v; want an error with %q", args, out, err, want)
		}
	}
}
