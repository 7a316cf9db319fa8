package bench

import (
	"bytes"
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"sync/atomic"
	"time"

	"github.com/valyala/fasthttp"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/internal/e2b"
)

// clusterJob is a turn of the client, which is a process of its own so that its CPU time can be told from the nodes'.
type clusterJob struct {
	URL, Key, Method string
	// Names are the templates to POST a create of, or the sandboxes to GET.
	Names       []string
	Connections int
}

type clusterTally struct {
	Count           int
	Took, ClientCPU time.Duration
	Latencies       []time.Duration
}

func (r *clusterRig) load(row string, to *e2b.Client, method string, names []string) error {
	var job, complaint bytes.Buffer
	if err := gob.NewEncoder(&job).Encode(clusterJob{to.URL, to.Key, method, names, r.Connections}); err != nil {
		return err
	}
	cmd := exec.CommandContext(r.ctx, r.Program, r.Client...)
	cmd.Stdin, cmd.Stderr = &job, &complaint
	return r.measure(row, func() (t clusterTally, err error) {
		out, err := cmd.Output()
		if err != nil {
			return t, fmt.Errorf("the client: %w: %s", err, bytes.TrimSpace(complaint.Bytes()))
		}
		err = gob.NewDecoder(bytes.NewReader(out)).Decode(&t)
		return t, err
	})
}

// ClusterClient is the whole of the client's process.
func ClusterClient(ctx context.Context, in io.Reader, out io.Writer) error {
	var job clusterJob
	if err := gob.NewDecoder(in).Decode(&job); err != nil {
		return err
	}
	client := &fasthttp.HostClient{Addr: strings.TrimPrefix(job.URL, "http://"), MaxConns: job.Connections, MaxIdemponentCallAttempts: 1, ReadTimeout: clusterPatience}
	before := ownCPU()
	t, err := atOnce(ctx, job.Connections, len(job.Names), func(i int) error { return job.request(client, job.Names[i]) })
	if err != nil {
		return err
	}
	t.ClientCPU = ownCPU() - before
	return gob.NewEncoder(out).Encode(t)
}

func (j clusterJob) request(client *fasthttp.HostClient, name string) error {
	req, resp := fasthttp.AcquireRequest(), fasthttp.AcquireResponse()
	defer fasthttp.ReleaseRequest(req)
	defer fasthttp.ReleaseResponse(resp)
	path, status := "/sandboxes/"+name, http.StatusOK
	if j.Method == http.MethodPost {
		path, status = "/v2/sandboxes", http.StatusCreated
		req.Header.SetContentType("application/json")
		req.SetBodyString(`{"templateID":"` + name + `","timeout":300,"metadata":{},"envVars":{}}`)
	}
	req.SetRequestURI(j.URL + path)
	req.Header.SetMethod(j.Method)
	req.Header.Set("X-API-Key", j.Key)
	err := client.Do(req, resp)
	if err == nil && (resp.StatusCode() != status || !bytes.Contains(resp.Body(), []byte(`"`+name+`"`))) {
		return fmt.Errorf("%s %s gave %d: %.300s", j.Method, path, resp.StatusCode(), resp.Body())
	}
	return err
}

// atOnce times count calls, which are made by so many workers, until one fails.
func atOnce(ctx context.Context, workers, count int, call func(i int) error) (clusterTally, error) {
	t, start := clusterTally{Count: count, Latencies: make([]time.Duration, count)}, time.Now()
	group, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for range workers {
		group.Go(func() error {
			for i := int(next.Add(1)) - 1; i < count && ctx.Err() == nil; i = int(next.Add(1)) - 1 {
				began := time.Now()
				if err := call(i); err != nil {
					return err
				}
				t.Latencies[i] = time.Since(began)
			}
			return ctx.Err()
		})
	}
	err := group.Wait()
	t.Took = time.Since(start)
	return t, err
}

func ownCPU() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // fails only on a bad pointer
	return time.Duration(t.Nano())
}
