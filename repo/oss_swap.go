package repo

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"

	"github.com/minio/minio-go/v7"
)

// honours says which conditions a store checks.
type honours struct{ puts, deletes bool }

// swaps makes this process's swaps of one object take turns, which is all
// that keeps them apart on a store that checks no conditions.
type swaps struct {
	turns   sync.Map // of key to a channel that is closed when its turn ends
	honours *honours // guarded by the turn of the empty key
}

func (s *swaps) turn(ctx context.Context, k key) (end func(), err error) {
	for ours := make(chan struct{}); ; {
		theirs, taken := s.turns.LoadOrStore(k, ours)
		if !taken {
			return func() { s.turns.Delete(k); close(ours) }, nil
		}
		select {
		case <-theirs.(chan struct{}):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// unmet reports whether the store refused a write for its condition.
func unmet(err error) bool {
	return replyOf(err).StatusCode == http.StatusPreconditionFailed || errors.Is(err, errMissing)
}

func (s *oss) swap(ctx context.Context, k key, old Version, data []byte) error {
	// Those who wait for a turn at a store that is down must not each add a timeout.
	waiting, cancel := context.WithTimeoutCause(ctx, s.timeout, errors.New("earlier changes have not finished"))
	defer cancel()
	store, err := s.conditions(ctx, waiting)
	if err != nil {
		return err
	}
	end, err := s.swaps.turn(waiting, k)
	if err != nil {
		return err
	}
	defer end()
	if data != nil && store.puts {
		return s.putSmall(ctx, k, data, &old)
	}
	// A conditional delete needs this too: it succeeds if there is no object.
	switch now, err := s.head(ctx, k); {
	case err != nil && !errors.Is(err, errMissing):
		return err
	case Version(now.ETag) != old:
		return ErrConflict
	case data != nil:
		return s.putSmall(ctx, k, data, nil)
	case old == "":
		return nil
	case store.deletes:
		return s.removeIf(ctx, k, old)
	}
	return s.remove(ctx, k)
}

func (s *oss) removeIf(ctx context.Context, k key, old Version) error {
	attempts := 0
	err := s.retry(ctx, func(ctx context.Context, _ *pace) error {
		attempts++
		return s.client.RemoveObject(context.WithValue(ctx, ifMatch{}, old), s.bucket, s.key(k), minio.RemoveObjectOptions{})
	})
	if !unmet(err) {
		return err
	}
	if attempts > 1 { // the reply to one that worked may have been lost
		if _, err := s.head(ctx, k); errors.Is(err, errMissing) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return ErrConflict
}

// conditions probes the store the first time that it is called.
func (s *oss) conditions(ctx, waiting context.Context) (honours, error) {
	end, err := s.swaps.turn(waiting, key{})
	if err != nil {
		return honours{}, err
	}
	defer end()
	if s.swaps.honours == nil {
		found, err := s.probe(ctx)
		if err != nil {
			return honours{}, err
		}
		if s.swaps.honours = &found; !found.puts {
			slog.Warn("the store does not honour conditional writes, so only one node may use this repository", "bucket", s.bucket)
		} else if !found.deletes {
			slog.Warn("the store does not honour conditional deletes, so a name that one node changes while another deletes it may be lost", "bucket", s.bucket)
		}
	}
	return *s.swaps.honours, nil
}

// probe makes writes whose conditions are false, and sees whether they are refused.
func (s *oss) probe(ctx context.Context) (_ honours, err error) {
	k, wrong := key{tmp, s.owner + unique()}, Version("00000000000000000000000000000000")
	if err := s.putSmall(ctx, k, []byte("probe"), nil); err != nil {
		return honours{}, err
	}
	refused := func(outcome error) bool {
		// A store may also say that it does not know the header.
		status := replyOf(outcome).StatusCode
		if outcome != nil && !errors.Is(outcome, ErrConflict) && status != http.StatusNotImplemented && status != http.StatusBadRequest {
			err = outcome
		}
		return errors.Is(outcome, ErrConflict)
	}
	found := honours{puts: refused(s.putSmall(ctx, k, []byte("again"), new(Version))) && refused(s.putSmall(ctx, k, []byte("again"), &wrong))}
	if err == nil {
		found.deletes = refused(s.removeIf(ctx, k, wrong))
	}
	if err != nil {
		return honours{}, err
	}
	return found, s.remove(ctx, k)
}
