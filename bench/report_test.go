package bench

import (
	"testing"
	"time"
)

func TestPercentilesAreByNearestRank(t *testing.T) {
	for count, want := range map[int]Timing{1: {1, 1, 1}, 5: {5, 3, 5}, 20: {20, 10, 20}, 300: {300, 150, 297}} {
		var durations []time.Duration
		for ms := count; ms > 0; ms-- {
			durations = append(durations, time.Duration(ms)*time.Millisecond)
		}
		if got := *summarize(durations); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}
