package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/ebpf"
	"agentenv/ebpf/steer"
	"agentenv/internal/undo"
	"agentenv/proxy"
	"agentenv/proxy/standin"
	"agentenv/sandbox"
)

// Workload is what a client asks of the server behind a proxy.
type Workload string

// A tunnel is an upgraded connection that carries bytes both ways at once.
const (
	Requests Workload = "requests"
	Download Workload = "download"
	Upload   Workload = "upload"
	Tunnel   Workload = "tunnel"
)

// The contenders that are not peers.
const (
	noProxy  = "no proxy"
	ours     = "aenv"
	ordinary = "aenv, fast path off"
)

const serverPort = 8080

// ProxyLoad is how much RunProxy does.
type ProxyLoad struct {
	Workloads []string      `json:"workloads"`
	Rounds    int           `json:"rounds"`
	Turn      time.Duration `json:"turnNanos"`
	// Connections make requests at once, and Streams carry bulk at once.
	Connections int `json:"connections"`
	Streams     int `json:"streams"`
}

// contender starts a way to the sandbox's server, and returns its address.
type contender struct {
	name  string
	start func(context.Context, *turn) (string, error)
}

// turn is one contender's, with a sandbox and a server of its own, so that none meets another's programs.
type turn struct {
	node     *standin.Node
	sandbox  *standin.Sandbox
	fastPath *steer.Steerer
	teardown undo.Stack
}

func (t *turn) server() netip.AddrPort { return netip.AddrPortFrom(t.sandbox.Slot.Addr(), serverPort) }

// RunProxy measures the proxy beside its peers, in the caller's network
// namespace. end is a command that passes further arguments to ProxyEnd.
func RunProxy(ctx context.Context, load ProxyLoad, end []string, progress io.Writer) (_ *ProxyReport, err error) {
	network, err := ebpf.Open(ebpf.Config{})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, network.Close()) }()
	report := &ProxyReport{Load: load, Peers: map[string]string{}}
	contenders := report.contenders()
	for _, name := range load.Workloads {
		work := Workload(name)
		fmt.Fprintln(progress, "proxies:", work)
		samples := map[string][]proxySample{}
		for round := range load.Rounds {
			for i := range contenders {
				c := contenders[(i+round)%len(contenders)]
				sample, err := load.takeTurn(ctx, network, c, work, end)
				if err != nil {
					return nil, fmt.Errorf("%s, %s: %w", c.name, work, err)
				}
				samples[c.name] = append(samples[c.name], sample)
			}
		}
		report.add(work, contenders, samples)
	}
	return report, nil
}

// contenders notes which peers there are.
func (r *ProxyReport) contenders() []contender {
	all := []contender{
		{noProxy, func(_ context.Context, t *turn) (string, error) { return t.server().String(), nil }},
		{ours, func(_ context.Context, t *turn) (_ string, err error) {
			if t.fastPath, err = steer.Open(""); err != nil {
				return "", err
			}
			t.teardown.Push(t.fastPath.Close)
			return t.startOurs()
		}},
		{ordinary, func(_ context.Context, t *turn) (string, error) { return t.startOurs() }},
	}
	for _, p := range peers {
		path, version, err := p.find()
		if err != nil {
			r.NotRun = append(r.NotRun, NotRun{p.name, err.Error()})
			continue
		}
		r.Peers[p.name] = version
		all = append(all, contender{p.name, func(ctx context.Context, t *turn) (string, error) {
			address, stop, err := p.start(ctx, path, t.server())
			if stop != nil {
				t.teardown.Push(stop)
			}
			return address, err
		}})
	}
	return all
}

func (t *turn) startOurs() (string, error) {
	l, err := proxy.Listen("127.0.0.1:0")
	if err != nil {
		return "", err
	}
	server := proxy.New(proxy.Config{Sandboxes: t.node, API: (*fasthttp.RequestCtx).NotFound, FastPath: t.fastPath})
	go server.Serve(l, nil)
	t.teardown.Do(server.Close)
	t.teardown.Push(l.Close)
	return l.Addr().String(), nil
}

type proxySample struct {
	tally
	steered uint64
}

func (l ProxyLoad) takeTurn(ctx context.Context, network *ebpf.Network, c contender, work Workload, end []string) (sample proxySample, err error) {
	ctx, cancel := context.WithTimeout(ctx, l.Turn+2*time.Minute)
	defer cancel()
	t := &turn{node: standin.NewNode(network)}
	defer func() { err = errors.Join(err, t.teardown.Run()) }()
	if err := t.startServer(end); err != nil {
		return sample, err
	}
	job := clientJob{Host: t.sandbox.Host(serverPort), Token: t.sandbox.TrafficToken, Work: work, Connections: l.Streams, Turn: l.Turn}
	if work == Requests {
		job.Connections = l.Connections
	}
	if job.Address, err = c.start(ctx, t); err != nil {
		return sample, err
	}
	if sample.tally, err = job.runAs(ctx, end); err != nil || t.fastPath == nil {
		return sample, err
	}
	toGuest, toClient, err := t.fastPath.Bytes()
	sample.steered = toGuest + toClient
	return sample, err
}

func (t *turn) startServer(end []string) (err error) {
	if t.sandbox, err = t.node.Create(sandbox.Options{Private: true}); err != nil {
		return err
	}
	t.teardown.Push(t.sandbox.Kill)
	l, err := t.sandbox.Listen(serverPort)
	if err != nil {
		return err
	}
	defer l.Close()
	file, err := l.File()
	if err != nil {
		return err
	}
	defer file.Close()
	cmd := exec.Command(end[0], slices.Concat(end[1:], []string{roleServer})...)
	cmd.ExtraFiles = []*os.File{file}
	server, err := startChild(cmd)
	if err == nil {
		t.teardown.Push(server.stop)
	}
	return err
}

func (j clientJob) runAs(ctx context.Context, end []string) (t tally, err error) {
	text, _ := json.Marshal(j) // strings and numbers always encode
	var complaint bytes.Buffer
	cmd := exec.CommandContext(ctx, end[0], slices.Concat(end[1:], []string{roleClient, string(text)})...)
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		return t, fmt.Errorf("the client: %w: %s", err, bytes.TrimSpace(complaint.Bytes()))
	}
	if err := json.Unmarshal(out, &t); err != nil {
		return t, err
	}
	if t.Done == 0 {
		return t, fmt.Errorf("nothing passed in %v", j.Turn)
	}
	return t, nil
}
