package wire

import "context"

// Receipts tells how much of what was written to a connection has reached its
// peer. Both counts are from its start, and can be read after it has closed.
type Receipts interface {
	// Written counts the bytes of every write, failed ones too.
	Written() uint64
	// Acknowledged counts those that the peer's TCP has taken.
	Acknowledged() uint64
}

type receiptsKey struct{}

// WithReceipts is for the context of a connection that has them.
func WithReceipts(ctx context.Context, r Receipts) context.Context {
	return context.WithValue(ctx, receiptsKey{}, r)
}

// ReceiptsOf returns those of a request's connection. One that has none counts all as received.
func ReceiptsOf(ctx context.Context) Receipts {
	if r, ok := ctx.Value(receiptsKey{}).(Receipts); ok {
		return r
	}
	return trusted{}
}

type trusted struct{}

func (trusted) Written() uint64      { return 0 }
func (trusted) Acknowledged() uint64 { return 0 }
