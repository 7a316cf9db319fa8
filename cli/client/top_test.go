package client

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

func TestTopMeasuresCPUBetweenReadings(t *testing.T) {
	before := nodeLoad{Time: time.Unix(100, 0), Sandboxes: []footprint{{SandboxID: "old", CPUSeconds: 50}, {SandboxID: "resumed", CPUSeconds: 9}}}
	now := nodeLoad{Time: time.Unix(102, 0), Sandboxes: []footprint{
		{SandboxID: "old", CPUSeconds: 50.5}, {SandboxID: "resumed", CPUSeconds: 1}, {SandboxID: "new", CPUSeconds: 3},
	}}
	var got []string
	for _, row := range now.rows(before, true) {
		got = append(got, row[0], row[2])
	}
	if want := "[new 150% resumed 50% old 25%]"; fmt.Sprint(got) != want {
		t.Fatalf("got %v, want %s", got, want)
	}
}

func TestTopFitsTheScreen(t *testing.T) {
	page := strings.Repeat("0123456789abcdefghij\n", 10)
	if got, want := redraw(page, 12, 4, false), "\x1b[H0123456789…\x1b[K\n0123456789…\x1b[K\nand 8 more\x1b[K\n\x1b[J"; got != want {
		t.Fatalf("got %q, want %q", got, want)
	}
	if got := redraw(page, 1, 1, false); strings.Count(got, "\n") != 1 {
		t.Fatalf("the smallest screen got %q", got)
	}
}
