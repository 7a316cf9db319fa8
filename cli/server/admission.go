package server

import (
	"context"

	"github.com/spf13/pflag"
)

type admissionSettings struct{}

func (s *admissionSettings) define(*pflag.FlagSet) {}

func (s *admissionSettings) check() error { return nil }

func (n *node) startAdmission(context.Context) error {
	return nil
}
