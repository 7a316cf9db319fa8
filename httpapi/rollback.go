package httpapi

import (
	"context"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/sandbox"
	"agentenv/snapshot"
	"agentenv/vmm"
)

func (s *server) rollback(c *fasthttp.RequestCtx) error {
	var r struct {
		memoryRequest
		SnapshotID string `json:"snapshotID"`
		Timeout    *int64 `json:"timeout"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	if r.SnapshotID == "" {
		return invalid("snapshotID is required")
	}
	var timeout *time.Duration
	if r.Timeout != nil {
		given, err := seconds("timeout", r.Timeout, 0)
		if err != nil {
			return err
		}
		timeout = &given
	}
	info, err := s.Sandboxes.Get(pathID(c))
	if err != nil && info.State != sandbox.Lost {
		return err
	}
	ref, err := parseExisting(r.SnapshotID)
	if err != nil {
		return err
	}
	ctx, stop := WhileWanted(s.stopping, c)
	defer stop()
	entry, snap, err := s.Builds.Resolve(ctx, ref)
	if err != nil {
		return err
	}
	defer snap.Release()
	fitted, err := s.fit(ctx, snap, r.part(), info.Shape)
	if err != nil {
		return err
	}
	defer fitted.Release()
	// Even with a key it ends with ctx: a caller that has given up may be using the sandbox again.
	if info, err = s.Sandboxes.Rollback(ctx, info.ID, fitted, entry.Lineage(), timeout); err != nil {
		return err
	}
	return reply(c, fasthttp.StatusOK, s.sandboxView(c, info))
}

// fit holds that part of snap for a sandbox of this shape. It drops no process unasked.
func (s *server) fit(ctx context.Context, snap *snapshot.Snapshot, part sandbox.Part, shape vmm.Shape) (*snapshot.Snapshot, error) {
	switch {
	case snap.Shape == shape && (part == sandbox.Whole || snap.DiskOnly()):
		return snap.Hold(), nil
	case part == sandbox.Whole && !snap.DiskOnly():
		return nil, invalid("a sandbox keeps its shape, cpuCount %d and memoryMB %d, and the snapshot has %d and %d: only its disk fits, with memory: false",
			shape.CPUs, shape.MemoryMB, snap.CPUs, snap.MemoryMB)
	}
	return s.diskAs(ctx, snap, shape)
}
