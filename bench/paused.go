package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/internal/e2b"
	"agentenv/repo"
	"agentenv/storage"
	"agentenv/vmm"
)

// PausedLoad is how much RunPaused does.
type PausedLoad struct {
	// Sandboxes is how many the fullest server has. The others have a tenth and a hundredth as many.
	Sandboxes int `json:"sandboxes"`
	Rounds    int `json:"rounds"`
}

// DefaultPausedLoad has the size that the targets are stated for.
func DefaultPausedLoad() PausedLoad { return PausedLoad{Sandboxes: 10_000, Rounds: 7} }

// Check refuses a load that cannot be run.
func (l PausedLoad) Check() error {
	switch {
	case l.Sandboxes < 100 || l.Sandboxes > 50_000: // ext4 gives a file 65,000 names
		return fmt.Errorf("sandboxes must be from 100 to 50000, not %d", l.Sandboxes)
	case l.Rounds < 1 || l.Rounds > 100:
		return fmt.Errorf("rounds must be from 1 to 100, not %d", l.Rounds)
	}
	return nil
}

func (l PausedLoad) counts() []int { return []int{l.Sandboxes / 100, l.Sandboxes / 10, l.Sandboxes} }

// pageSize is one that every server can fill.
func (l PausedLoad) pageSize() int { return min(100, l.Sandboxes/100) }

// PausedConfig is how to start servers, and where.
type PausedConfig struct {
	PausedLoad
	Start    func(context.Context, Node) (*Server, error)
	Guest    vmm.Shape
	Dir      string
	Progress io.Writer
}

// What is timed of each server.
const (
	rowStart      = "start"
	rowLoading    = "loading"
	floorLoading  = "reading the files"
	rowFirstPage  = "first page"
	rowMiddlePage = "middle page"
	floorPage     = "a bare page"
)

// pagesInTurn is how many times a turn asks for each page.
const pagesInTurn = 100

// RunPaused times starts and lists on servers that differ only in how many paused sandboxes they have. They take turns.
func RunPaused(ctx context.Context, cfg PausedConfig) (PausedReport, error) {
	host, err := cfg.stockHomes(ctx)
	if err != nil {
		return PausedReport{}, err
	}
	times := map[int]samples{}
	for _, count := range cfg.counts() {
		times[count] = samples{}
	}
	for round := range cfg.Rounds + 1 {
		fmt.Fprintf(cfg.Progress, "round %d of %d\n", round, cfg.Rounds)
		for _, count := range cfg.counts() {
			if err := cfg.turn(ctx, count, times[count]); err != nil {
				return PausedReport{}, fmt.Errorf("with %d paused sandboxes: %w", count, err)
			}
			if round == 0 { // which fills the caches
				clear(times[count])
			}
		}
	}
	fmt.Fprintln(cfg.Progress, "resuming the newest")
	if err := cfg.withServer(ctx, cfg.Sandboxes, func(s *Server) error { return resumeNewest(ctx, s.Client) }); err != nil {
		return PausedReport{}, err
	}
	return newPausedReport(cfg, host, times), nil
}

func (cfg PausedConfig) home(count int) storage.Dirs {
	return storage.Dirs(filepath.Join(cfg.Dir, strconv.Itoa(count)))
}

func (cfg PausedConfig) withServer(ctx context.Context, count int, use func(*Server) error) error {
	s, err := cfg.Start(ctx, Node{Dirs: cfg.home(count)})
	if err != nil {
		return err
	}
	return errors.Join(use(s), s.Stop())
}

func (cfg PausedConfig) turn(ctx context.Context, count int, times samples) error {
	if err := times.time(floorLoading, func() error { return readState(cfg.home(count)) }); err != nil {
		return err
	}
	debug.FreeOSMemory() // as a new process has none of the last server's
	start := time.Now()
	return cfg.withServer(ctx, count, func(s *Server) error {
		times.add(rowStart, time.Since(start))
		times.add(rowLoading, s.Loading)
		// A start begins a collection, which this waits behind.
		if err := s.Client.Call(ctx, http.MethodPost, "/storage/gc", nil, nil); err != nil {
			return err
		}
		s.Quiesce()
		return cfg.timePages(ctx, s.Client, count, times)
	})
}

// readState reads the files that a start must, and parses none.
func readState(home storage.Dirs) error {
	paths := []string{filepath.Join(string(home), recordsFile)}
	for _, kind := range []repo.Kind{repo.Manifests, repo.Pins} {
		dir := filepath.Join(home.Repo(), string(kind))
		entries, err := os.ReadDir(dir)
		if err != nil {
			return err
		}
		for _, e := range entries {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	for _, path := range paths {
		if _, err := os.ReadFile(path); err != nil {
			return err
		}
	}
	return nil
}

func (cfg PausedConfig) timePages(ctx context.Context, client *e2b.Client, count int, times samples) error {
	pages, first, err := cfg.walkPages(ctx, client, count)
	if err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	bare := fasthttp.Server{Handler: func(c *fasthttp.RequestCtx) { c.Response.SetBodyRaw(first) }}
	go func() { _ = bare.Serve(listener) }() // its failure shows in the requests
	defer func() { _ = bare.Shutdown() }()
	urls := map[string]string{rowFirstPage: pages[0], rowMiddlePage: pages[len(pages)/2], floorPage: "http://" + listener.Addr().String()}
	for range pagesInTurn {
		for row, url := range urls {
			if err := times.time(row, func() error {
				_, _, err := getPage(ctx, client, url)
				return err
			}); err != nil {
				return err
			}
		}
	}
	return nil
}

// walkPages returns each page's URL and the first one's body, if they list count paused sandboxes once each.
func (cfg PausedConfig) walkPages(ctx context.Context, client *e2b.Client, count int) (urls []string, first []byte, err error) {
	paused, listed := map[string]bool{}, 0
	for token := ""; len(urls) == 0 || token != "" && listed <= count; {
		urls = append(urls, fmt.Sprintf("%s/v2/sandboxes?limit=%d&nextToken=%s", client.URL, cfg.pageSize(), token))
		var body []byte
		var page []struct{ SandboxID, State string }
		if body, token, err = getPage(ctx, client, urls[len(urls)-1]); err == nil {
			err = json.Unmarshal(body, &page)
		}
		if err != nil {
			return nil, nil, err
		}
		if first == nil {
			first = body
		}
		for _, sandbox := range page {
			if listed++; sandbox.State == "paused" {
				paused[sandbox.SandboxID] = true
			}
		}
	}
	if listed != count || len(paused) != count {
		return nil, nil, fmt.Errorf("the pages have %d entries, for %d paused sandboxes", listed, len(paused))
	}
	return urls, first, nil
}

func getPage(ctx context.Context, client *e2b.Client, url string) (body []byte, nextToken string, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, "", err
	}
	req.Header.Set("X-API-Key", client.Key)
	resp, err := client.HTTP.Do(req)
	if err != nil {
		return nil, "", err
	}
	defer resp.Body.Close()
	if body, err = io.ReadAll(resp.Body); err == nil && resp.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", resp.Status, body)
	}
	return body, resp.Header.Get("X-Next-Token"), err
}
