package repo

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/minio/minio-go/v7"

	"agentenv/internal/sleep"
)

const (
	firstBackoff = 10 * time.Millisecond
	maxBackoff   = 2 * time.Second
	// An attempt that moves nothing for this part of the timeout is abandoned. The next gets twice as long.
	stallShare = 12
)

// final marks an error that another attempt would only repeat.
type final struct{ error }

func (f final) Unwrap() error { return f.error }

// pace follows one call's progress over its attempts.
type pace struct {
	timeout, stall, backoff time.Duration
	best                    int
	deadline                time.Time
	watchdog                *time.Timer
}

// reach says how far the attempt has come. Only going further than ever is progress, or a
// store that always fails at the same place would be tried for ever.
func (p *pace) reach(position int) {
	if position > p.best {
		p.best, p.deadline, p.backoff = position, time.Now().Add(p.timeout), 0
	}
	p.watchdog.Reset(p.stall)
}

// retry calls try until it succeeds, fails for good, or has made no progress for the timeout.
func (s *oss) retry(ctx context.Context, try func(context.Context, *pace) error) error {
	p := &pace{timeout: s.timeout, stall: s.timeout / stallShare, backoff: firstBackoff, deadline: time.Now().Add(s.timeout)}
	for {
		attempt, cancel := context.WithCancel(ctx)
		p.watchdog = time.AfterFunc(min(p.stall, time.Until(p.deadline)), cancel)
		err := try(attempt, p)
		p.watchdog.Stop()
		stalled := attempt.Err() != nil
		cancel()
		if err == nil {
			return nil
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		again := s.mayPass(err)
		if stalled && errors.Is(err, context.Canceled) {
			err, p.stall = errors.New("the store does not answer"), min(2*p.stall, s.timeout/2)
		}
		if !again {
			return worded(err)
		}
		wait := p.backoff/2 + rand.N(p.backoff/2+1)
		if p.backoff = min(max(2*p.backoff, firstBackoff), maxBackoff, s.timeout/stallShare); time.Until(p.deadline) < wait+p.backoff {
			// Not wrapped: a reply that broke off must not pass for an object that is too short.
			return fmt.Errorf("%w: no progress in %s: %s", ErrUnavailable, s.timeout, worded(err).Error())
		}
		if !sleep.For(ctx, wait) {
			return ctx.Err()
		}
	}
}

// replyOf returns the store's answer, which is empty if err is not one.
func replyOf(err error) minio.ErrorResponse {
	reply, _ := errors.AsType[minio.ErrorResponse](err)
	return reply
}

var passingCodes = []string{
	"RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", // damaged on its way
	"ConditionalRequestConflict", "OperationAborted", "InternalError", "SlowDown",
}

func (s *oss) mayPass(err error) bool {
	switch reply := replyOf(err); {
	case errors.As(err, new(final)), errors.As(err, new(*tls.CertificateVerificationError)), errors.Is(err, http.ErrSchemeMismatch):
		return false
	case reply.Code == "ExpiredToken":
		s.creds.Expire()
		return true
	case reply.Code == "" && reply.StatusCode == 0, slices.Contains(passingCodes, reply.Code):
		return true
	default:
		status := reply.StatusCode
		return status >= 500 && status != http.StatusNotImplemented || status == http.StatusRequestTimeout || status == http.StatusTooManyRequests
	}
}

func worded(err error) error {
	switch reply := replyOf(err); reply.Code {
	case "":
		return err
	case minio.NoSuchKey:
		return errMissing
	default:
		return fmt.Errorf("the store says %s: %w", reply.Code, err)
	}
}
