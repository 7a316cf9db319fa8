// Package lines reads the files that people write by hand, and names places in them.
package lines

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"agentenv/internal/text"
)

// Place is a line of a file, counted from 1.
type Place struct {
	File string
	Line int
}

func (p Place) String() string { return fmt.Sprintf("%s:%d", p.File, p.Line) }

// Errorf returns an error that starts with the place.
func (p Place) Errorf(format string, args ...any) error {
	return fmt.Errorf("%s: %w", p, fmt.Errorf(format, args...))
}

// Decode returns the text of a file, however it was saved, with \n ending its lines.
func Decode(file string, data []byte) (string, error) {
	s := text.Decode(data)
	if !strings.Contains(s, "\n") {
		s = strings.ReplaceAll(s, "\r", "\n")
	}
	for strings.Contains(s, "\r\n") { // a file that was converted twice has \r\r\n
		s = strings.ReplaceAll(s, "\r\n", "\n")
	}
	if before, _, found := strings.Cut(s, "\x00"); found {
		return "", Place{file, strings.Count(before, "\n") + 1}.Errorf("it has a NUL byte: save it as UTF-8 text")
	}
	return s, nil
}

// CheckUTF8 refuses text that JSON would change. Comments need not pass it.
func CheckUTF8(s string) error {
	if !utf8.ValidString(s) {
		return errors.New("it is not UTF-8: save the file as UTF-8")
	}
	return nil
}
