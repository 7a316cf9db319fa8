package ublk

import (
	"math/bits"
	"sync"
)

// buffers[i] holds buffers of 1<<i bytes, for all devices.
var buffers [32]sync.Pool

func sizeClass(n int) int { return bits.Len(uint(max(n, 4096) - 1)) }

// getBuffer returns n bytes that may hold another device's data.
func getBuffer(n int64) *[]byte {
	class := sizeClass(int(n))
	buf, ok := buffers[class].Get().(*[]byte)
	if !ok {
		buf = new(make([]byte, 1<<class))
	}
	*buf = (*buf)[:n]
	return buf
}

func putBuffer(buf *[]byte) { buffers[sizeClass(cap(*buf))].Put(buf) }
