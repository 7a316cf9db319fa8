package host

import (
	"testing"

	"agentenv/balloon"
)

const swapsHead = "Filename Type Size Used Priority\n"

func TestDoctorOnSwap(t *testing.T) {
	const zram, disk = "/dev/zram0 partition 1000 10 ", "/swapfile file 1000 10 "
	for name, c := range map[string]struct {
		areas, zswap string
		setting      balloon.Swap
		want         Level
	}{
		"none":                 {"", "Y", balloon.SwapAny, Warn},
		"none is wanted":       {"", "N", balloon.SwapNone, OK},
		"zram":                 {zram + "5\n", "N", balloon.SwapCompressed, OK},
		"a disk":               {disk + "-2\n", "N", balloon.SwapCompressed, Warn},
		"a disk is allowed":    {disk + "-2\n", "N", balloon.SwapAny, OK},
		"zswap":                {disk + "-2\n", "Y", balloon.SwapCompressed, OK},
		"zram before a disk":   {disk + "-2\n" + zram + "5\n", "N", balloon.SwapCompressed, OK},
		"a disk before zram":   {disk + "9\n" + zram + "5\n", "N", balloon.SwapCompressed, Warn},
		"in turns, disk first": {disk + "5\n" + zram + "5\n", "N", balloon.SwapCompressed, Warn},
		"in turns, zram first": {zram + "5\n" + disk + "5\n", "N", balloon.SwapCompressed, Warn},
		"zram is full":         {"/dev/zram0 partition 1000 990 5\n" + disk + "-2\n", "N", balloon.SwapCompressed, Warn},
	} {
		h := newTestHost(t)
		h.put("proc/swaps", swapsHead+c.areas)
		h.put("sys/module/zswap/parameters/enabled", c.zswap+"\n")
		if f := h.checkSwap(t.Context(), Options{Swap: c.setting}); f.Level != c.want {
			t.Errorf("%s: got %+v", name, f)
		}
	}
}

func TestDoctorOnKSM(t *testing.T) {
	h := newTestHost(t)
	want := func(on bool, level Level) {
		t.Helper()
		if f := h.checkKSM(t.Context(), Options{KSM: on}); f.Level != level {
			t.Errorf("got %+v, want %v", f, level)
		}
	}
	want(false, OK)
	want(true, Fail)
	h.put("sys/kernel/mm/ksm/run", "0\n")
	want(true, Warn)
	h.put("sys/kernel/mm/ksm/run", "1\n")
	want(true, OK)
}
