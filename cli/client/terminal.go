package client

import (
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"agentenv/internal/e2b"
)

// terminalOf returns stream if it is a terminal, or else nil.
func terminalOf(stream any) *os.File {
	if f, ok := stream.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		return f
	}
	return nil
}

// inForeground reports whether stream is a terminal that this process may take
// over. A background job that tried would be stopped.
func inForeground(stream any) bool {
	f := terminalOf(stream)
	if f == nil {
		return false
	}
	owner, err := unix.IoctlGetInt(int(f.Fd()), unix.TIOCGPGRP)
	return err != nil || owner == unix.Getpgrp() // it fails where there is no job control
}

// makeRaw has every key, Ctrl-C too, reach this process as typed. restore may be repeated.
func makeRaw(f *os.File) (restore func(), err error) {
	before, err := term.MakeRaw(int(f.Fd()))
	return sync.OnceFunc(func() { _ = term.Restore(int(f.Fd()), before) }), err // it fails only if the terminal has gone
}

// terminalSize is that of the first of streams that has one.
func terminalSize(streams ...any) e2b.Size {
	for _, stream := range streams {
		if f := terminalOf(stream); f != nil {
			if cols, rows, err := term.GetSize(int(f.Fd())); err == nil && cols > 0 && rows > 0 {
				return e2b.Size{Cols: cols, Rows: rows}
			}
		}
	}
	return e2b.Size{Cols: 80, Rows: 24}
}

// escape, as in ssh, is the way out when the guest has every other key.
const escape = "\r~."

// keys is what was typed and is yet to be sent.
type keys struct {
	typed chan []byte
	rest  []byte
}

// readKeys reads ahead of the guest, so as to see the escape even when the guest
// takes no input. It calls leave then, or when the keyboard has gone.
func readKeys(keyboard io.Reader, leave func()) io.Reader {
	k := &keys{typed: make(chan []byte, 1024)}
	go func() {
		defer leave()
		for matched := 1; ; { // the first key starts a line
			buf := make([]byte, 4096)
			n, err := keyboard.Read(buf)
			for _, key := range buf[:n] {
				if matched = matchEscape(matched, key); matched == len(escape) {
					return
				}
			}
			if err != nil {
				return
			}
			k.typed <- buf[:n]
		}
	}()
	return k
}

func matchEscape(matched int, key byte) int {
	switch key {
	case escape[matched]:
		return matched + 1
	case escape[0]:
		return 1
	}
	return 0
}

// Read gathers all that is waiting, so that typing does not cost a round trip a key.
func (k *keys) Read(p []byte) (int, error) {
	for len(k.rest) == 0 || len(k.typed) > 0 && len(k.rest) < len(p) {
		k.rest = append(k.rest, <-k.typed...)
	}
	n := copy(p, k.rest)
	k.rest = k.rest[n:]
	return n, nil
}
