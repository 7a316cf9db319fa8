package machine

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"time"

	"agentenv/envd/api"
)

// reportTimeout is more than a guest of any size takes to report its free memory.
const reportTimeout = time.Minute

// Settle waits for the guest to report its free memory, which each restore of a snapshot would
// otherwise do again. That costs only time, so a guest that does not settle is captured as it is.
func (m *Machine) Settle(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	if err := m.control(ctx, api.RouteSettle, nil); err != nil {
		slog.Debug("a guest did not settle", "vm", m.id, "error", err)
	}
}

// Reclaim asks the guest for the memory that it can spare. It may be called at any time: it takes
// no lock and makes no call to the VMM, and a snapshot taken meanwhile finishes the work by itself.
func (m *Machine) Reclaim(ctx context.Context) (done api.Reclaimed, err error) {
	ranges, err := m.vm.SpareRanges()
	if err != nil {
		return done, err
	}
	body, err := json.Marshal(api.Reclaim{Ranges: ranges})
	if err != nil {
		return done, err
	}
	request := fmt.Sprintf("POST %s HTTP/1.1\r\nHost: envd\r\n%s: 1\r\nContent-Length: %d\r\n\r\n%s", api.RouteReclaim, api.ControlHeader, len(body), body)
	err = m.ask(ctx, request, maxReply, func(d *json.Decoder) error { return d.Decode(&done) })
	return done, err
}

// MemoryFile is the same for all machines that share their clean pages.
func (m *Machine) MemoryFile() string { return m.disk.Memory }

// TrimDisk is storage.Attachment's.
func (m *Machine) TrimDisk() error { return m.disk.TrimDisk() }

// TrimMemory is storage.Attachment's.
func (m *Machine) TrimMemory(worked bool) error { return m.disk.TrimMemory(worked) }
