// Package format reads and writes the versioned JSON documents that aenv stores. One from a
// later release is always refused, with ErrNewer, and a sealed one that has changed is never believed.
package format

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
)

// ErrNewer means that a later release wrote it, so it must be neither used nor replaced.
var ErrNewer = errors.New("upgrade aenv")

// Check refuses a version above newest.
func Check(version, newest int) error {
	if version > newest {
		return fmt.Errorf("it has format version %d and this build reads up to %d: %w", version, newest, ErrNewer)
	}
	return nil
}

// Mark is a document that has only a version, which is that of what lies around it.
func Mark(version int) []byte { return fmt.Appendf(nil, "{\"version\":%d}\n", version) }

// CheckMark is Decode for a Mark.
func CheckMark(data []byte, newest int) error { return Decode(data, newest, new(struct{})) }

// Decode parses data into v. It refuses a document whose "version" is above
// newest, since a field that this build would ignore may matter.
func Decode(data []byte, newest int, v any) error {
	var head struct {
		Version int `json:"version"`
	}
	if err := json.Unmarshal(data, &head); err != nil {
		return fmt.Errorf("it is damaged: %w", err)
	}
	if head.Version < 1 {
		return errors.New("it is damaged: it has no format version")
	}
	if err := Check(head.Version, newest); err != nil {
		return err
	}
	if err := json.Unmarshal(data, v); err != nil {
		return fmt.Errorf("it is damaged: %w", err)
	}
	return nil
}

// Seal encodes v, which must have a version, with a last field that is the checksum of all before it.
func Seal(v any) ([]byte, error) {
	data, err := json.Marshal(v)
	if err != nil {
		return nil, err
	}
	data = data[:len(data)-1]
	return append(data, checksum(data)...), nil
}

// Open is Decode for what Seal wrote.
func Open(data []byte, newest int, v any) error {
	if err := Decode(data, newest, v); err != nil {
		return err
	}
	data = bytes.TrimSpace(data)
	if n := len(data) - len(checksum(nil)); n < 0 || string(data[n:]) != checksum(data[:n]) {
		return errors.New("it is damaged: its checksum is wrong")
	}
	return nil
}

func checksum(data []byte) string { return fmt.Sprintf(`,"checksum":"%x"}`, sha256.Sum256(data)) }
