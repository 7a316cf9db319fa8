package process

import (
	"cmp"
	"slices"
	"sync"

	"agentenv/envd/proto/processpb"
	"agentenv/envd/wire"
)

const (
	// maxUnsent is how much of one process's output is kept for a later reader,
	// and maxUnsentInAll how much of all of theirs.
	maxUnsent      = 1 << 20
	maxUnsentInAll = 8 << 20
	// switchCost is what a change between stdout and stderr counts for, as each takes a piece.
	switchCost = 64
	// maxReceipts bounds a backlog's receipts. Without one, its output counts as arrived only with the next.
	maxReceipts = 1024
)

// backlogs is the output that is kept for all processes.
type backlogs struct {
	mu      sync.Mutex // guards every backlog and reader too
	holding []*backlog // those that have output, oldest first
	weight  int
}

// backlog is the output of one process that a reader has yet to send, or that no
// reader's peer has acknowledged, and then its end. Offsets count bytes from its start.
type backlog struct {
	all     *backlogs
	changed sync.Cond

	pieces []piece
	weight int
	// The pieces hold the output up to head. That before delivered has reached some reader's peer.
	head, delivered int64
	readers         []*reader
	receipts        []receipt
	end             *processpb.ProcessEvent
	// endReceipt is that of a reader whose peer has the end, or else of the last to send it.
	endReceipt *receipt
}

// piece is a run of one stream. Its data may grow, but what it has never changes.
type piece struct {
	stream stream
	start  int64
	data   []byte
	cost   int
}

func (p piece) stop() int64 { return p.start + int64(len(p.data)) }

// receipt says that the output before offset has arrived once conn's peer has acknowledged so many bytes.
type receipt struct {
	conn    wire.Receipts
	written uint64
	offset  int64
}

func (r *receipt) arrived() bool { return r != nil && r.written <= r.conn.Acknowledged() }

func (all *backlogs) open() *backlog {
	b := &backlog{all: all}
	b.changed.L = &all.mu
	return b
}

// add takes data, once the readers have room for it.
func (b *backlog) add(s stream, data []byte) {
	b.all.mu.Lock()
	defer b.all.mu.Unlock()
	b.awaitReaders()
	b.settle()
	if len(b.pieces) == 0 {
		b.all.holding = append(b.all.holding, b)
	}
	weight := len(data)
	if n := len(b.pieces) - 1; n >= 0 && b.pieces[n].stream == s && len(b.pieces[n].data)+len(data) <= chunkSize {
		b.pieces[n].data = append(b.pieces[n].data, data...)
	} else {
		p := piece{stream: s, start: b.head, data: data}
		if n >= 0 && b.pieces[n].stream != s {
			p.cost = switchCost
		}
		b.pieces, weight = append(b.pieces, p), weight+p.cost
	}
	b.head += int64(len(data))
	b.weight, b.all.weight = b.weight+weight, b.all.weight+weight
	b.trim()
	b.all.trim()
	b.changed.Broadcast()
}

// finish adds the end.
func (b *backlog) finish(end *processpb.ProcessEvent) {
	b.all.mu.Lock()
	defer b.all.mu.Unlock()
	b.end = end
	b.changed.Broadcast()
}

// settle lets go of what has arrived since it last looked. Nothing tells envd of that.
func (b *backlog) settle() {
	var conn wire.Receipts
	var acknowledged uint64
	b.receipts = slices.DeleteFunc(b.receipts, func(r receipt) bool {
		if r.conn != conn {
			conn, acknowledged = r.conn, r.conn.Acknowledged()
		}
		if r.written <= acknowledged {
			b.delivered = max(b.delivered, r.offset)
		}
		return r.offset <= max(b.delivered, b.oldest())
	})
	if len(b.receipts) == 0 {
		b.receipts = nil
	}
	b.trim()
}

func (b *backlog) oldest() int64 {
	if len(b.pieces) == 0 {
		return b.head
	}
	return b.pieces[0].start
}

// trim drops the pieces that have arrived, and those beyond maxUnsent.
func (b *backlog) trim() {
	for b.canDrop() && (b.pieces[0].stop() <= b.delivered || b.weight-len(b.pieces[0].data)-b.pieces[0].cost >= maxUnsent) {
		b.drop()
	}
}

// canDrop reports whether there is an oldest piece, and every reader is past it.
func (b *backlog) canDrop() bool {
	return len(b.pieces) > 0 && !slices.ContainsFunc(b.readers, func(r *reader) bool { return r.offset < b.pieces[0].stop() })
}

func (b *backlog) drop() {
	weight := len(b.pieces[0].data) + b.pieces[0].cost
	b.weight, b.all.weight = b.weight-weight, b.all.weight-weight
	b.pieces[0] = piece{}
	if b.pieces = b.pieces[1:]; len(b.pieces) == 0 {
		b.pieces = nil
		b.all.holding = slices.DeleteFunc(b.all.holding, func(o *backlog) bool { return o == b })
	}
}

// from returns the output at an offset that it holds, to the end of its piece.
func (b *backlog) from(offset int64) (stream, []byte) {
	i, _ := slices.BinarySearchFunc(b.pieces, offset+1, func(p piece, next int64) int { return cmp.Compare(p.stop(), next) })
	return b.pieces[i].stream, b.pieces[i].data[offset-b.pieces[i].start:]
}

// forget gives up the output that is kept for later readers.
func (b *backlog) forget() {
	b.all.mu.Lock()
	defer b.all.mu.Unlock()
	b.delivered = b.head
	b.settle()
}

func (b *backlog) wasEndHeard() bool {
	b.all.mu.Lock()
	defer b.all.mu.Unlock()
	return b.endReceipt.arrived()
}

// trim takes from whichever has most, so that a flood costs a quiet process nothing.
func (all *backlogs) trim() {
	if all.weight > maxUnsentInAll {
		all.settleLocked()
	}
	for all.weight > maxUnsentInAll {
		var largest *backlog
		for _, b := range all.holding {
			if b.canDrop() && (largest == nil || b.weight > largest.weight) {
				largest = b
			}
		}
		if largest == nil {
			return
		}
		largest.drop()
	}
}

// settle is for the last output of each process, after which it has no cause to look.
func (all *backlogs) settle() {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.settleLocked()
}

func (all *backlogs) settleLocked() {
	for _, b := range slices.Clone(all.holding) {
		b.settle()
	}
}
