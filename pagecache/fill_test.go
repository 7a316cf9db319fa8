package pagecache

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestFillSavesReadsAndKeepsPrivatePages(t *testing.T) {
	export, src := mounted(t), newSource(size)
	check(export.Share("memory", src))
	if must(export.Fill("memory", 0, src.data[:pageSize])) {
		t.Error("the kernel took pages of a file that it has not looked up")
	}
	c := mapper(t, export, "memory", unix.O_RDONLY)
	if !must(export.Fill("memory", 0, src.data)) {
		t.Fatal("the kernel took no pages")
	}
	c.sees("load", 0, src.data)
	if n := src.reads.Load(); n != 0 {
		t.Errorf("a filled file was read %d times", n)
	}
	c.do(request{Op: "store", Off: pageSize, Data: []byte("private")})
	must(export.Fill("memory", 0, src.data))
	c.sees("load", pageSize, []byte("private"))

	for _, bad := range [][2]int64{{1, pageSize}, {0, 100}, {size, pageSize}, {-pageSize, pageSize}} {
		if _, err := export.Fill("memory", bad[0], make([]byte, bad[1])); err == nil {
			t.Errorf("%d bytes at %d were taken", bad[1], bad[0])
		}
	}
}
