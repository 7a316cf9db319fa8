package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/cluster/etcdtest"
	"agentenv/cluster/simnode"
	"agentenv/internal/e2b"
	"agentenv/internal/ident"
	"agentenv/internal/trust"
	"agentenv/internal/undo"
	"agentenv/vmm"
)

// The processes whose costs are told apart. The simulated nodes are in this one, and share one connection to etcd.
const (
	partClient    = "client"
	partGateway   = "gateway"
	partScheduler = "scheduler"
	partNodes     = "nodes"
	partEtcd      = "etcd"
)

// clusterPatience bounds each wait for the cluster to settle.
const clusterPatience = 2 * time.Minute

type clusterRig struct {
	ClusterConfig
	ctx     context.Context
	cleanup undo.Stack
	report  ClusterReport

	pids                                  map[string]int
	etcd, scheduler, gateway, floorClient *e2b.Client
	nodes                                 []*simnode.Node
	// floor is in no cluster, and speaks plain HTTP as the gateway does.
	floor *simnode.Node
}

func simulatedNeeds() vmm.Needs { return vmm.Needs{VMM: "simulated", Version: "1", CPU: vmm.HostCPU()} }

func (r *clusterRig) start() error {
	text, secretFile := ident.Secret(), filepath.Join(r.Dir, "secret")
	secret, err := trust.New(text)
	if err = errors.Join(err, os.WriteFile(secretFile, []byte(text), 0o600)); err != nil {
		return err
	}
	etcd, err := etcdtest.Start(r.Dir)
	if err != nil {
		return err
	}
	r.cleanup.Do(etcd.Kill)
	r.pids, r.etcd = map[string]int{partEtcd: etcd.PID(), partNodes: os.Getpid()}, e2b.NewClient(etcd.Endpoint, "")
	members, err := directory.Open(r.ctx, directory.Config{Endpoints: []string{etcd.Endpoint}, Prefix: "/bench", Secret: secret})
	if err != nil {
		return err
	}
	r.cleanup.Do(members.Close)
	settings := []string{"--etcd", etcd.Endpoint, "--etcd-prefix", "/bench", "--cluster-secret-file", secretFile}
	return inTurn(
		func() error { return r.await(members.Ready) },
		func() error { return r.startNodes(members, secret) },
		func() (err error) { r.scheduler, err = r.startPart(partScheduler, secret, settings); return err },
		func() (err error) { r.gateway, err = r.startPart(partGateway, secret, settings); return err },
		func() error { return r.await(r.allReady) },
	)
}

func (r *clusterRig) startNodes(members *directory.Directory, secret *trust.Secret) error {
	needs := simulatedNeeds()
	cfg := simnode.Config{
		Directory: members, Secret: secret, Room: int(math.Ceil(float64(r.Sandboxes) / float64(r.Nodes) / fullness)), CPUs: 64,
		CacheBytes: int64(r.CacheGB) << 30, Abilities: vmm.Abilities{Releases: map[string][]string{needs.VMM: {needs.Version}}, CPU: needs.CPU},
	}
	for i := range r.Nodes {
		cfg.Host = fmt.Sprint("simulated-", i)
		n, err := simnode.Start(cfg)
		if err != nil {
			return err
		}
		r.cleanup.Do(n.Stop)
		r.nodes = append(r.nodes, n)
	}
	_, err := atOnce(r.ctx, r.Connections, r.Nodes, func(i int) error { return r.nodes[i].Join(r.ctx) })
	if err != nil {
		return err
	}
	cfg.Room = r.Sandboxes
	if r.floor, err = simnode.Start(cfg); err != nil {
		return err
	}
	r.cleanup.Do(r.floor.Stop)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err == nil {
		r.floorClient = e2b.NewClient("http://"+l.Addr().String(), secret.OperatorKey())
		go r.floor.Serve(l)
	}
	return err
}

