package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"agentenv/cluster/simnode"
)

// ClusterLoad is the size of the cluster's benchmark.
type ClusterLoad struct {
	Nodes     int `json:"nodes"`
	Sandboxes int `json:"sandboxes"`
	// Moved of the sandboxes leave their homes.
	Moved     int `json:"moved"`
	Templates int `json:"templates"`
	// CacheGB is each node's, in GiB.
	CacheGB     int `json:"cacheGB"`
	Connections int `json:"connections"`
	Rounds      int `json:"rounds"`
}

// DefaultClusterLoad is the one that the targets are stated for.
func DefaultClusterLoad() ClusterLoad {
	return ClusterLoad{Nodes: 1000, Sandboxes: 400_000, Moved: 10_000, Templates: 20_000, CacheGB: 64, Connections: 64, Rounds: 4}
}

// Check names what is out of range.
func (l ClusterLoad) Check() error {
	within := func(name string, value, least, most int) error {
		if value < least || value > most {
			return fmt.Errorf("%s must be from %d to %d, not %d", name, least, most, value)
		}
		return nil
	}
	if err := errors.Join(within("nodes", l.Nodes, 2, 10_000), within("rounds", l.Rounds, 1, 100)); err != nil {
		return err
	}
	if err := within("sandboxes", l.Sandboxes, max(l.Nodes, floorShare*l.Rounds), 10_000_000); err != nil {
		return err
	}
	return errors.Join(within("moved", l.Moved, 1, l.Sandboxes), within("templates", l.Templates, 1, 1_000_000),
		within("cache-gb", l.CacheGB, simnode.LargestTemplate>>30, 1<<20), within("connections", l.Connections, 1, 1000))
}

// ClusterConfig is what RunCluster needs.
type ClusterConfig struct {
	ClusterLoad
	Host Host
	// Program is aenv, and Client the arguments with which it runs ClusterClient.
	Program string
	Client  []string
	Dir     string
	// Progress is told of each phase.
	Progress io.Writer
}

const (
	// A floor makes one request for this many that go through the gateway.
	floorShare = 4
	// fullness is the share of the nodes' memory that the sandboxes take in the end.
	fullness = 0.75
	idleTurn = 2 * time.Second
)

// RunCluster runs a real etcd, scheduler and gateway over simulated nodes. It fails unless each
// sandbox is placed by the scheduler, found through the gateway, and listed once and in order.
func RunCluster(ctx context.Context, cfg ClusterConfig) (_ ClusterReport, err error) {
	r := &clusterRig{ClusterConfig: cfg, ctx: ctx, report: ClusterReport{Host: cfg.Host, Load: cfg.ClusterLoad, Simulated: true}}
	defer func() { err = errors.Join(err, r.cleanup.Run()) }()
	for _, phase := range []struct {
		doing string
		run   func() error
	}{
		{fmt.Sprintf("starting %d simulated nodes", cfg.Nodes), r.start}, {"polling", r.idle}, {"placing", r.place},
		{"moving", r.move}, {"routing", r.route}, {"listing", r.list},
	} {
		fmt.Fprintln(cfg.Progress, phase.doing)
		if err := phase.run(); err != nil {
			return ClusterReport{}, fmt.Errorf("%s: %w", phase.doing, err)
		}
	}
	r.report.judge()
	return r.report, nil
}

// idle takes the cost of polling, which goes on beside all the rest.
func (r *clusterRig) idle() error {
	return r.measure(rowReport, func() (clusterTally, error) {
		return r.countReports(func() error {
			time.Sleep(idleTurn)
			return nil
		})
	})
}

func (r *clusterRig) countReports(during func() error) (clusterTally, error) {
	const reports = `aenv_scheduler_reports_total{result="ok"}`
	before, errBefore := r.metric(r.scheduler, reports)
	start, err := time.Now(), during()
	after, errAfter := r.metric(r.scheduler, reports)
	return clusterTally{Count: int(after - before), Took: time.Since(start)}, errors.Join(errBefore, err, errAfter)
}

// workload draws each sandbox's template by Zipf's law: the nth most popular is started 1/n as often as the first.
func (l ClusterLoad) workload() []string {
	names, upTo, sum := make([]string, l.Templates), make([]float64, l.Templates), 0.0
	for i := range upTo {
		sum += 1 / float64(i+1)
		names[i], upTo[i] = fmt.Sprint("task-", i), sum
	}
	random, drawn := rand.New(rand.NewPCG(1, 2)), make([]string, l.Sandboxes)
	for i := range drawn {
		rank, _ := slices.BinarySearch(upTo, random.Float64()*sum)
		drawn[i] = names[rank]
	}
	return drawn
}

func (r *clusterRig) place() error {
	templates := r.workload()
	reports, err := r.countReports(func() error { return r.inRounds(rowPlace, http.MethodPost, templates, templates) })
	if err != nil {
		return err
	}
	r.report.Placement.ReportsPerSecond = float64(reports.Count) / reports.Took.Seconds()
	placed, err := r.metric(r.scheduler, "aenv_scheduler_placements_total")
	if has := len(r.sandboxes()); err == nil && (has != r.Sandboxes || int(placed) < has) {
		err = fmt.Errorf("%d creates made %d sandboxes, and the scheduler was asked %g times", r.Sandboxes, has, placed)
	}
	p, inTurn := &r.report.Placement, make([]*simnode.Cache, r.Nodes)
	for i := range inTurn {
		inTurn[i] = simnode.NewCache(int64(r.CacheGB) << 30)
	}
	for i, template := range templates {
		inTurn[i%r.Nodes].Use(template, 0)
	}
	for _, template := range slices.Compact(slices.Sorted(slices.Values(templates))) {
		p.LeastBytes += simnode.SizeOf(template)
	}
	p.Emptiest = r.Sandboxes
	for i, n := range r.nodes {
		has := len(n.Sandboxes())
		p.ColdBytes, p.RoundRobinBytes = p.ColdBytes+n.FetchedBytes(), p.RoundRobinBytes+inTurn[i].FetchedBytes
		p.Emptiest, p.Fullest = min(p.Emptiest, has), max(p.Fullest, has)
	}
	return err
}

func (r *clusterRig) route() error {
	ids, own := idsOf(r.sandboxes()), idsOf(r.floor.Sandboxes())
	rand.Shuffle(len(ids), func(i, j int) { ids[i], ids[j] = ids[j], ids[i] })
	return r.inRounds(rowRoute, http.MethodGet, ids, own)
}

// inRounds has the gateway and the floor take turns, so that both meet the same noise.
func (r *clusterRig) inRounds(row, method string, names, floorNames []string) error {
	for round := range r.Rounds {
		some := names[round*len(names)/r.Rounds : (round+1)*len(names)/r.Rounds]
		err := inTurn(
			func() error {
				return r.load(floorOf(row), r.floorClient, method, floorNames[:len(some)/floorShare])
			},
			func() error { return r.load(row, r.gateway, method, some) },
		)
		if err != nil {
			return err
		}
	}
	return nil
}

func idsOf(sandboxes []simnode.Sandbox) []string {
	ids := make([]string, len(sandboxes))
	for i, s := range sandboxes {
		ids[i] = s.ID
	}
	return ids
}
