package process

import (
	"context"
	"slices"
	"time"

	"connectrpc.com/connect"

	"agentenv/envd/proto/processpb"
	"agentenv/envd/wire"
)

const (
	// maxLag is how far a process may get ahead of a reader.
	maxLag = 512 << 10
	// stallTime is how long a reader that holds up another may take over one piece.
	stallTime = time.Second
)

var errLeftBehind = wire.Errorf(connect.CodeAborted, "this stream was not being read, and another reader of the process has gone on without it")

// reader is one stream's place in a backlog.
type reader struct {
	b   *backlog
	pid uint32
	// missed is how much output was dropped, unsent, before it attached.
	missed int64

	// Guarded by backlogs.mu.
	offset   int64     // of what it is sending, or will send next
	moved    time.Time // when it last took something to send
	detached bool
}

// attach adds a reader, which starts with what no other has delivered. It must stream.
func (b *backlog) attach(pid uint32) *reader {
	b.all.mu.Lock()
	defer b.all.mu.Unlock()
	b.settle()
	r := &reader{b: b, pid: pid, offset: max(b.delivered, b.oldest()), moved: time.Now()}
	r.missed = r.offset - b.delivered
	b.readers = append(b.readers, r)
	b.changed.Broadcast()
	return r
}

func (r *reader) detach() {
	r.b.all.mu.Lock()
	defer r.b.all.mu.Unlock()
	r.detachLocked()
}

func (r *reader) detachLocked() {
	r.detached = true
	r.b.readers = slices.DeleteFunc(r.b.readers, func(o *reader) bool { return o == r })
	r.b.settle()
	r.b.all.trim()
	r.b.changed.Broadcast()
}

// awaitReaders holds the process back while a reader lags, unless that one has
// stalled and another has nothing to send.
func (b *backlog) awaitReaders() {
	for {
		i := slices.IndexFunc(b.readers, func(r *reader) bool { return b.head-r.offset >= maxLag })
		if i < 0 {
			return
		}
		switch left := stallTime - time.Since(b.readers[i].moved); {
		case !slices.ContainsFunc(b.readers, func(r *reader) bool { return r.offset == b.head }):
			b.changed.Wait()
		case left <= 0:
			b.readers[i].detachLocked()
		default:
			timer := time.AfterFunc(left, b.wake)
			b.changed.Wait()
			timer.Stop()
		}
	}
}

func (b *backlog) wake() {
	b.all.mu.Lock()
	defer b.all.mu.Unlock()
	b.changed.Broadcast()
}

// stream sends r's events until the process or ctx ends.
func (r *reader) stream(ctx context.Context, interval time.Duration, send func(*processpb.ProcessEvent) error) error {
	defer r.detach()
	defer context.AfterFunc(ctx, r.detach)() // send may be blocked
	keepalive := time.AfterFunc(interval, r.b.wake)
	defer keepalive.Stop()
	conn := wire.ReceiptsOf(ctx)
	event, size := &processpb.ProcessEvent{Event: &processpb.ProcessEvent_Start{Start: &processpb.ProcessEvent_StartEvent{Pid: r.pid}}}, 0
	for {
		if err := send(event); err != nil {
			return err
		}
		if r.sent(conn, event, size); event.GetEnd() != nil {
			return nil
		}
		due := time.Now().Add(interval)
		keepalive.Reset(interval)
		event, size = r.next(due)
		if err := expired(ctx); err != nil {
			return err
		}
		if event == nil {
			return errLeftBehind
		}
	}
}

// sent records that an event, with size bytes of output, has been written to conn.
func (r *reader) sent(conn wire.Receipts, event *processpb.ProcessEvent, size int) {
	b := r.b
	b.all.mu.Lock()
	defer b.all.mu.Unlock()
	if event.GetEnd() != nil && !b.endReceipt.arrived() {
		b.endReceipt = &receipt{conn, conn.Written(), r.offset}
	}
	if size > 0 {
		r.offset += int64(size)
		b.receipts = append(b.receipts, receipt{conn, conn.Written(), r.offset})
		if len(b.receipts) > maxReceipts {
			b.receipts = slices.Delete(b.receipts, 1, 2)
		}
		b.changed.Broadcast()
	}
}

// next waits for an event, which is a keepalive if there is no other when that
// is due. It is nil once r is detached.
func (r *reader) next(due time.Time) (_ *processpb.ProcessEvent, size int) {
	b := r.b
	b.all.mu.Lock()
	defer b.all.mu.Unlock()
	for ; !r.detached; b.changed.Wait() {
		switch r.moved = time.Now(); {
		case r.offset < b.head:
			s, data := b.from(r.offset)
			return s.event(data), len(data)
		case b.end != nil:
			return b.end, 0
		case !r.moved.Before(due):
			return &processpb.ProcessEvent{Event: &processpb.ProcessEvent_Keepalive{Keepalive: &processpb.Keepalive{}}}, 0
		}
	}
	return nil, 0
}
