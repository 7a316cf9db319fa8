package bench

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/internal/testenv"
)

func TestATurnThatReadsFromADiskDoesNotCount(t *testing.T) {
	f, err := os.Create(filepath.Join(t.TempDir(), "file"))
	testenv.Must(t, err)
	defer f.Close()
	p := make([]byte, 4096)
	_, err = f.Write(p)
	testenv.Must(t, err)
	testenv.Must(t, f.Sync())
	drops := 0
	read := func(p []byte, _ int64) (int, error) {
		if len(p) > 4096 { // the reading back
			return len(p), nil
		}
		if drops--; drops >= 0 {
			testenv.Must(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
		}
		return f.ReadAt(p, 0)
	}
	turn := func(dropped int) error {
		drops = dropped
		_, err := rateInMemory(read, p, func() int64 { return 0 }, 0)
		return err
	}
	before := blocksRead()
	if testenv.Must(t, turn(1)); blocksRead() == before {
		t.Skip("the temporary directory is not on a disk")
	}
	if turn(1<<30) == nil {
		t.Error("a file that never stays in memory has a rate")
	}
}
