// Package ident makes random ids and secrets, from the kernel's generator, so none can be guessed or comes twice.
package ident

import (
	"crypto/rand"
	"encoding/hex"
	"strings"
)

// New returns 100 random bits as 20 lower-case letters and digits, which fit
// in a DNS label, a file name and a URL.
func New() string { return strings.ToLower(rand.Text()[:20]) }

// Secret returns 160 random bits in hex.
func Secret() string { return hex.EncodeToString(Bytes(20)) }

// Bytes returns n random bytes.
func Bytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b) // documented never to fail
	return b
}
