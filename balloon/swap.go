package balloon

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Swap is a kind of swap that idle guests may be paged out to.
type Swap string

// The kinds, least first.
const (
	SwapNone       Swap = "none"
	SwapCompressed Swap = "compressed" // zram, or any with zswap before it
	SwapAny        Swap = "any"
)

// A call pages out at most so much, since the VMM cannot change its mappings meanwhile.
const (
	batchBytes  = 32 << 20
	batchRanges = 256
)

// HostSwap says where the kernel would put the next page: SwapAny stands for a plain
// disk. root is put before the paths in /proc and /sys.
func HostSwap(root string) Swap {
	fs, err := procfs.NewFS(filepath.Join("/", root, "proc"))
	if err != nil {
		return SwapNone
	}
	areas, _ := fs.Swaps() // a kernel without swap has no such file
	kind, priority := SwapNone, 0
	for _, area := range areas {
		if area.Used >= area.Size-area.Size/10 || kind != SwapNone && area.Priority < priority {
			continue
		}
		if !strings.HasPrefix(filepath.Base(area.Filename), "zram") {
			kind = SwapAny
		} else if kind == SwapNone || area.Priority > priority { // equals take turns
			kind = SwapCompressed
		}
		priority = area.Priority
	}
	if on, _ := os.ReadFile(filepath.Join("/", root, "sys/module/zswap/parameters/enabled")); kind == SwapAny && bytes.HasPrefix(on, []byte("Y")) {
		return SwapCompressed
	}
	return kind
}

func (s Swap) allows(host Swap) bool { return host != SwapNone && (s == SwapAny || s == host) }

// remoteRange is a struct iovec in another process.
type remoteRange struct{ start, length uintptr }

// pageOut leaves alone the pages that the VMM shares with another process: the kernel skips those.
func (linux) pageOut(ctx context.Context, g Guest, to Swap) error {
	if !to.allows(HostSwap("")) {
		return nil
	}
	pidfd, err := unix.PidfdOpen(g.PID(), 0)
	if err != nil {
		return os.NewSyscallError("pidfd_open", err)
	}
	defer unix.Close(pidfd)
	p, err := procfs.NewProc(g.PID())
	if err != nil {
		return err
	}
	maps, err := p.ProcMaps()
	if err != nil {
		return err
	}
	for _, batch := range batches(maps) {
		select {
		case <-g.Done(): // and the pid may be another's
			return nil
		case <-ctx.Done():
			return ctx.Err()
		default:
		}
		if !to.allows(HostSwap("")) { // it has filled up
			return nil
		}
		// The kernel only reads batch, and the conversion in the call keeps it alive.
		_, _, errno := unix.Syscall6(unix.SYS_PROCESS_MADVISE, uintptr(pidfd), uintptr(unsafe.Pointer(&batch[0])), uintptr(len(batch)), unix.MADV_PAGEOUT, 0, 0)
		if errno != 0 && !errors.Is(errno, unix.ENOMEM) { // which means that a range has been unmapped
			return fmt.Errorf("page a guest out: %w", errno)
		}
	}
	return nil
}

// batches covers the mappings that can hold private pages.
func batches(maps []*procfs.ProcMap) (all [][]remoteRange) {
	var room uintptr
	for _, m := range maps {
		for at := m.StartAddr; m.Perms.Private && m.Perms.Write && at < m.EndAddr; {
			if room == 0 || len(all[len(all)-1]) == batchRanges {
				all, room = append(all, nil), batchBytes
			}
			n := min(room, m.EndAddr-at)
			all[len(all)-1] = append(all[len(all)-1], remoteRange{at, n})
			at, room = at+n, room-n
		}
	}
	return all
}
