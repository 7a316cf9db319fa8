package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"agentenv/internal/e2b"
	"agentenv/layer"
	"agentenv/repo"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/template"
)

const (
	// earlyRound is the one that the last is set against.
	earlyRound = 10
	// around is how many rounds a median is taken over.
	around = 9
)

// ChurnReport is what becomes of a sandbox that keeps overwriting one file, pausing and resuming.
type ChurnReport struct {
	// Bytes in the repository beyond the template's: the most that was seen, unfinished
	// writes included, then after the last pause, and then after the kill.
	PeakBytes int64 `json:"peakBytes"`
	LastBytes int64 `json:"lastBytes"`
	LeftBytes int64 `json:"leftBytes"`
	// CompactedBytes is the last pause with all of its own layers merged, and its VMM state.
	CompactedBytes int64 `json:"compactedBytes"`

	// The most layers that any capture had, the template's included.
	DiskDepth   int `json:"diskDepth"`
	MemoryDepth int `json:"memoryDepth"`

	RoundsMs []float64 `json:"roundsMs"`
}

// medianAround is that of the rounds nearest to one, counted from 1.
func (c ChurnReport) medianAround(round int) float64 {
	from := max(0, min(round-1-around/2, len(c.RoundsMs)-around))
	return median(c.RoundsMs[from:min(from+around, len(c.RoundsMs))])
}

func (r *storageRun) churn(ctx context.Context, dir string) error {
	node := Node{Dirs: storage.Dirs(dir)}
	r.sayf("timing %d rounds of overwriting %d MiB, pausing and resuming", r.Rounds, r.ChurnMB)
	return r.withServer(ctx, node, func(s *Server) (err error) {
		base, err := s.Layers(ctx, template.Base)
		if err != nil {
			return err
		}
		s.Quiesce()
		watch := &watcher{dirs: node.Dirs, template: base, seen: map[string]bool{}}
		before, err := awaitSteady(ctx, time.Second, watch.stored)
		if err != nil {
			return err
		}
		sandbox, err := s.Client.Create(ctx, map[string]any{"templateID": template.Base, "timeout": lifetime})
		if err != nil {
			return err
		}
		report := new(ChurnReport)
		r.report.Churn = report
		err = watch.during(func() (err error) {
			report.RoundsMs, err = r.timeRounds(ctx, s.Client, sandbox)
			if err == nil {
				s.Quiesce()
				report.LastBytes, err = awaitSteady(ctx, time.Second, watch.stored)
			}
			return err
		})
		if err == nil {
			report.CompactedBytes, err = compactedSize(ctx, s.Repo, watch.latest, base)
		}
		if err := errors.Join(err, s.Client.Call(context.WithoutCancel(ctx), http.MethodDelete, sandbox.Path(), nil, nil)); err != nil {
			return err
		}
		left, err := awaitSteady(ctx, 2*time.Second, watch.stored)
		report.PeakBytes, report.LastBytes, report.LeftBytes = watch.peak-before, report.LastBytes-before, left-before
		report.DiskDepth, report.MemoryDepth = watch.diskDepth, watch.memoryDepth
		return err
	})
}

// timeRounds never waits for a pause to be durable, until it leaves the sandbox paused once more.
func (r *storageRun) timeRounds(ctx context.Context, client *e2b.Client, sandbox e2b.Sandbox) (ms []float64, err error) {
	envd := client.Envd(sandbox)
	overwrite := fmt.Sprintf("dd if=/dev/urandom of=churn bs=1M count=%d iflag=fullblock conv=notrunc,fsync", r.ChurnMB)
	pause := func() error { return client.Call(ctx, http.MethodPost, sandbox.Path()+"/pause", nil, nil) }
	resume := func() error {
		return client.Call(ctx, http.MethodPost, sandbox.Path()+"/connect", map[string]int{"timeout": lifetime}, nil)
	}
	for round := range r.Rounds {
		start := time.Now()
		if err := inTurn(func() error { return run(ctx, envd, overwrite) }, pause, resume); err != nil {
			return nil, fmt.Errorf("round %d: %w", round+1, err)
		}
		ms = append(ms, milliseconds(time.Since(start)))
	}
	return ms, inTurn(pause, func() error { return awaitDurable(ctx, client, sandbox) })
}

// compactedSize packs the merge of the layers that a snapshot has and its template does not.
func compactedSize(ctx context.Context, r *repo.Repo, m snapshot.Manifest, template []storage.Layer) (int64, error) {
	state, err := r.Stat(ctx, repo.States, m.ID)
	if err != nil {
		return 0, err
	}
	total := state.Size
	for _, stack := range []struct {
		names []string
		size  int64
	}{{m.Disk, storage.DiskSize}, {m.Memory, m.MemoryBytes()}} {
		own := slices.DeleteFunc(slices.Clone(stack.names), func(name string) bool { return among(template, name) })
		merged, err := openStack(r, own, stack.size)
		if err != nil {
			return 0, err
		}
		packed, err := repo.Measure(func(w io.Writer) error { return layer.Pack(ctx, w, merged) })
		if err != nil {
			return 0, err
		}
		total += packed.Size
	}
	return total, nil
}

func among(layers []storage.Layer, name string) bool {
	return slices.ContainsFunc(layers, func(l storage.Layer) bool { return l.Name == name })
}
