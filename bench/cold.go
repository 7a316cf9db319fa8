package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"agentenv/repo"
	"agentenv/repo/faulty"
	"agentenv/repo/seaweed"
	"agentenv/storage"
)

// ColdReport is what it takes to create a sandbox and finish its first command.
type ColdReport struct {
	TarBytes int64 `json:"tarBytes"`
	// StoredBytes are those of the template's layers, compressed.
	StoredBytes int64 `json:"storedBytes"`

	// First and Cold are on a restarted server whose cache was deleted. Only First has no trace of its own.
	First Starts `json:"first"`
	Cold  Starts `json:"cold"`
	// Kept is on a restarted server with its cache. Again is on one that has just done the same.
	Kept  Starts `json:"kept"`
	Again Starts `json:"again"`
}

// Starts are those of one kind. Requests and Bytes are the most that any of them asked of the store.
type Starts struct {
	Create   *Timing `json:"create"`
	Total    *Timing `json:"total"` // with the command
	Requests int64   `json:"requests"`
	Bytes    int64   `json:"bytes"`

	creates, totals []time.Duration
}

func (s *Starts) add(create, total time.Duration, traffic faulty.Count) {
	s.creates, s.totals = append(s.creates, create), append(s.totals, total)
	s.Create, s.Total = summarize(s.creates), summarize(s.totals)
	s.Requests, s.Bytes = max(s.Requests, traffic.Requests), max(s.Bytes, traffic.Down)
}

func (r *storageRun) coldLacks() error {
	if r.Root == "" {
		return errors.New("it needs --root FILE, which scripts/packages-root.sh makes")
	}
	if _, err := os.Stat(r.Root); err != nil {
		return err
	}
	if _, err := exec.LookPath(seaweed.Program); err != nil {
		return fmt.Errorf("it needs SeaweedFS: %w", err)
	}
	return nil
}

func (r *storageRun) cold(ctx context.Context, dir string) error {
	store, err := seaweed.Start(ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	proxy, err := faulty.Start(store.URL)
	if err != nil {
		return err
	}
	defer proxy.Close()
	if err := store.Export(); err != nil {
		return err
	}
	oss := repo.OSS{Endpoint: store.URL, Region: seaweed.Region, Bucket: seaweed.Bucket}
	report := new(ColdReport)
	if err := r.publishTemplate(ctx, cmp.Or(r.Keep, filepath.Join(dir, "builder")), oss, report); err != nil {
		return err
	}

	// This server has a base template of its own, so its start reads nothing of the other's.
	oss.Endpoint = proxy.URL
	node := Node{storage.Dirs(filepath.Join(dir, "node")), &oss}
	var cache string
	if err := r.withServer(ctx, node, func(s *Server) error { cache = s.Cache; return nil }); err != nil {
		return err
	}
	proxy.SetLatency(r.Latency)
	restartAndTime := func(kinds ...*Starts) error {
		return r.withServer(ctx, node, func(s *Server) (err error) {
			for i := 0; i < len(kinds) && err == nil; i++ {
				err = r.timeStart(ctx, s, proxy, kinds[i])
			}
			return err
		})
	}
	emptyCache := func() error { return os.RemoveAll(cache) }

	r.sayf("timing the first start, then %d of each kind", r.Starts)
	err = inTurn(emptyCache, func() error { return restartAndTime(&report.First) })
	for i := 0; i < r.Starts && err == nil; i++ {
		err = inTurn(
			emptyCache,
			func() error { return restartAndTime(&report.Cold) },
			func() error { return restartAndTime(&report.Kept, &report.Again) },
		)
	}
	r.report.Cold = report
	return err
}

// timeStart counts all traffic until the store is quiet, so that what is fetched ahead and never read counts too.
func (r *storageRun) timeStart(ctx context.Context, s *Server, proxy *faulty.Proxy, into *Starts) error {
	quiet := func() (faulty.Count, error) {
		s.Quiesce()
		return awaitSteady(ctx, 500*time.Millisecond+2*r.Latency, proxy.Total)
	}
	if _, err := quiet(); err != nil {
		return err
	}
	proxy.Reset()
	start := time.Now()
	sandbox, err := s.Client.Create(ctx, map[string]any{"templateID": coldTemplate, "timeout": lifetime})
	if err != nil {
		return err
	}
	created := time.Since(start)
	err = run(ctx, s.Client.Envd(sandbox), r.Command)
	total := time.Since(start)
	if err := errors.Join(err, s.Client.Call(context.WithoutCancel(ctx), http.MethodDelete, sandbox.Path(), nil, nil)); err != nil {
		return err
	}
	traffic, err := quiet()
	into.add(created, total, traffic)
	return err
}
