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

// MadeBy describes the sandboxes, lost ones too, that calls with key have made since a time.
func (m *Manager) MadeBy(key string, since time.Time) (made []Info) {
	for _, s := range m.all() {
		s.mu.Lock()
		match := s.record.Request.Key == key && s.record.Request.Time.After(since)
		s.mu.Unlock()
		if match {
			info, _ := s.info() // its state says if it is lost
			made = append(made, info)
		}
	}
	return made
}
