package bench

import (
	"fmt"
	"testing"
)

func TestProxyVerdictsAreAgainstTheBetterPeer(t *testing.T) {
	turn := func(gibibytes int64, busy float64, steered uint64) []proxySample {
		return []proxySample{{tally{Done: gibibytes << 30, Seconds: 1, Busy: busy}, steered}}
	}
	for want, own := range map[string][]proxySample{
		"[met at least the better peer's rate: 1.25x met fast path under 0.7x the better peer's CPU: 0.60x]":       turn(5, 1.5, 1),
		"[met at least the better peer's rate: 1.25x MISSED fast path under 0.7x the better peer's CPU: 0.60x]":    turn(5, 1.5, 0),
		"[MISSED at least the better peer's rate: 0.75x MISSED fast path under 0.7x the better peer's CPU: 0.80x]": turn(3, 1.2, 1),
	} {
		r := ProxyReport{Peers: map[string]string{"quick": "1", "thrifty": "1"}}
		r.add(Download, []contender{{name: ours}, {name: "quick"}, {name: "thrifty"}},
			map[string][]proxySample{ours: own, "quick": turn(4, 4, 0), "thrifty": turn(2, 1, 0)})
		if got := fmt.Sprint(r.Tables[0].Checks); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
