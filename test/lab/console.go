package main

import (
	"bytes"
	"sync"
)

const tailSize = 16 << 10

// tail keeps the end of what is written to it.
type tail struct {
	mu   sync.Mutex
	text []byte
	cut  bool
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, p...)
	if extra := len(t.text) - tailSize; extra > 0 {
		t.text, t.cut = t.text[extra:], true
	}
	return len(p), nil
}

// String starts at a whole line, if there is one.
func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	text := t.text
	if t.cut {
		text = text[bytes.IndexByte(text, '\n')+1:]
	}
	return string(bytes.TrimSpace(bytes.ReplaceAll(text, []byte("\r"), nil)))
}
