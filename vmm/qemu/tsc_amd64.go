package qemu

import (
	"sync"
	"time"
)

func rdtsc() uint64

// tscKHz is the rate of the host's time stamp counter, which an emulated guest reads as its own.
var tscKHz = sync.OnceValue(func() uint64 {
	ticks0, time0 := readClocks()
	time.Sleep(100 * time.Millisecond)
	ticks1, time1 := readClocks()
	return uint64(float64(ticks1-ticks0) / time1.Sub(time0).Seconds() / 1000)
})

// readClocks reads both clocks at one moment: the least disturbed of many tries.
func readClocks() (ticks uint64, at time.Time) {
	best := ^uint64(0)
	for range 100 {
		before, now, after := rdtsc(), time.Now(), rdtsc()
		if after-before < best {
			best, ticks, at = after-before, before+(after-before)/2, now
		}
	}
	return ticks, at
}
