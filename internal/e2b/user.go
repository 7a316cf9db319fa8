package e2b

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"agentenv/envd/api"
)

const (
	// maxReply bounds the reply to a call, and one frame of a stream.
	maxReply = 4 << 20
	// pingInterval is how often a guest must show that a silent process is alive,
	// and missedPings how many may fail to come.
	pingInterval = 15 * time.Second
	missedPings  = 8
)

// ErrSilent means that a guest has kept a caller waiting for minutes with no sign of life.
var ErrSilent = errors.New("the sandbox has stopped answering")

// User calls a guest's daemon as one account.
type User struct {
	envd Envd
	name string
}

// As returns the calls of the named account, or of the default one if name is empty.
func (e Envd) As(name string) User { return User{e, name} }

func (u User) send(ctx context.Context, method, path, contentType string, body io.Reader) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, u.envd.URL+path, body)
	if err != nil {
		return nil, err
	}
	req.Header.Set("E2b-Sandbox-Id", u.envd.SandboxID)
	req.Header.Set("E2b-Sandbox-Port", strconv.Itoa(api.Port))
	req.Header.Set("X-Access-Token", u.envd.Token)
	req.Header.Set("Content-Type", contentType)
	req.Header.Set("Keepalive-Ping-Interval", strconv.Itoa(int(pingInterval.Seconds())))
	if u.name != "" {
		req.SetBasicAuth(u.name, "")
	}
	return do(u.envd.HTTP, req)
}

// post makes an RPC, and waits for as long as the guest likes.
func (u User) post(ctx context.Context, method, contentType string, request []byte) ([]byte, error) {
	resp, err := u.send(ctx, http.MethodPost, method, contentType, bytes.NewReader(request))
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	return io.ReadAll(io.LimitReader(resp.Body, maxReply))
}

// watchdog ends a request when its guest makes no progress. Time that the
// caller spends, as on a stalled pipe, does not count against the guest.
type watchdog struct {
	cancel  context.CancelCauseFunc
	excused atomic.Bool
	missed  atomic.Int32
}

func watch(ctx context.Context) (context.Context, *watchdog) {
	ctx, cancel := context.WithCancelCause(ctx)
	w := &watchdog{cancel: cancel}
	go func() {
		// It counts ticks, not time, so that a suspended process does not blame the guest on waking.
		for ticks := time.Tick(pingInterval); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
				if !w.excused.Load() && w.missed.Add(1) > missedPings {
					cancel(ErrSilent)
				}
			}
		}
	}()
	return ctx, w
}

func (w *watchdog) excuse(excused bool) {
	w.missed.Store(0)
	w.excused.Store(excused)
}

// stream makes a request whose reply may be of any length.
func (u User) stream(ctx context.Context, method, path, contentType string, body io.Reader) (io.ReadCloser, error) {
	ctx, w := watch(ctx)
	resp, err := u.send(ctx, method, path, contentType, body)
	if err != nil {
		w.cancel(nil)
		return nil, err
	}
	w.excuse(true)
	return watchedReply{resp.Body, w}, nil
}

type watchedReply struct {
	body io.ReadCloser
	w    *watchdog
}

func (r watchedReply) Read(p []byte) (int, error) {
	r.w.excuse(false)
	defer r.w.excuse(true)
	return r.body.Read(p)
}

func (r watchedReply) Close() error {
	defer r.w.cancel(nil)
	return r.body.Close()
}

type watchedRequest struct {
	body io.Reader
	w    *watchdog
}

func (r watchedRequest) Read(p []byte) (int, error) {
	r.w.excuse(true)
	defer r.w.excuse(false)
	return r.body.Read(p)
}

// Entry is what a guest says of a path. For a symlink, Type and Mode are its target's.
type Entry struct {
	Path, Type   string
	Mode         uint32
	ModifiedTime time.Time
}

// IsDir reports whether the path leads to a directory.
func (e Entry) IsDir() bool { return e.Type == "FILE_TYPE_DIRECTORY" }

func (u User) entry(ctx context.Context, method, path string) (Entry, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, missedPings*pingInterval, ErrSilent)
	defer cancel()
	request, _ := json.Marshal(map[string]string{"path": path}) // strings always encode
	body, err := u.post(ctx, "/filesystem.Filesystem/"+method, "application/json", request)
	var reply struct{ Entry Entry }
	if err == nil {
		err = json.Unmarshal(body, &reply)
	}
	return reply.Entry, err
}

// Stat describes path, which if relative starts at the user's home.
func (u User) Stat(ctx context.Context, path string) (Entry, error) {
	return u.entry(ctx, "Stat", path)
}

// MakeDir makes a new directory and its parents, which belong to the user.
func (u User) MakeDir(ctx context.Context, path string) (Entry, error) {
	return u.entry(ctx, "MakeDir", path)
}

// Remove deletes path and all below it.
func (u User) Remove(ctx context.Context, path string) error {
	_, err := u.entry(ctx, "Remove", path)
	return err
}

func (u User) fileRoute(path string) string {
	query := url.Values{"path": {path}}
	if u.name != "" {
		query.Set("username", u.name)
	}
	return "/files?" + query.Encode()
}

// Open streams a file's contents, for as long as the guest likes.
func (u User) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return u.stream(ctx, http.MethodGet, u.fileRoute(path), "", nil)
}

// Write streams contents into a file, in place.
func (u User) Write(ctx context.Context, path string, contents io.Reader) error {
	ctx, w := watch(ctx)
	defer w.cancel(nil)
	resp, err := u.send(ctx, http.MethodPost, u.fileRoute(path), "application/octet-stream", watchedRequest{contents, w})
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// Status is the HTTP status of the reply that err stands for, or 0 if it is not one.
func Status(err error) int {
	if reply, ok := errors.AsType[*Error](err); ok {
		return reply.Code
	}
	return 0
}
