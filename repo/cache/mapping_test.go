package cache

import (
	"os"
	"strings"
	"testing"
)

func TestAMappingRestsWhileMemoryIsShort(t *testing.T) {
	m, p := newCache(t, t.TempDir(), 1<<20).slab.Load().mapped, make([]byte, 1)
	m.faults.Add(-tolerableFaults - 1)
	for epoch := range shyEpochs + 1 {
		m.nextEpoch(false)
		if m.read(p, 0) != (epoch == shyEpochs) {
			t.Errorf("it is wrongly used or unused in epoch %d", epoch)
		}
		m.faults.Store(1 << 60) // the real ones do not count
	}
}

func TestADeletedCacheGivesItsSpaceBack(t *testing.T) {
	dir := t.TempDir()
	c := newCache(t, dir, 4<<20)
	r := open(t, c, newRemote(t, "a", noise(1, 1<<20)))
	r.scan(t, 64<<10)
	r.settle()
	old := c.slab.Load()
	must(t, os.RemoveAll(dir))
	c.nextEpoch()
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	if strings.Contains(string(maps), dir) || stat(old.data).Blocks != 0 {
		t.Error("the deleted file is still held")
	}
	if p := make([]byte, 1); old.mapped.read(p, 0) || old.read(p, 0, 0) {
		t.Error("a reader that still has the old slab is given bytes")
	}
}
