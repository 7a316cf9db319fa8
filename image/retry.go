package image

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"agentenv/internal/sleep"
)

// patience is how long a server is put up with. Only tests change it.
var patience = struct {
	attempts     int           // in a row that bring no byte
	first, pause time.Duration // the first wait, which then doubles, and the longest
	stall        time.Duration // with no byte
	request      time.Duration // for the whole of anything but a blob
}{attempts: 6, first: 500 * time.Millisecond, pause: time.Minute, stall: time.Minute, request: 5 * time.Minute}

// peer is a server, with what it takes to judge its failures.
type peer struct {
	host      string
	anonymous bool // it was given no credentials
	reached   bool // it has answered, so failing to connect is not a mistyped name
}

func (p peer) retry(ctx context.Context, attempt func(context.Context) error) error {
	for b := (backoff{peer: p}); ; {
		bounded, cancel := context.WithTimeout(ctx, patience.request)
		err := attempt(bounded)
		cancel()
		if err == nil {
			return nil
		}
		if err := b.wait(ctx, err); err != nil {
			return err
		}
	}
}

type backoff struct {
	peer
	failures int
}

// wait returns nil when it is time for another attempt, or else the error to report.
func (b *backoff) wait(ctx context.Context, cause error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	transient, err := b.judge(cause)
	if errors.As(err, new(*failure)) {
		return err
	}
	if !transient {
		return gaveUpOn(err)
	}
	if b.failures++; b.failures >= patience.attempts {
		return gaveUpOn(fmt.Errorf("%w (tried %d times)", err, b.failures))
	}
	pause := patience.first << (b.failures - 1)
	pause -= rand.N(pause / 2) // parallel pulls fail together, and should not return together
	if status, ok := errors.AsType[*statusError](cause); ok {
		pause = max(pause, status.retryAfter)
	}
	if pause > patience.pause {
		return gaveUpOn(fmt.Errorf("%w, and asks to be left alone for %s", err, pause.Round(time.Second)))
	}
	return sleep.OrErr(ctx, pause)
}

// gaveUpOn makes err an ErrRegistry too, in the same words.
func gaveUpOn(err error) error { return &failure{errors.Join(ErrRegistry, err), err.Error()} }

var errBroken = errors.New("broke the connection")

// judge says whether another attempt may help, and words the error. It quotes no
// URL and no body: a redirect's URL is signed, and a body may echo a password.
func (p peer) judge(err error) (transient bool, _ error) {
	if known, ok := errors.AsType[*failure](err); ok {
		return false, known
	}
	if refused, ok := errors.AsType[*transport.Error](err); ok {
		err = &statusError{code: refused.StatusCode}
	}
	if status, ok := errors.AsType[*statusError](err); ok {
		return status.transient(), p.explain(status.code)
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		if u, bad := url.Parse(request.URL); bad == nil && u.Host != "" {
			p.host = clip(u.Host) // the fault may be a token service's, or that of where blobs are kept
		}
		err = request.Err
	}
	switch {
	case errors.Is(err, errStalled):
		return true, fmt.Errorf("%s sent nothing for %s", p.host, patience.stall)
	case errors.Is(err, errPlainHTTP):
		return false, fmt.Errorf("the registry points to %s over plain HTTP, which is not allowed", p.host)
	case errors.Is(err, http.ErrSchemeMismatch) || errors.As(err, new(tls.RecordHeaderError)):
		return false, fmt.Errorf("%s speaks plain HTTP: allow that by making http://%[1]s its mirror", p.host)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return true, fmt.Errorf("%s %w", p.host, errBroken)
	}
	if bad, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return false, fmt.Errorf("cannot trust %s: %s", p.host, clip(bad.Err.Error()))
	}
	transient = p.reached || mayPass(err)
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return transient, fmt.Errorf("cannot reach %s: %s", p.host, clip(op.Err.Error()))
	}
	words := err.Error()
	if i := strings.IndexAny(words, "\n?"); i >= 0 { // where a body or a query would start
		words = strings.TrimSuffix(words[:i], ":")
	}
	return transient, fmt.Errorf("%s: %s", p.host, clip(words))
}

// mayPass tells a slow or troubled network from a wrong address, which is
// refused or unknown.
func mayPass(err error) bool {
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return dns.Temporary() && !dns.IsNotFound
	}
	network, ok := errors.AsType[net.Error](err)
	return ok && network.Timeout()
}

func (p peer) explain(code int) error {
	switch {
	case code == http.StatusNotFound:
		return fail(ErrNotFound, "not found at %s", p.host)
	case code != http.StatusUnauthorized && code != http.StatusForbidden:
		return fmt.Errorf("%s answered %d %s", p.host, code, http.StatusText(code))
	case p.anonymous: // registries do not tell strangers which
		return fail(ErrDenied, "%s wants credentials for it, or has no such image", p.host)
	}
	return fail(ErrDenied, "%s refused the credentials, or has no such image", p.host)
}

// statusError is an answer other than the one that was asked for.
type statusError struct {
	code       int
	retryAfter time.Duration
}

func statusOf(resp *http.Response) *statusError {
	s := &statusError{code: resp.StatusCode}
	after := resp.Header.Get("Retry-After")
	if seconds, err := strconv.ParseInt(after, 10, 32); err == nil {
		s.retryAfter = time.Duration(seconds) * time.Second
	} else if date, err := http.ParseTime(after); err == nil {
		s.retryAfter = time.Until(date)
	}
	return s
}

func (s *statusError) Error() string { return fmt.Sprintf("status %d", s.code) }

func (s *statusError) transient() bool {
	return s.code >= 500 || s.code == http.StatusTooManyRequests || s.code == http.StatusRequestTimeout
}
