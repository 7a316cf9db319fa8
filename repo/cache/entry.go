package cache

import (
	"bufio"
	"hash/crc32"
	"io"
	"slices"
)

const (
	// entrySize is that of a slot's record in the index file: the entry, and a CRC of it.
	entrySize = 32
	// version seeds that CRC, so that to another version the cache is empty.
	version = 1<<24 | chunkSize
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(data []byte) uint32 { return crc32.Update(version, castagnoli, data) }

func appendEntry(b []byte, e entry) []byte {
	b = le.AppendUint64(le.AppendUint64(b, e.name), e.digest)
	b = le.AppendUint32(le.AppendUint32(le.AppendUint32(b, e.number), e.length), e.crc)
	return le.AppendUint32(b, checksum(b[len(b)-(entrySize-4):]))
}

func decodeEntry(b []byte) (entry, bool) {
	e := entry{key{le.Uint64(b), part{le.Uint64(b[8:]), le.Uint32(b[16:])}}, le.Uint32(b[20:]), le.Uint32(b[24:])}
	return e, e.length > 0 && e.length <= chunkSize && le.Uint32(b[28:]) == checksum(b[:28])
}

// load fills a new table from an index file. What it cannot read or trust is free.
func (t *table) load(index io.Reader) {
	r, record := bufio.NewReaderSize(index, 256<<10), make([]byte, entrySize)
	for len(t.entries) < len(t.states) {
		if _, err := io.ReadFull(r, record); err != nil {
			break
		}
		slot := t.grow()
		if e, ok := decodeEntry(record); ok {
			t.insert(slot, e)
		} else {
			t.free = append(t.free, slot)
		}
	}
	slices.Reverse(t.free)
}
