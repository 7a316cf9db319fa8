package bench

import (
	"fmt"
	"io"
	"text/tabwriter"

	"agentenv/vmm"
)

// PausedReport is what RunPaused found.
type PausedReport struct {
	Host   Host        `json:"host"`
	Guest  vmm.Shape   `json:"guest"`
	Load   PausedLoad  `json:"load"`
	Rows   []PausedRow `json:"rows"`
	Checks []Check     `json:"checks"`
}

// PausedRow is one server. Loading is a part of Start.
type PausedRow struct {
	Sandboxes    int     `json:"sandboxes"`
	Start        *Timing `json:"start"`
	Loading      *Timing `json:"loading"`
	LoadingFloor *Timing `json:"loadingFloor"`
	FirstPage    *Timing `json:"firstPage"`
	MiddlePage   *Timing `json:"middlePage"`
	PageFloor    *Timing `json:"pageFloor"`
}

func newPausedReport(cfg PausedConfig, host Host, times map[int]samples) PausedReport {
	r := PausedReport{Host: host, Guest: cfg.Guest, Load: cfg.PausedLoad}
	for _, count := range cfg.counts() {
		of := func(row string) *Timing { return summarize(times[count][row]) }
		r.Rows = append(r.Rows, PausedRow{count, of(rowStart), of(rowLoading), of(floorLoading), of(rowFirstPage), of(rowMiddlePage), of(floorPage)})
	}
	few, some, most := r.Rows[0], r.Rows[1], r.Rows[2]
	within := func(what string, factor float64, than PausedRow, ratio float64) Check {
		return Check{fmt.Sprintf("%s with %d at most %gx that with %d: %.2fx", what, most.Sandboxes, factor, than.Sandboxes, ratio), ratio <= factor}
	}
	r.Checks = []Check{
		within("a start", 12, some, most.Start.P50/some.Start.P50),
		within("its loading alone", 12, some, most.Loading.P50/some.Loading.P50),
		within("the slower page", 2, few, max(most.FirstPage.P50, most.MiddlePage.P50)/few.FirstPage.P50),
	}
	return r
}

// Print writes the report as a table.
func (r PausedReport) Print(w io.Writer) error {
	r.Host.print(w, r.Guest)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "\nMedians of %d turns, in milliseconds. Loading is the part of a start that takes up the records and their snapshots,\n", r.Load.Rounds)
	fmt.Fprintf(table, "and its floor reads their files. A page has %d sandboxes, and its floor is a bare server that sends the same bytes.\n", r.Load.pageSize())
	fmt.Fprintln(table, "\npaused sandboxes\tstart\tloading\tfloor\tfirst page\tmiddle page\tfloor")
	for _, row := range r.Rows {
		fmt.Fprintf(table, "%d\t%.0f\t%.1f\t%.1f\t%.2f\t%.2f\t%.2f\n",
			row.Sandboxes, row.Start.P50, row.Loading.P50, row.LoadingFloor.P50, row.FirstPage.P50, row.MiddlePage.P50, row.PageFloor.P50)
	}
	fmt.Fprintln(table)
	for _, c := range r.Checks {
		fmt.Fprintln(table, c)
	}
	return table.Flush()
}
