package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"sync"

	"github.com/valyala/fasthttp"

	"agentenv/envd/api"
	"agentenv/team"
)

var (
	errNotHTTP = errors.New("the reply is not HTTP")
	endOfHead  = []byte("\r\n\r\n")
)

func isHeader(name []byte, header string) bool {
	return len(name) == len(header) && bytes.EqualFold(name, []byte(header))
}

// guestHead appends a request's head without the headers that are not a guest's
// business, and with mask, if there is one, for its Host. Deleting headers with
// fasthttp would reorder the others. An API key is known by its shape, so that
// no guest can be used to tell a good one from a bad.
func guestHead(head []byte, h *fasthttp.RequestHeader, mask string) []byte {
	h.SetNoDefaultContentType(true)
	var original string
	if mask != "" {
		original = string(h.Host())
		h.SetHost(mask)
	}
	for line := range bytes.Lines(h.Header()) {
		name, value, _ := bytes.Cut(line, []byte(":"))
		is := func(header string) bool { return isHeader(name, header) }
		private := is(api.ControlHeader) || is(headerTrafficToken) || is(headerHops) || is(headerAPIKey) && team.IsSecret(bytes.TrimSpace(value))
		if !private && (mask == "" || !is(headerOriginalHost)) {
			head = append(head, line...)
		}
		if mask != "" && original != "" && is(fasthttp.HeaderHost) {
			head = fmt.Appendf(head, "%s: %s\r\n", headerOriginalHost, original)
		}
	}
	return head
}

// parser gives fasthttp a head that has been read already.
type parser struct {
	head bytes.Reader
	r    *bufio.Reader
}

var parsers = sync.Pool{New: func() any { return &parser{r: bufio.NewReaderSize(nil, 2*bufferSize)} }}

// readReplyHead parses a reply's head into h, and returns it in room as it was
// sent, but with CRLF for the bare line feeds that makeshift servers write.
func readReplyHead(room []byte, r *bufio.Reader, h *fasthttp.ResponseHeader) ([]byte, error) {
	head := room[:0]
	for {
		line, err := r.ReadSlice('\n')
		if len(head) == 0 && len(line) > 0 && !bytes.HasPrefix(line, []byte("HTTP/")) || len(head)+len(line) >= bufferSize {
			return nil, errNotHTTP
		}
		if err != nil {
			return nil, err
		}
		line = bytes.TrimRight(line, "\r\n")
		if head = append(append(head, line...), "\r\n"...); len(line) == 0 {
			break
		}
	}
	parser := parsers.Get().(*parser)
	defer parsers.Put(parser)
	parser.head.Reset(head)
	parser.r.Reset(&parser.head)
	if h.Read(parser.r) != nil {
		return nil, errNotHTTP
	}
	// A client might take the other of two lengths, and the rest for its next reply.
	if h.ContentLength() == chunked && bytes.Contains(bytes.ToLower(head), []byte("\ncontent-length")) {
		h.SetConnectionClose()
	}
	return head, nil
}

// lastReply is a reply's head, changed to say that no request may follow.
func lastReply(head []byte) (last []byte) {
	for line := range bytes.Lines(head[:len(head)-len("\r\n")]) {
		if name, _, _ := bytes.Cut(line, []byte(":")); !isHeader(name, fasthttp.HeaderConnection) && !isHeader(name, fasthttp.HeaderKeepAlive) {
			last = append(last, line...)
		}
	}
	return append(last, "Connection: close\r\n\r\n"...)
}
