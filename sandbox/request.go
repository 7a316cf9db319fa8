package sandbox

import "time"

// Request identifies the call that made a sandbox. It is stored in the same
// write as the sandbox, so no crash leaves one that a retry would not find.
type Request struct {
	// Key is the caller's name for the call.
	Key string `json:"key"`
	// Digest stands for what the call asked.
	Digest string    `json:"digest"`
	Time   time.Time `json:"time"`
}
