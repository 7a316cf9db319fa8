package layer

import "sync"

// MinLoan is the least that is worth lending. It also bounds the pieces of a read.
const MinLoan = 16 << 10

// Loan spares a copy to a read whose bytes are only passed on: a Source may point
// at its own in place of filling the buffer.
type Loan struct {
	buf    []byte
	done   int // how much of buf the pieces stand for
	pieces [][]byte
	terms  []term
}

// Lender owns bytes that may change at any time.
type Lender interface {
	// Unchanged reports whether those that token stands for are still as they were lent.
	Unchanged(token uint64) bool
}

type term struct {
	Lender
	token uint64
}

// Lend has bytes stand for part, a slice of the read's buffer beyond any earlier one.
func (l *Loan) Lend(part, bytes []byte) {
	l.fillTo(cap(l.buf) - cap(part))
	l.pieces, l.done = append(l.pieces, bytes), l.done+len(part)
}

// Require has the read fail unless token is unchanged once its bytes have been passed on.
func (l *Loan) Require(by Lender, token uint64) { l.terms = append(l.terms, term{by, token}) }

func (l *Loan) fillTo(end int) {
	if end > l.done {
		l.pieces, l.done = append(l.pieces, l.buf[l.done:end]), end
	}
}

var loans = sync.Pool{New: func() any { return new(Loan) }}

// passCached calls give with what read finds in memory, and reports whether that was right.
func passCached(buf []byte, read func(Access) bool, give func(pieces [][]byte) error) bool {
	l := loans.Get().(*Loan)
	defer func() {
		clear(l.pieces)
		clear(l.terms)
		*l = Loan{pieces: l.pieces[:0], terms: l.terms[:0]}
		loans.Put(l)
	}()
	if l.buf = buf; !read(Access{Reach: ReachMemory, Loan: l}) {
		return false
	}
	if l.fillTo(len(buf)); give(l.pieces) != nil {
		return false
	}
	for _, t := range l.terms {
		if !t.Unchanged(t.token) {
			return false
		}
	}
	return true
}