func (r *clusterRig) startPart(part string, secret *trust.Secret, settings []string) (*e2b.Client, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	l.Close() // nothing else in this namespace will listen there
	cmd := exec.Command(r.Program, append([]string{part, "--listen", l.Addr().String()}, settings...)...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "AENV_") })
	process, err := startChild(cmd)
	if err != nil {
		return nil, err
	}
	r.cleanup.Push(process.stop)
	r.pids[part] = cmd.Process.Pid
	client := e2b.NewClient("http://"+l.Addr().String(), secret.OperatorKey())
	return client, r.await(func() error {
		select {
		case <-process.exited: // which the cleanup explains
			return errHopeless
		default:
			return client.Call(r.ctx, http.MethodGet, "/ready", nil, nil)
		}
	})
}

func (r *clusterRig) allReady() error {
	var nodes []cluster.NodeView
	err := r.gateway.Call(r.ctx, http.MethodGet, "/nodes", nil, &nodes)
	if nodes = slices.DeleteFunc(nodes, func(n cluster.NodeView) bool { return n.Status != "ready" }); err == nil && len(nodes) != r.Nodes {
		return fmt.Errorf("only %d nodes are ready", len(nodes))
	}
	return err
}

var errHopeless = errors.New("a process has ended")

func (r *clusterRig) await(check func() error) error {
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		if err := check(); err == nil || errors.Is(err, errHopeless) || r.ctx.Err() != nil || time.Since(start) > clusterPatience {
			return err
		}
	}
}

// sandboxes are what the nodes have, oldest first.
func (r *clusterRig) sandboxes() (all []simnode.Sandbox) {
	for _, n := range r.nodes {
		all = append(all, n.Sandboxes()...)
	}
	slices.SortFunc(all, simnode.Sandbox.Compare)
	return all
}

// metric sums the series that begin with a name.
func (r *clusterRig) metric(of *e2b.Client, name string) (sum float64, err error) {
	text, _, err := getPage(r.ctx, of, of.URL+"/metrics")
	if err != nil {
		return 0, err
	}
	err = fmt.Errorf("%s has no metric %s", of.URL, name)
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); strings.HasPrefix(line, name) {
			var value float64
			value, err = strconv.ParseFloat(fields[len(fields)-1], 64)
			sum += value
		}
	}
	return sum, err
}

// cpu reads each part's own clock, which is exact where /proc counts ticks.
func (r *clusterRig) cpu() (map[string]time.Duration, error) {
	const scheduledTime = 2
	used := map[string]time.Duration{}
	for part, pid := range r.pids {
		var t unix.Timespec
		if err := unix.ClockGettime(int32(^pid<<3|scheduledTime), &t); err != nil {
			return nil, fmt.Errorf("the CPU time of %s: %w", part, err)
		}
		used[part] = time.Duration(t.Nano())
	}
	return used, nil
}

// measure adds some work to a row. If the work does not time itself, all of it counts.
func (r *clusterRig) measure(row string, work func() (clusterTally, error)) error {
	before, errBefore := r.cpu()
	start := time.Now()
	t, err := work()
	if t.Took == 0 {
		t.Took = time.Since(start)
	}
	used, errAfter := r.cpu()
	if err = errors.Join(errBefore, err, errAfter); err != nil {
		return err
	}
	for part := range used {
		used[part] -= before[part]
	}
	if t.ClientCPU > 0 {
		used[partClient] = t.ClientCPU
	}
	r.report.row(row).add(t, used)
	return nil
}

func (r *clusterRig) readMemory() (memory []ClusterMemory, err error) {
	for _, part := range []string{partGateway, partScheduler, partEtcd} {
		process, err := procfs.NewProc(r.pids[part])
		if err != nil {
			return nil, err
		}
		status, errStatus := process.NewStatus()
		files, errFiles := process.FileDescriptorsLen()
		if err := errors.Join(errStatus, errFiles); err != nil {
			return nil, err
		}
		memory = append(memory, ClusterMemory{Part: part, ResidentBytes: status.VmRSS, PeakBytes: status.VmHWM, Descriptors: files})
	}
	return memory, nil
}
