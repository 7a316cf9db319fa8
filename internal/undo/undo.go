// Package undo collects the steps that give resources back, so that one list
// serves both a failure half-way and the normal teardown.
package undo

import (
	"errors"
	"slices"
)

// Stack is a list of undo steps. The zero value is empty and ready to use.
type Stack struct {
	steps []func() error
}

// Push adds a step. Steps take no context: a cancelled request still cleans up.
func (s *Stack) Push(step func() error) { s.steps = append(s.steps, step) }

// Do adds a step that cannot fail.
func (s *Stack) Do(step func()) {
	s.Push(func() error { step(); return nil })
}

// Run runs every step, newest first, and empties the stack.
func (s *Stack) Run() error {
	var errs []error
	for _, step := range slices.Backward(s.steps) {
		errs = append(errs, step())
	}
	s.steps = nil
	return errors.Join(errs...)
}

// OnError runs the steps if *err is set, and joins their failures to it. Defer it.
func (s *Stack) OnError(err *error) {
	if *err == nil {
		return
	}
	if failed := s.Run(); failed != nil {
		*err = errors.Join(*err, failed)
	}
}
