package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"text/tabwriter"
	"time"

	"agentenv/internal/undo"
)

// DatapathLoad sizes RunDatapath.
type DatapathLoad struct {
	// In each of Rounds, each path does each kind of work for a Turn.
	Rounds int           `json:"rounds"`
	Turn   time.Duration `json:"turnNanos"`
	// Namespaces is how many sandboxes the crowded node has.
	Namespaces int `json:"namespaces"`
}

// DefaultDatapathLoad has many short turns, so that a disturbance spoils few of them.
func DefaultDatapathLoad() DatapathLoad {
	return DatapathLoad{Rounds: 150, Turn: 10 * time.Millisecond, Namespaces: 1000}
}

// DatapathReport is what RunDatapath found.
type DatapathReport struct {
	Load     DatapathLoad  `json:"load"`
	Rows     []DatapathRow `json:"rows"`
	Programs []ProgramCost `json:"programs"`
}

// DatapathRow is one kind of work. Its rates are the medians of the turns, and its ratios those of each round's.
type DatapathRow struct {
	Work           string  `json:"work"`
	NAT            float64 `json:"nftables"`
	TCX            float64 `json:"tcx"`
	Crowded        float64 `json:"tcxCrowded"`
	OverNAT        float64 `json:"tcxOverNftables"`
	CrowdedOverOne float64 `json:"crowdedOverOne"`
	Checks         []Check `json:"checks"`
}

// ProgramCost is the kernel's count for one program, during round trips on the crowded node.
type ProgramCost struct {
	Program        string  `json:"program"`
	Runs           uint64  `json:"runs"`
	NanosPerPacket float64 `json:"nanosPerPacket"`
}

// sameSpeed is the ratio down to which two equal paths may differ by chance.
const sameSpeed = 0.98

// pathWork is a step that one thread takes for both ends, so that no wake-up is measured with the path.
type pathWork struct {
	name    string
	perStep float64 // in the name's unit
	step    func(e pathEnds, buffer []byte) error
}

const pathChunk = 64 << 10 // which the sockets' buffers hold

var pathWorks = []pathWork{
	{"round trips a second", 1, func(e pathEnds, b []byte) error {
		if err := carry(e.guest, e.remote, b[:1]); err != nil {
			return err
		}
		return carry(e.remote, e.guest, b[:1])
	}},
	{"MiB/s sent", float64(pathChunk) / mib, func(e pathEnds, b []byte) error { return carry(e.guest, e.remote, b) }},
	{"MiB/s received", float64(pathChunk) / mib, func(e pathEnds, b []byte) error { return carry(e.remote, e.guest, b) }},
}

func carry(from, to net.Conn, data []byte) error {
	if _, err := from.Write(data); err != nil {
		return err
	}
	_, err := io.ReadFull(to, data)
	return err
}

// warmUpSteps open a connection's windows.
const warmUpSteps = 50

// rate uses a new connection each time, since TCP's state may favour one for as long as it lasts.
func (w pathWork) rate(r *pathRig, turn time.Duration, buffer []byte) (_ float64, err error) {
	var cleanup undo.Stack
	defer func() { err = errors.Join(err, cleanup.Run()) }()
	ends, err := r.connect(turn+rigPatience, &cleanup)
	for i := 0; i < warmUpSteps && err == nil; i++ {
		err = w.step(ends, buffer)
	}
	if err != nil {
		return 0, fmt.Errorf("%s: %w", w.name, err)
	}
	start := time.Now()
	for steps := 1.0; ; steps++ {
		if err := w.step(ends, buffer); err != nil {
			return 0, fmt.Errorf("%s: %w", w.name, err)
		}
		if spent := time.Since(start); spent >= turn {
			return steps * w.perStep / spent.Seconds(), nil
		}
	}
}

// RunDatapath measures a connection from a sandbox to the internet through our programs,
// alone and among many, and through nftables. It needs root, and makes its own namespaces.
func RunDatapath(ctx context.Context, load DatapathLoad) (_ *DatapathReport, err error) {
	if load.Rounds < 1 || load.Turn <= 0 || load.Namespaces < 1 {
		return nil, fmt.Errorf("the rounds, the turn and the namespaces must be positive, not %+v", load)
	}
	var (
		cleanup undo.Stack
		rigs    [3]*pathRig
	)
	defer func() { err = errors.Join(err, cleanup.Run()) }()
	if rigs[0], err = newNATRig(&cleanup); err != nil {
		return nil, fmt.Errorf("make the nftables path: %w", err)
	}
	for i, count := range []int{1, load.Namespaces} {
		if rigs[1+i], err = newTCXRig(ctx, count, &cleanup); err != nil {
			return nil, fmt.Errorf("make a node with %d sandboxes: %w", count, err)
		}
	}

	report, buffer := &DatapathReport{Load: load}, make([]byte, pathChunk)
	for _, work := range pathWorks {
		var rates [len(rigs)][]float64
		for round := range load.Rounds {
			for turn := range rigs {
				i := (round + turn) % len(rigs)
				rate, err := work.rate(rigs[i], load.Turn, buffer)
				if err = errors.Join(err, ctx.Err()); err != nil {
					return nil, err
				}
				rates[i] = append(rates[i], rate)
			}
		}
		report.Rows = append(report.Rows, newDatapathRow(work.name, rates[0], rates[1], rates[2]))
	}

	costs, err := rigs[2].network.Profile(func() error {
		_, err := pathWorks[0].rate(rigs[2], 25*load.Turn, buffer)
		return err
	})
	for _, c := range costs {
		report.Programs = append(report.Programs, ProgramCost{c.Program, c.Runs, float64(c.Time) / float64(max(c.Runs, 1))})
	}
	return report, err
}

func newDatapathRow(work string, nat, tcx, crowded []float64) DatapathRow {
	ratio := func(over, under []float64) float64 {
		ratios := make([]float64, len(over))
		for i := range over {
			ratios[i] = over[i] / under[i]
		}
		return median(ratios)
	}
	row := DatapathRow{Work: work, NAT: median(nat), TCX: median(tcx), Crowded: median(crowded), OverNAT: ratio(tcx, nat), CrowdedOverOne: ratio(crowded, tcx)}
	row.Checks = []Check{
		{"level with nftables", row.OverNAT >= 1},
		{fmt.Sprintf("no slower among many (%gx)", sameSpeed), row.CrowdedOverOne >= sameSpeed},
	}
	return row
}

// Print writes the report as tables.
func (r *DatapathReport) Print(w io.Writer) error {
	fmt.Fprintf(w, "From a sandbox to the internet: one connection at a time, with native ends, medians of %d turns of %v\n", r.Load.Rounds, r.Load.Turn)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "\tnftables NAT\ttcx\t/ nftables\ttcx, %d namespaces\t/ tcx\ttargets\n", r.Load.Namespaces)
	for _, row := range r.Rows {
		fmt.Fprintf(table, "%s\t%.0f\t%.0f\t%.3f\t%.0f\t%.3f\t%s; %s\n",
			row.Work, row.NAT, row.TCX, row.OverNAT, row.Crowded, row.CrowdedOverOne, row.Checks[0], row.Checks[1])
	}
	fmt.Fprintln(table, "\nprogram\truns\tns a packet")
	for _, p := range r.Programs {
		fmt.Fprintf(table, "%s\t%d\t%.0f\n", p.Program, p.Runs, p.NanosPerPacket)
	}
	return table.Flush()
}
