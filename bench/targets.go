package bench

import "fmt"

// The rows of the report. A start is timed to envd's first answer.
const (
	rowCreateWarm  = "create, from the pool"
	rowCreate      = "create, no warm guest"
	rowCreateEmpty = "create, every pool empty"
	rowResume      = "resume"
	rowResumeEmpty = "resume, every pool empty"
	rowRollback    = "rollback"
	rowImage       = "start from an image"
	rowCommand     = "first command"
	rowSnapshot    = "snapshot, idle"
	rowPause       = "pause, idle"

	// These are no rows.
	untimed      = "a step in between"
	floorRestore = "a bare restore"
	floorLoad    = "a bare load call"
)

func (l Load) rowDirty(capture string) string {
	return fmt.Sprintf("%s, %d MiB dirty", capture, l.DirtyMB)
}
func (l Load) rowWrites() string { return fmt.Sprintf("snapshot, %d MiB written", l.WriteMB) }
func (l Load) rowSeries() string { return fmt.Sprintf("%d creates in a row", l.Series) }
func (l Load) rowBurst() string  { return fmt.Sprintf("%d creates at once", l.Burst) }
func rowFork(count int) string   { return fmt.Sprintf("fork %d, until all answer", count) }
func ownShare(row string) string { return "own share of " + row }
func durable(row string) string  { return "to durable, after " + row }

// Check is a target, and whether a row has met it.
type Check struct {
	Target string `json:"target"`
	Met    bool   `json:"met"`
}

func (c Check) String() string {
	if c.Met {
		return "met " + c.Target
	}
	return "MISSED " + c.Target
}

type target func(Row) Check

func timesFloor(factor float64) target {
	return func(r Row) Check { return Check{fmt.Sprintf("%gx", factor), r.Aenv.P50 <= factor*r.Floor.P50} }
}

func nearBareDiff(r Row) Check { return Check{"1.2x + 5 ms", r.Aenv.P50 <= 1.2*r.Floor.P50+5} }
func tenthOfFull(r Row) Check  { return Check{"a tenth of naive", r.Aenv.P50 <= r.Naive.P50/10} }
func steady(r Row) Check       { return Check{"p99 within 3x p50", r.Aenv.P99 <= 3*r.Aenv.P50} }

func allOf(count int) target {
	return func(r Row) Check { return Check{"all succeed", r.Aenv.Samples == count} }
}

// rowSpec names a row, its floor if that has another name, and its targets.
type rowSpec struct {
	name, floor string
	targets     []target
}

func (l Load) rows(h Host) []rowSpec {
	// under adds, on hardware, the time that AgentENV has published.
	under := func(ms float64, targets ...target) []target {
		if h.Emulated {
			return targets
		}
		return append(targets, func(r Row) Check { return Check{fmt.Sprintf("under %g ms", ms), r.Aenv.P50 < ms} })
	}
	rows := []rowSpec{
		{rowCreateWarm, floorRestore, under(50, timesFloor(0.25))},
		{rowCreate, floorRestore, under(50, timesFloor(1.2))},
		{rowCreateEmpty, floorRestore, []target{timesFloor(1.2)}},
		{rowResume, floorRestore, under(50, timesFloor(1.2))},
		{rowResumeEmpty, floorRestore, []target{timesFloor(1.2)}},
		{rowRollback, floorRestore, nil},
		{rowImage, "", []target{timesFloor(0.25)}},
		{rowCommand, "", nil},
		{rowPause, "", under(100, nearBareDiff, tenthOfFull)},
		{rowSnapshot, "", under(100, nearBareDiff, tenthOfFull)},
		{l.rowDirty("pause"), "", []target{nearBareDiff}},
		{l.rowDirty("snapshot"), "", []target{nearBareDiff}},
		{l.rowWrites(), "", []target{timesFloor(1.5)}},
	}
	for _, count := range l.Forks {
		rows = append(rows, rowSpec{rowFork(count), "", []target{timesFloor(1.2)}})
	}
	rows = append(rows, rowSpec{l.rowSeries(), "", []target{steady}}, rowSpec{l.rowBurst(), "", []target{allOf(l.Burst)}})
	for _, row := range []string{rowCreateWarm, rowCreate, rowResume, rowPause, rowSnapshot} {
		spec := rowSpec{name: ownShare(row), floor: floorLoad}
		if !emulates(h.CPU) { // the target is for a server that runs natively
			spec.targets = []target{timesFloor(0.5)}
		}
		rows = append(rows, spec)
	}
	for _, row := range []string{rowPause, l.rowDirty("pause"), l.rowWrites()} {
		rows = append(rows, rowSpec{name: durable(row)})
	}
	return rows
}
