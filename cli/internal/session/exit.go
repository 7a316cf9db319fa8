package session

import "fmt"

// Exit is an error that chooses the exit status. With no Err, nothing is printed.
type Exit struct {
	Status int
	Err    error
}

func (e Exit) Unwrap() error { return e.Err }

func (e Exit) Error() string {
	if e.Err != nil {
		return e.Err.Error()
	}
	return fmt.Sprintf("exit status %d", e.Status)
}
