package repo

import (
	"cmp"
	"context"
)

// Reach lists the store of an oss repository as Open would, and unlike Open writes nothing.
func Reach(ctx context.Context, cfg Config) error {
	cfg.Timeout = cmp.Or(cfg.Timeout, DefaultTimeout)
	_, err := openOSS(ctx, cfg)
	return err
}
