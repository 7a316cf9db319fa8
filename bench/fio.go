package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// workload is what fio does to a device.
type workload struct {
	name, pattern string
	block, depth  int
	before        string // a shell command that precedes each turn
}

const (
	// Without this, one device's writeback would fall in another's turn.
	writeBack = "sync -f ."
	dropPages = writeBack + " && for f in cache/* buffered; do dd if=$f iflag=nocache count=0 || exit; done"
)

// Each would disturb those before it, by emptying the page cache or filling the writable layer.
var workloads = []workload{
	{"4 KiB random read, depth 1", "randread", 4 << 10, 1, ""},
	{"4 KiB random read, depth 32", "randread", 4 << 10, 32, ""},
	{"1 MiB sequential read", "read", 1 << 20, 1, ""},
	{"4 KiB random read, depth 1, dropped", "randread", 4 << 10, 1, dropPages},
	{"4 KiB random write, depth 1", "randwrite", 4 << 10, 1, writeBack},
	{"4 KiB random write, depth 32", "randwrite", 4 << 10, 32, writeBack},
}

// run gives each of turns, a device's path, one turn of the given length, in that
// order. It returns the requests that each finished in a second.
func (w workload) run(ctx context.Context, dir string, turns []string, length time.Duration) ([]float64, error) {
	args := []string{
		"--output-format=json", "--ioengine=libaio", "--direct=1", "--time_based", "--stonewall", "--thread",
		"--gtod_reduce=1", "--disk_util=0", "--norandommap", "--randrepeat=0", "--allow_file_create=0", "--rw=" + w.pattern,
		// Dropping a device's cache would not reach its file, so it would only take time.
		"--invalidate=0",
		fmt.Sprint("--bs=", w.block), fmt.Sprint("--iodepth=", w.depth), fmt.Sprintf("--runtime=%dms", length.Milliseconds()),
	}
	if w.before != "" {
		args = append(args, "--exec_prerun="+w.before)
	}
	for _, path := range turns {
		args = append(args, "--name=turn", "--filename="+path)
	}
	cmd := exec.CommandContext(ctx, "fio", append([]string{"--output=fio.json"}, args...)...)
	cmd.Dir = dir
	if _, err := output(cmd); err != nil {
		return nil, err
	}
	text, err := os.ReadFile(filepath.Join(dir, "fio.json"))
	if err != nil {
		return nil, err
	}
	return parseFio(text, len(turns))
}

// parseFio skips the notes that fio puts before its JSON.
func parseFio(text []byte, jobs int) ([]float64, error) {
	var result struct {
		Jobs []struct {
			Error       int
			Read, Write struct{ IOPS float64 }
		}
	}
	if err := json.Unmarshal(text[max(bytes.IndexByte(text, '{'), 0):], &result); err != nil {
		return nil, fmt.Errorf("read fio's report: %w", err)
	}
	if len(result.Jobs) != jobs {
		return nil, fmt.Errorf("fio reported %d jobs of %d", len(result.Jobs), jobs)
	}
	rates := make([]float64, jobs)
	for i, job := range result.Jobs {
		if rates[i] = job.Read.IOPS + job.Write.IOPS; job.Error != 0 || rates[i] == 0 {
			return nil, fmt.Errorf("fio's job %d ended with error %d at %.0f requests a second", i, job.Error, rates[i])
		}
	}
	return rates, nil
}

// output runs cmd and returns what it printed. An error includes its complaints.
func output(cmd *exec.Cmd) (string, error) {
	var complaints strings.Builder
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", cmd.Args[0], err, strings.TrimSpace(complaints.String()))
	}
	return strings.TrimSpace(string(out)), nil
}
