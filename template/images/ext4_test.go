package images

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/image"
	"agentenv/internal/testenv"
)

func TestSuperblocksThatMke2fsWrote(t *testing.T) {
	for _, c := range []struct {
		options, size, edit string
		want                filesystem
		refusal             string
	}{
		{options: "-b 4096 -O 64bit", size: "100M", want: filesystem{sizeMB: 100}},
		{options: "-b 1024 -O ^64bit", size: "65540K", want: filesystem{sizeMB: 65}},
		{options: "-b 2048", size: "64M", edit: "feature needs_recovery", want: filesystem{64, true}},
		{options: "-b 4096", size: "8M", refusal: "has 8 MiB"},
		{options: "-b 4096 -O 64bit", size: "64M", edit: "ssv blocks_count 0x100004000", refusal: "has 16777280 MiB"},
		{options: "-b 8192", size: "64M", refusal: "more than 4 KiB"},
		{options: "-n", size: "64M", refusal: "no ext4"}, // which writes nothing
	} {
		path := filepath.Join(t.TempDir(), "disk")
		testenv.Must(t, os.WriteFile(path, make([]byte, 4096), 0o600))
		testenv.Must(t, exec.Command("/sbin/mke2fs", append(strings.Fields("-qF -t ext4 "+c.options), path, c.size)...).Run())
		if c.edit != "" {
			testenv.Must(t, exec.Command("/sbin/debugfs", "-wR", c.edit, path).Run())
		}
		disk, err := os.Open(path)
		testenv.Must(t, err)
		var super superblock
		_, err = disk.ReadAt(super[:], superblockAt)
		testenv.Must(t, errors.Join(err, disk.Close()))
		got, err := super.describe()
		if got != c.want || errors.Is(err, image.ErrInvalid) != (c.refusal != "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
	}
}
