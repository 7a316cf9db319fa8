package jail

import (
	"bytes"
	"os/exec"
	"strconv"
	"sync"
)

const (
	// fewFiles is what Firecracker's own jailer allows, and a table for manyFiles is still small.
	fewFiles, manyFiles = 2048, 32768

	prlimit = "/usr/bin/prlimit"
)

// inheritsManyFiles asks a child, since Go gives those the limit that this process began with, and does not tell it.
var inheritsManyFiles = sync.OnceValue(func() bool {
	out, _ := exec.Command(prlimit, "--nofile", "--noheadings", "--output=SOFT").Output() // without prlimit nothing can be done
	limit, _ := strconv.Atoi(string(bytes.TrimSpace(out)))
	return limit > manyFiles
})

// withFewFiles has a command run under a low limit on open files. Firecracker makes its table of
// descriptors as large as the limit allows, which under systemd or Docker can be 8 MiB for each VM.
func withFewFiles(args []string) []string {
	if !inheritsManyFiles() {
		return args
	}
	return append([]string{prlimit, "--nofile=" + strconv.Itoa(fewFiles), "--"}, args...)
}
