package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/internal/undo"
	"agentenv/repo"
	"agentenv/repo/cache"
	"agentenv/storage"
	"agentenv/ublk"
)

const (
	deviceBytes  = 64 << 20
	deviceLayers = 32
)

// DeviceReport sets a sandbox's disk beside two loop devices with the same contents.
type DeviceReport struct {
	Bytes  int64 `json:"bytes"`
	Layers int   `json:"layers"`
	// Filesystem holds the files of all three.
	Filesystem string      `json:"filesystem"`
	Rows       []DeviceRow `json:"rows"`
}

// DeviceRow is one of fio's workloads. Rates are medians, in requests a second.
type DeviceRow struct {
	Workload     string  `json:"workload"`
	Ublk         float64 `json:"ublk"`
	DirectLoop   float64 `json:"directLoop"`
	BufferedLoop float64 `json:"bufferedLoop"`
}

func (d DeviceReport) print(table io.Writer, load StorageLoad) {
	fmt.Fprintf(table, "\nDevice: fio with O_DIRECT on %d MiB, median of %d turns of %v. All files are on %s.\n", d.Bytes>>20, load.Turns, load.Turn, d.Filesystem)
	fmt.Fprintf(table, "ublk has %d layers in the node's cache under a writable one; each loop has a flat file.\n", d.Layers)
	fmt.Fprintln(table, "The direct loop always goes to the disk. The others go through the page cache, which \"dropped\" empties before each turn.")
	fmt.Fprintln(table, "requests a second\tublk\tdirect loop\tratio\tbuffered loop\tratio")
	for _, r := range d.Rows {
		fmt.Fprintf(table, "%s\t%.0f\t%.0f\t%.2f\t%.0f\t%.2f\n", r.Workload, r.Ublk, r.DirectLoop, r.Ublk/r.DirectLoop, r.BufferedLoop, r.Ublk/r.BufferedLoop)
	}
}

func (*storageRun) deviceLacks() error {
	control, err := ublk.Open(1) // it makes no device, so any owner will do
	if err != nil {
		return err
	}
	if err := control.Close(); err != nil {
		return err
	}
	for _, need := range [][2]string{{"fio", "fio"}, {"losetup", "mount"}, {"findmnt", "util-linux"}} {
		if _, err := exec.LookPath(need[0]); err != nil {
			return fmt.Errorf("%s is missing: install the package %s", need[0], need[1])
		}
	}
	return nil
}

func (r *storageRun) device(ctx context.Context, dir string) (err error) {
	var release undo.Stack
	defer func() { err = errors.Join(err, release.Run()) }()
	report := &DeviceReport{Bytes: deviceBytes, Layers: deviceLayers}
	if report.Filesystem, err = output(exec.Command("findmnt", "--noheadings", "--first-only", "--output=FSTYPE", "--target", dir)); err != nil {
		return err
	}
	r.sayf("device: making the disks")
	devices, err := r.makeDevices(ctx, dir, &release)
	if err != nil {
		return err
	}
	for _, w := range workloads {
		r.sayf("device: %s", w.name)
		rates, err := w.run(ctx, dir, slices.Repeat(devices, 1+r.Turns), r.Turn)
		if err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
		rate := func(device int) float64 {
			var own []float64
			for round := range slices.Chunk(rates[len(devices):], len(devices)) { // the first only warms up
				own = append(own, round[device])
			}
			return median(own)
		}
		report.Rows = append(report.Rows, DeviceRow{w.name, rate(0), rate(1), rate(2)})
	}
	r.report.Device = report
	return nil
}

