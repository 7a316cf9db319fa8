package imagetest

import (
	"bytes"
	"os/exec"
	"testing"
)

// The images are only of use if their programs run.
func TestShellsRun(t *testing.T) {
	for want, image := range map[string]Image{"debian bash": Debian(t), "ubuntu bash": UbuntuLike(t), "alpine none": AlpineLike(t)} {
		root := t.TempDir()
		for _, layer := range image.Layers {
			unpack := exec.Command("tar", "-xC", root)
			unpack.Stdin = bytes.NewReader(layer.Tar(t))
			must(t, unpack.Run())
		}
		const script = `. /etc/profile; . /etc/os-release; id -un | grep -q root && echo $ID $(command -v bash | sed 's,.*/,,' | grep . || echo none)`
		if out, err := exec.Command("/usr/sbin/chroot", root, "/bin/sh", "-c", script).CombinedOutput(); string(out) != want+"\n" {
			t.Errorf("got %q, %v; want %q", out, err, want)
		}
	}
}
