package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"

	"github.com/valyala/fasthttp"
)

// The lengths of bodies that have none stated, as fasthttp reports them.
const (
	chunked    = -1
	untilClose = -2
)

const maxTrailers = 100

var errBadChunk = errors.New("malformed chunk")

func requestLength(h *fasthttp.RequestHeader) int {
	if h.ContentLength() == untilClose {
		return 0
	}
	return h.ContentLength()
}

func replyLength(h *fasthttp.ResponseHeader, toHead bool) int {
	if status := h.StatusCode(); toHead || status == fasthttp.StatusNoContent || status == fasthttp.StatusNotModified {
		return 0
	}
	return h.ContentLength()
}

// A bypass moves up to n bytes past both buffers, which are empty. It ends in io.EOF if the sender does.
type bypass func(n int64) (moved int64, err error)

// copyBody copies one body and no more. What has been written is flushed
// whenever the next read could block, and at the end.
func copyBody(w *bufio.Writer, r *bufio.Reader, length int) error {
	return copyBodyBy(nil, w, r, length)
}

// copyBodyBy is copyBody with a way, unless it is nil, for what would not fit r.
func copyBodyBy(way bypass, w *bufio.Writer, r *bufio.Reader, length int) (err error) {
	switch length {
	case chunked:
		err = copyChunks(way, w, r)
	case untilClose:
		if err = copyN(way, w, r, math.MaxInt64); errors.Is(err, io.EOF) {
			err = nil
		}
	default:
		err = copyN(way, w, r, int64(length))
	}
	return errors.Join(err, w.Flush())
}

// buffered is what r can give without a read.
func buffered(r *bufio.Reader) []byte {
	data, _ := r.Peek(r.Buffered()) // it is there
	return data
}

// await returns once r has something to give.
func await(w *bufio.Writer, r *bufio.Reader) error {
	if r.Buffered() > 0 {
		return nil
	}
	if err := w.Flush(); err != nil {
		return err
	}
	_, err := r.Peek(1)
	return err
}

func copyN(way bypass, w *bufio.Writer, r *bufio.Reader, n int64) error {
	for n > 0 {
		if way != nil && n > bufferSize && r.Buffered() == 0 {
			if err := w.Flush(); err != nil {
				return err
			}
			moved, err := way(n)
			if n -= moved; err != nil || n == 0 {
				return err
			}
		}
		if err := await(w, r); err != nil {
			return err
		}
		data, _ := r.Peek(int(min(int64(r.Buffered()), n))) // it is buffered
		if _, err := w.Write(data); err != nil {
			return err
		}
		_, _ = r.Discard(len(data)) // likewise
		n -= int64(len(data))
	}
	return nil
}

// copyChunks writes each chunk's framing afresh, so that the receiver cannot
// find the body's end anywhere but where it was found here.
func copyChunks(way bypass, w *bufio.Writer, r *bufio.Reader) error {
	for {
		size, err := readChunkSize(w, r)
		if err != nil {
			return err
		}
		_, _ = w.Write(append(strconv.AppendInt(w.AvailableBuffer(), size, 16), "\r\n"...)) // the flush reports a failure
		if size == 0 {
			return copyTrailers(w, r)
		}
		if err := copyN(way, w, r, size); err != nil {
			return err
		}
		if err := readChunkEnd(w, r); err != nil {
			return err
		}
		fmt.Fprint(w, "\r\n")
	}
}

func readChunkSize(w *bufio.Writer, r *bufio.Reader) (int64, error) {
	line, err := readLine(w, r)
	if err != nil {
		return 0, err
	}
	digits, _, _ := bytes.Cut(line, []byte(";"))
	size, err := strconv.ParseUint(string(bytes.TrimRight(digits, " \t")), 16, 63)
	if err != nil {
		return 0, errBadChunk
	}
	return int64(size), nil
}

func readChunkEnd(w *bufio.Writer, r *bufio.Reader) error {
	line, err := readLine(w, r)
	if err == nil && len(line) > 0 {
		return errBadChunk
	}
	return err
}

func copyTrailers(w *bufio.Writer, r *bufio.Reader) error {
	for range maxTrailers {
		line, err := readLine(w, r)
		if err != nil {
			return err
		}
		fmt.Fprintf(w, "%s\r\n", line)
		if len(line) == 0 {
			return nil
		}
	}
	return errBadChunk
}

func readLine(w *bufio.Writer, r *bufio.Reader) ([]byte, error) {
	if bytes.IndexByte(buffered(r), '\n') < 0 {
		if err := w.Flush(); err != nil {
			return nil, err
		}
	}
	line, err := r.ReadSlice('\n')
	if err != nil {
		return nil, err
	}
	line, ok := bytes.CutSuffix(line, []byte("\r\n"))
	if !ok || bytes.IndexByte(line, '\r') >= 0 {
		return nil, errBadChunk
	}
	return line, nil
}
