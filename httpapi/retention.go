package httpapi

import (
	"encoding/json"
	"time"

	"github.com/valyala/fasthttp"
)

// E2B's range for a retention, in seconds. The metadata key and the setting may go lower.
const (
	minRetention = 3600
	maxRetention = 100 * 365 * 24 * 3600
)

const retentionKey = "aenv.pausedRetentionSeconds"

// retentionField tells a field that is null, which means for ever, from one that is absent.
type retentionField struct {
	given   bool
	seconds *int64
}

func (f *retentionField) UnmarshalJSON(data []byte) error {
	f.given = true
	if json.Unmarshal(data, &f.seconds) != nil {
		return invalid("pausedRetentionSeconds must be a whole number or null, not %.100s", data)
	}
	if f.seconds != nil && (*f.seconds < minRetention || *f.seconds > maxRetention) {
		return invalid("pausedRetentionSeconds must be from %d to %d, not %d; at create, the metadata key %s takes less",
			minRetention, int64(maxRetention), *f.seconds, retentionKey)
	}
	return nil
}

func (f *retentionField) or(otherwise time.Duration) time.Duration {
	if !f.given {
		return otherwise
	}
	return time.Duration(or(f.seconds, 0)) * time.Second
}

func (f *retentionField) setFromMetadata(seconds int) error {
	if seconds < 1 || seconds > maxRetention {
		return invalid("the metadata key %s must be from 1 to %d, not %d", retentionKey, int64(maxRetention), seconds)
	}
	f.given, f.seconds = true, new(int64(seconds))
	return nil
}

func (s *server) setRetention(c *fasthttp.RequestCtx) error {
	var r struct {
		Retention retentionField `json:"pausedRetentionSeconds"`
	}
	if err := decode(c, &r); err != nil {
		return err
	}
	if !r.Retention.given {
		return invalid("pausedRetentionSeconds is required; null keeps the sandbox for ever")
	}
	if err := s.Sandboxes.SetRetention(pathID(c), r.Retention.or(0)); err != nil {
		return err
	}
	return noContent(c)
}
