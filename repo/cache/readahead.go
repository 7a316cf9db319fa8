package cache

const (
	// minStream is how many chunks must be read in a row before any is read ahead. It is
	// more than a guest reads around one page fault.
	minStream = 256 << 10 / chunkSize
	// maxAhead fills 10 Gbps from a store that is 20 ms away.
	maxAhead = 32 << 20 / chunkSize
	// slack is how far out of order the reads of one stream may come.
	slack = 128 << 10 / chunkSize
)

// stream is a run of reads, each just after the last.
type stream struct {
	last   int64 // the furthest chunk read
	length int64 // how many have been read
	ahead  int64 // the end of what has been asked for
}

// streams is those of one layer, which any number of guests may be reading, latest first.
type streams [32]stream

// advance notes a read of chunk n, and returns what to read ahead: up to as much
// as its stream has read, so that no more is wasted than was wanted.
func (s *streams) advance(n, most int64) span {
	at, found := len(s)-1, stream{last: n, length: 1}
	for i, old := range s {
		if old.length > 0 && n >= old.last-slack && n <= old.last+slack {
			at, found = i, old
			break
		}
	}
	if n > found.last {
		found.last, found.length = n, found.length+1
	}
	var next span
	if window := min(found.length, most); found.length >= minStream && found.ahead-found.last <= window*3/4 {
		next = span{max(found.ahead, found.last+1), found.last + 1 + window}
		found.ahead = next.end
	}
	copy(s[1:], s[:at])
	s[0] = found
	return next
}

// follow reads ahead of chunk n, if it is part of a stream.
func (f *chunks) follow(n int64) {
	f.mu.Lock()
	// In a small cache, more would be evicted before it was read.
	next := f.streams.advance(n, min(maxAhead, f.cache.cfg.Limit/chunkSize/64))
	f.mu.Unlock()
	if next.end = min(next.end, int64(len(f.refs))); next.first < next.end && !f.cache.resting.Load() {
		f.fetch(next.all(), true)
	}
}