// makeDevices returns the paths of a DeviceRow's devices, each of which has been read once.
func (r *storageRun) makeDevices(ctx context.Context, dir string, release *undo.Stack) (paths []string, err error) {
	data, noise := make([]byte, deviceBytes), rand.NewChaCha8([32]byte{})
	for part := range slices.Chunk(data, 1024) {
		_, _ = noise.Read(part[:512]) // never fails; the zeros give lz4 something to do
	}
	paths = make([]string, 3)
	if paths[0], err = r.attachUblk(ctx, data, dir, release); err != nil {
		return nil, err
	}
	if paths[1], err = attachLoop(data, filepath.Join(dir, "direct"), true, release); err != nil {
		return nil, err
	}
	if paths[2], err = attachLoop(data, filepath.Join(dir, "buffered"), false, release); err != nil {
		return nil, err
	}
	for _, path := range paths {
		if err := checkDevice(path, data); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

// attachUblk has a storage process commit data, and serve it as it would to a sandbox.
func (r *storageRun) attachUblk(ctx context.Context, data []byte, dir string, release *undo.Stack) (path string, err error) {
	dirs := storage.Dirs(dir)
	client, err := storage.Start(ctx, storage.Config{
		Dirs: dirs, Repo: repo.Config{Dir: dirs.Repo(), Owner: "bench"}, Cache: cache.Config{Limit: 4 * deviceBytes},
		Frontend: storage.FrontendUblk, StagingBytes: 1 << 20, Command: r.StorageCommand,
	})
	if err != nil {
		return "", err
	}
	release.Push(client.Close)
	disk, err := importStriped(client, data, filepath.Join(dir, "image"))
	if err != nil {
		return "", err
	}
	empty := storage.Stack{Size: 4096}
	attached, err := client.NewAttachment("bench", disk.Size)
	if err != nil {
		return "", err
	}
	release.Push(attached.Close)
	err = attached.Attach(storage.AttachArgs{Disk: disk, Tools: empty, Memory: empty})
	return attached.Disk, err
}

// importStriped deals data out to layers at random, in pieces of 4 to 128 KiB.
func importStriped(client *storage.Client, data []byte, scratch string) (storage.Stack, error) {
	var pieces [deviceLayers][][2]int
	rng := rand.New(rand.NewPCG(1, 2))
	for off, end := 0, 0; off < len(data); off = end {
		end = min(off+4096*(1+rng.IntN(32)), len(data))
		owner := rng.IntN(deviceLayers)
		pieces[owner] = append(pieces[owner], [2]int{off, end})
	}
	stack := storage.Stack{Size: int64(len(data))}
	for i, own := range pieces {
		f, err := os.Create(scratch)
		if err != nil {
			return stack, err
		}
		err = f.Truncate(stack.Size)
		for _, p := range own {
			if err == nil {
				_, err = f.WriteAt(data[p[0]:p[1]], int64(p[0]))
			}
		}
		l := storage.Layer{Name: fmt.Sprint("layer", i)}
		if err == nil {
			l.Stored, err = client.Import(l.Name, scratch)
		}
		if err := errors.Join(err, f.Close(), os.Remove(scratch)); err != nil {
			return stack, err
		}
		stack.Layers = append(stack.Layers, l)
	}
	return stack, nil
}

// attachLoop writes data to a file with no holes, and makes a loop device of it.
func attachLoop(data []byte, file string, direct bool, release *undo.Stack) (path string, err error) {
	f, err := os.Create(file)
	if err != nil {
		return "", err
	}
	_, err = f.Write(data)
	if err := errors.Join(err, f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close()); err != nil {
		return "", err
	}
	mode, want := "off", "0"
	if direct {
		mode, want = "on", "1"
	}
	if path, err = output(exec.Command("losetup", "--find", "--show", "--sector-size=4096", "--direct-io="+mode, file)); err != nil {
		return "", err
	}
	release.Push(func() error {
		_, err := output(exec.Command("losetup", "--detach", path))
		return err
	})
	// The kernel falls back to the page cache without a word.
	got, err := os.ReadFile(filepath.Join("/sys/block", filepath.Base(path), "loop/dio"))
	if err == nil && strings.TrimSpace(string(got)) != want {
		err = fmt.Errorf("the kernel did not turn direct I/O %s for a loop device on %s: use a filesystem on a block device", mode, file)
	}
	return path, err
}

func checkDevice(path string, want []byte) error {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	got, err := unix.Mmap(-1, 0, 1<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON) // so that it is aligned
	if err != nil {
		return err
	}
	for off := 0; off < len(want) && err == nil; off += len(got) {
		if _, err = f.ReadAt(got, int64(off)); err == nil && !bytes.HasPrefix(want[off:], got) {
			err = fmt.Errorf("%s has the wrong bytes in the MiB at %d", path, off)
		}
	}
	return errors.Join(err, unix.Munmap(got))
}
