package proxy

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"

	"github.com/valyala/fasthttp"

	"agentenv/envd/api"
)

var errNotHTTP = errors.New("the reply is not HTTP")

// guestHead is a request's head without the headers that are not a guest's
// business, and with mask, if there is one, for its Host. Deleting headers with
// fasthttp would reorder the others.
func guestHead(h *fasthttp.RequestHeader, apiKey, mask string) []byte {
	h.SetNoDefaultContentType(true)
	original := string(h.Host())
	if mask != "" {
		h.SetHost(mask)
	}
	var head []byte
	for line := range bytes.Lines(h.Header()) {
		name, value, _ := bytes.Cut(line, []byte(":"))
		is := func(header string) bool { return bytes.EqualFold(name, []byte(header)) }
		private := is(api.ControlHeader) || is(headerTrafficToken) || is(headerAPIKey) && same(bytes.TrimSpace(value), apiKey)
		if !private && (mask == "" || !is(headerOriginalHost)) {
			head = append(head, line...)
		}
		if mask != "" && original != "" && is(fasthttp.HeaderHost) {
			head = fmt.Appendf(head, "%s: %s\r\n", headerOriginalHost, original)
		}
	}
	return head
}

// readReplyHead parses a reply's head into h, and returns it as it was sent,
// but with CRLF for the bare line feeds that makeshift servers write.
func readReplyHead(r *bufio.Reader, h *fasthttp.ResponseHeader) ([]byte, error) {
	var head []byte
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
	if h.Read(bufio.NewReaderSize(bytes.NewReader(head), len(head))) != nil {
		return nil, errNotHTTP
	}
	// A client might take the other of two lengths, and the rest for its next reply.
	if h.ContentLength() == chunked && bytes.Contains(bytes.ToLower(head), []byte("\ncontent-length")) {
		h.SetConnectionClose()
	}
	return head, nil
}
