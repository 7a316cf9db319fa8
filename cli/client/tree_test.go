package client

import (
	"strings"
	"testing"
)

func TestDrawTree(t *testing.T) {
	var got strings.Builder
	for _, row := range drawTree([]relative{
		{Node: "1", ID: "base", State: "kept"},
		{Node: "2", Parent: "1", ID: "a", State: "rolledBack"},
		{Node: "3", Parent: "2", ID: "saved", State: "gone"},
		{Node: "4", Parent: "3", ID: "a", State: "running"},
		{Node: "5", Parent: "1", ID: "deep", State: "paused", Skipped: 7},
		{Node: "6", Parent: "5", ID: "b", State: "lost"},
		{Node: "7", ID: "debian"},
	}) {
		got.WriteString("\n" + row[0] + ": " + row[2])
	}
	const want = `
base: kept
├─ a: rolled back
│  └─ saved: gone
│     └─ a: running
└─ (7 more) ─ deep: paused
   └─ b: lost
debian: -`
	if got.String() != want {
		t.Fatalf("got%s\nwant%s", &got, want)
	}
}
