// Package text reads text files as people save them, so that no parser sees a byte order mark or UTF-16,
// and cuts text to a length without splitting a character.
package text

import (
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode reads a file as editors save it: UTF-8 with or without a byte
// order mark, or UTF-16 with one. Anything else is left for the parser to refuse.
func Decode(data []byte) string {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return string(data)
	}
	return string(text)
}
