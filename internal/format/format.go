// Package format reads the versioned JSON documents that aenv stores.
package format

import (
	"encoding/json"
	"errors"
	"fmt"
)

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
	if head.Version > newest {
		return fmt.Errorf("it has format version %d and this build reads up to %d: upgrade aenv", head.Version, newest)
	}
	if err := json.Unmarshal(data, v); err != nil {
		return fmt.Errorf("it is damaged: %w", err)
	}
	return nil
}
