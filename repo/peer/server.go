package peer

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"agentenv/repo/cache"
)

const (
	// maxHeld bounds the bytes of the replies that are being fetched or sent. One peer may have
	// a quarter, which is all that it reads ahead, so one that stops reading holds up no other.
	maxHeld     = 128 << 20
	maxHeldEach = maxHeld / 4
	// maxRequests bounds those that are being served or are waiting to be.
	maxRequests = 4096
	// maxWantBytes is several times the JSON of the longest.
	maxWantBytes = 16 << 10
	// stallTimeout is how long a peer may take over its handshake, its request, or its reading of a reply.
	stallTimeout = 10 * time.Second
)

// server lends to peers, within bounds that leave the node to its own guests.
type server struct {
	lend    Lender
	http    *http.Server
	stopped chan struct{}

	requests, held *semaphore.Weighted
	rate           *rate.Limiter
	maxDelay       time.Duration // for which a reply waits its turn at that rate

	sent, refused atomic.Int64
}

// heldKey has, in a connection's context, its own part of server.held.
type heldKey struct{}

func serve(cfg Config, l net.Listener, lend Lender) *server {
	s := &server{
		lend: lend, stopped: make(chan struct{}), requests: semaphore.NewWeighted(maxRequests), held: semaphore.NewWeighted(maxHeld),
		rate: rate.NewLimiter(rate.Inf, 0), maxDelay: cfg.Timeout,
	}
	if cfg.SendRate > 0 {
		s.rate = rate.NewLimiter(rate.Limit(cfg.SendRate), int(max(cfg.SendRate/10, cache.MaxWant)))
	}
	routes := http.NewServeMux()
	routes.HandleFunc("POST "+routeChunks, s.chunks)
	routes.HandleFunc("POST "+routePing, func(http.ResponseWriter, *http.Request) {})
	s.http = &http.Server{
		Handler: routes, TLSConfig: cfg.Secret.Server(cfg.Self), Protocols: onlyHTTP2(),
		ReadTimeout: stallTimeout, IdleTimeout: 2 * idleFor, MaxHeaderBytes: 4 << 10,
		// With more streams than are ever served, a ping never waits for one.
		HTTP2:    &http.HTTP2Config{MaxConcurrentStreams: 2 * maxRequests, WriteByteTimeout: stallTimeout},
		ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
		ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
			return context.WithValue(ctx, heldKey{}, semaphore.NewWeighted(maxHeldEach))
		},
	}
	go func() {
		defer close(s.stopped)
		if err := s.http.ServeTLS(l, "", ""); !errors.Is(err, http.ErrServerClosed) {
			slog.Error("peers are no longer served", "error", err)
		}
	}()
	return s
}

func (s *server) close() {
	s.http.Close()
	<-s.stopped
	_ = s.requests.Acquire(context.Background(), maxRequests) // it fails only with its context
}

func (s *server) chunks(w http.ResponseWriter, req *http.Request) {
	if !s.requests.TryAcquire(1) {
		s.refuse(w)
		return
	}
	defer s.requests.Release(1)
	var want cache.Want
	var length int64
	err := json.NewDecoder(http.MaxBytesReader(w, req.Body, maxWantBytes)).Decode(&want)
	if err == nil {
		length, err = want.Length()
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	ctx := req.Context()
	if !s.awaitTurn(ctx, length) {
		s.refuse(w)
		return
	}
	for _, held := range []*semaphore.Weighted{ctx.Value(heldKey{}).(*semaphore.Weighted), s.held} {
		if held.Acquire(ctx, length) != nil {
			return
		}
		defer held.Release(length)
	}
	data, err := s.lend(ctx, want)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(stallTimeout)) // HTTP/2 has deadlines
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Length", strconv.Itoa(len(data)))
	s.sent.Add(length)
	_, _ = w.Write(data) // the peer sees for itself what is missing
}

func (s *server) refuse(w http.ResponseWriter) {
	s.refused.Add(1)
	w.WriteHeader(http.StatusServiceUnavailable)
}

// awaitTurn reports whether length bytes may be sent. It says no at once if the store would be quicker.
func (s *server) awaitTurn(ctx context.Context, length int64) bool {
	ctx, cancel := context.WithTimeout(ctx, s.maxDelay)
	defer cancel()
	return s.rate.WaitN(ctx, int(length)) == nil
}
