// Package buffer lends byte slices from pools of each power of two, so that many small reads
// that wait for something slow do not each hold the largest. A buffer is never cleared: it may
// hold another sandbox's data, so pass on only the bytes that you have written.
package buffer

import (
	"math/bits"
	"sync"
)

// pools[i] holds buffers of 1<<i bytes.
var pools [32]sync.Pool

func sizeClass(n int) int { return bits.Len(uint(max(n, 4096) - 1)) }

// Get returns n bytes. The runtime aligns them to a page, as direct I/O needs.
func Get(n int64) *[]byte {
	class := sizeClass(int(n))
	buf, ok := pools[class].Get().(*[]byte)
	if !ok {
		buf = new(make([]byte, 1<<class))
	}
	*buf = (*buf)[:n]
	return buf
}

// Put takes back what Get returned.
func Put(buf *[]byte) { pools[sizeClass(cap(*buf))].Put(buf) }
