package server

import (
	"context"

	"github.com/spf13/pflag"
)

type reclaimSettings struct{}

func (s *reclaimSettings) define(*pflag.FlagSet) {}

func (s *reclaimSettings) check() error { return nil }

func (n *node) startReclaim(context.Context) error {
	n.squeeze = func(context.Context) {}
	return nil
}
