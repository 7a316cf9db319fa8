package image

import (
	"context"
	"io"
)

const (
	chunkSize   = 256 << 10
	chunksAhead = 16
)

// pipe carries a producer's bytes to a reader through a fixed set of chunks,
// so that neither waits for the other's every step.
type pipe struct {
	ctx        context.Context
	cancel     context.CancelFunc
	full, free chan []byte
	stopped    chan struct{}

	filling      []byte // the producer's
	held, unread []byte // the reader's
	err          error  // set before full closes
}

// readAhead runs produce until it ends or ctx does. Close calls cancel, and waits for it.
func readAhead(ctx context.Context, cancel context.CancelFunc, blame func(error) error, produce func(io.Writer) error) io.ReadCloser {
	p := &pipe{
		ctx: ctx, cancel: cancel, stopped: make(chan struct{}),
		full: make(chan []byte, chunksAhead), free: make(chan []byte, chunksAhead),
	}
	for range chunksAhead {
		p.free <- nil // allocated on first use
	}
	go func() {
		defer close(p.stopped)
		defer close(p.full)
		p.err = io.EOF
		if err := produce(pipeWriter{p}); err != nil {
			p.err = blame(err)
		} else if len(p.filling) > 0 {
			p.full <- p.filling
		}
	}()
	return p
}

type pipeWriter struct{ *pipe }

func (p pipeWriter) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		if p.filling == nil {
			if err := p.takeChunk(); err != nil {
				return len(data) - len(rest), err
			}
		}
		n := min(len(rest), chunkSize-len(p.filling))
		p.filling, rest = append(p.filling, rest[:n]...), rest[n:]
		if len(p.filling) == chunkSize {
			p.full <- p.filling // it has room for every chunk there is
			p.filling = nil
		}
	}
	return len(data), nil
}

func (p *pipe) takeChunk() error {
	select {
	case p.filling = <-p.free:
		if p.filling == nil {
			p.filling = make([]byte, 0, chunkSize)
		}
	case <-p.ctx.Done():
	}
	return p.ctx.Err()
}

func (p *pipe) Read(data []byte) (int, error) {
	if len(p.unread) == 0 {
		if p.held != nil {
			p.free <- p.held[:0]
		}
		if p.held = <-p.full; p.held == nil {
			return 0, p.err
		}
		p.unread = p.held
	}
	n := copy(data, p.unread)
	p.unread = p.unread[n:]
	return n, nil
}

// Close may be called during a Read. It leaves the chunks in place, so that
// such a reader never sees a gap.
func (p *pipe) Close() error {
	p.cancel()
	<-p.stopped
	return nil
}
