package proxy

import (
	"bufio"
	"bytes"
	"io"
	"math/rand/v2"
	"net/http/httputil"
	"strings"
	"testing"
	"testing/iotest"

	"agentenv/internal/testenv"
)

var must = testenv.Must

func TestChunkedBodyIsCopiedAndNoMore(t *testing.T) {
	random := rand.NewChaCha8([32]byte{1})
	for round := range 50 {
		var wire, want, copied bytes.Buffer
		chunks := httputil.NewChunkedWriter(&wire)
		for range round % 7 {
			_, err := io.CopyN(io.MultiWriter(chunks, &want), random, int64(random.Uint64()%20000))
			must(t, err)
		}
		must(t, chunks.Close())
		wire.WriteString("Sum: 1\r\n\r\n")
		sent := wire.String()
		wire.WriteString("NEXT")

		r := bufio.NewReaderSize(iotest.HalfReader(&wire), 64<<(round%8))
		must(t, copyBody(bufio.NewWriter(&copied), r, chunked))
		rest, _ := io.ReadAll(r)
		if copied.String() != sent || string(rest) != "NEXT" {
			t.Fatalf("round %d: copied %d bytes of %d, and left %.20q", round, copied.Len(), len(sent), rest)
		}
	}
}

func TestBadBodiesAreErrors(t *testing.T) {
	for body, length := range map[string]int{
		"abc":                     4,
		"3\r\nabc\r\n":            chunked,
		"3\r\nabcd\r\n0\r\n\r\n":  chunked,
		"3\nabc\r\n0\r\n\r\n":     chunked,
		"-1\r\n\r\n":              chunked,
		"0x3\r\nabc\r\n0\r\n\r\n": chunked,
		"ffffffffffffffff\r\n":    chunked,
		"0\r\nA: \rb\r\n\r\n":     chunked,
		strings.Repeat("0", 5000): chunked,
	} {
		if copyBody(bufio.NewWriter(io.Discard), bufio.NewReader(strings.NewReader(body)), length) == nil {
			t.Errorf("%.40q was taken for a whole body", body)
		}
	}
}

// Each piece must arrive before the next is sent, wherever in the framing it ends.
func TestNothingIsHeldBack(t *testing.T) {
	in, sender := io.Pipe()
	receiver, out := io.Pipe()
	done := make(chan error)
	go func() { done <- copyBody(bufio.NewWriter(out), bufio.NewReader(in), chunked) }()
	for _, piece := range [][2]string{{"5\r\nab", "5\r\nab"}, {"cde\r", "cde"}, {"\n1;x=y\r\nf\r\n0", "\r\n1\r\nf\r\n"}, {"\r\n\r\n", "0\r\n\r\n"}} {
		_, err := io.WriteString(sender, piece[0])
		must(t, err)
		got := make([]byte, len(piece[1]))
		if _, err := io.ReadFull(receiver, got); err != nil || string(got) != piece[1] {
			t.Fatalf("after %q got %q, %v", piece[0], got, err)
		}
	}
	must(t, <-done)
}
