package bench

import (
	"strings"
	"testing"
	"time"
)

func TestDatapathMeasuresEveryPath(t *testing.T) {
	report, err := RunDatapath(t.Context(), DatapathLoad{Rounds: 2, Turn: time.Millisecond, Namespaces: 3})
	if err != nil {
		t.Fatal(err)
	}
	if len(report.Rows) != len(pathWorks) || len(report.Programs) != 2 {
		t.Fatalf("got %+v", report)
	}
	for _, row := range report.Rows {
		if min(row.NAT, row.TCX, row.Crowded) <= 0 {
			t.Errorf("nothing was carried: %+v", row)
		}
	}
	for _, p := range report.Programs {
		if p.Runs == 0 {
			t.Errorf("the traffic went round %s", p.Program)
		}
	}
}

func TestDatapathVerdicts(t *testing.T) {
	report := DatapathReport{Rows: []DatapathRow{newDatapathRow("work", []float64{100, 100, 1}, []float64{99, 99, 99}, []float64{90, 90, 900})}}
	var text strings.Builder
	if err := report.Print(&text); err != nil || strings.Count(text.String(), "MISSED") != 2 {
		t.Errorf("one lucky round hid a slower path: %v\n%s", err, &text)
	}
}
