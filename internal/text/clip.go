package text

import "strings"

// Shorten is for a place that has room for most characters, the mark of a cut included.
func Shorten(text string, most int) string {
	if runes := []rune(text); len(runes) > most {
		return string(runes[:most-1]) + "…"
	}
	return text
}

// Clip keeps the whole characters among the first most bytes, and marks a cut.
func Clip(text string, most int) string {
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most], "") + "…"
}
