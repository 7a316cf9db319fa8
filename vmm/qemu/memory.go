package qemu

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/vmm/jail"
)

const pageSize = 4096

// Bits of a /proc/PID/pagemap entry.
const (
	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageOfFile  = 1 << 61
)

// mapping is the guest's memory in QEMU's address space.
type mapping struct {
	pid     int
	address int64
	size    int64
}

// span is a range of the guest's memory file.
type span struct{ offset, length int64 }

func findMapping(pid int, size int64) (*mapping, error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(maps)) {
		if fields := strings.Fields(line); len(fields) < 6 || fields[5] != jail.Memory {
			continue
		}
		var start, end, offset int64
		if _, err := fmt.Sscanf(line, "%x-%x rw-p %x", &start, &end, &offset); err == nil && offset == 0 && end-start == size {
			return &mapping{pid, start, size}, nil
		}
	}
	return nil, fmt.Errorf("QEMU has no private mapping of its %d-byte memory file", size)
}

func (m *mapping) all() ([]span, error) { return []span{{0, m.size}}, nil }

// changed finds the pages that the guest has written since QEMU started.
func (m *mapping) changed() ([]span, error) {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", m.pid))
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	var spans []span
	buf := make([]byte, 256<<10)
	for offset := int64(0); offset < m.size; {
		entries := buf[:min(int64(len(buf)), (m.size-offset)/pageSize*8)]
		if _, err := pagemap.ReadAt(entries, (m.address+offset)/pageSize*8); err != nil {
			return nil, fmt.Errorf("read QEMU's page map: %w", err)
		}
		for ; len(entries) > 0; entries, offset = entries[8:], offset+pageSize {
			entry := binary.LittleEndian.Uint64(entries)
			if entry&pageSwapped == 0 && entry&(pagePresent|pageOfFile) != pagePresent {
				continue
			}
			if last := len(spans) - 1; last >= 0 && spans[last].offset+spans[last].length == offset {
				spans[last].length += pageSize
			} else {
				spans = append(spans, span{offset, pageSize})
			}
		}
	}
	return spans, nil
}

// copyTo makes f a sparse file that holds spans.
func (m *mapping) copyTo(ctx context.Context, f *os.File, spans []span) error {
	if err := f.Truncate(m.size); err != nil {
		return err
	}
	buf := make([]byte, 256<<10)
	for _, s := range spans {
		for at, end := s.offset, s.offset+s.length; at < end; {
			n, err := m.read(buf[:min(int64(len(buf)), end-at)], at)
			if err != nil {
				return fmt.Errorf("read guest memory at %#x: %w", at, err)
			}
			if _, err := f.WriteAt(buf[:n], at); err != nil {
				return err
			}
			if err := ctx.Err(); err != nil {
				return err
			}
			at += int64(n)
		}
	}
	return nil
}

func (m *mapping) read(p []byte, offset int64) (int, error) {
	local := []unix.Iovec{{Base: &p[0], Len: uint64(len(p))}}
	remote := []unix.RemoteIovec{{Base: uintptr(m.address + offset), Len: len(p)}}
	return unix.ProcessVMReadv(m.pid, local, remote, 0)
}
