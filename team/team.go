// Package team says whose an API key is, and how much each team may have.
//
// All of that is one object in the repository, changed by compare-and-swap, so every
// node that shares the repository has the same teams. Each answers from a copy in memory.
//
// Invariants:
//   - A key is never stored, only its SHA-256. It has 160 random bits, so it needs no slower hash.
//   - A change is in the repository, and in force on this node, before it is acknowledged.
//   - A team is never removed, so its name never comes to stand for another's things.
package team

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"time"

	"agentenv/internal/ident"
)

// Operator is the team of the server's own key. It has no name and no quota.
const Operator = ""

// Errors that callers tell apart.
var (
	ErrInvalid = errors.New("invalid name")
	ErrNoTeam  = errors.New("there is no such team")
	ErrNoKey   = errors.New("there is no such key")
)

var validName = regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,31}$`)

func checkName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%w: a team's is 1 to 32 lower-case letters, digits and hyphens, and begins with no hyphen, unlike %.40q", ErrInvalid, name)
	}
	if name == "operator" { // it would pass for the server's own
		return fmt.Errorf("%w: no team can be called operator", ErrInvalid)
	}
	return nil
}

// Key describes an API key without giving it away.
type Key struct {
	ID        string    `json:"id"`
	Team      string    `json:"team"`
	Name      string    `json:"name"`
	CreatedAt time.Time `json:"createdAt"`
}

const secretPrefix = "e2b_"

// NewSecret returns an API key, in the one shape that every SDK of E2B's accepts.
func NewSecret() string { return secretPrefix + ident.Secret() }

// IsSecret reports whether text could be an API key, of any team or server.
func IsSecret(text []byte) bool {
	digits, ok := bytes.CutPrefix(text, []byte(secretPrefix))
	return ok && len(digits) >= 32 && len(bytes.TrimLeft(digits, "0123456789abcdef")) == 0
}

// hashOf is a secret's SHA-256, in hex.
func hashOf(secret []byte) (hash [2 * sha256.Size]byte) {
	sum := sha256.Sum256(secret)
	hex.Encode(hash[:], sum[:])
	return hash
}
