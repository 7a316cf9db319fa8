package boot

import "testing"

func TestCachesLeaveOutWhatCannotBeDropped(t *testing.T) {
	got := parseCaches("Cached:  900 kB\nActive(file):  100 kB\nInactive(file):  20 kB\nShmem:  780 kB\nSReclaimable:  3 kB\nDirty:  8 kB\nWriteback:  1 kB\n")
	if want := (caches{size: 123 << 10, dirty: 9 << 10}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestFinestOrderKeepsToTheRanges(t *testing.T) {
	free := parseFreeBlocks("Node 0, zone      DMA      1      0      0      0      0      0      0      0      1      1      3\n" +
		"Node 0, zone    DMA32    999    100     10      0      0      0      0      0      4      7    200\n")
	for ranges, want := range map[int]int{1115: 0, 1114: 1, 115: 1, 15: 2, 5: 3, 4: usualOrder, -1: usualOrder} {
		if got := free.finestOrder(ranges); got != want {
			t.Errorf("%d ranges: got order %d, want %d", ranges, got, want)
		}
	}
}
