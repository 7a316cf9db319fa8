// Package wire holds the conventions that envd's routes share: how errors and
// JSON replies look, and when a silent stream gets a keepalive. It has no state.
package wire

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"strconv"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

// Errorf makes an error with a Connect code. Plain routes use the codes too,
// and Fail turns them into statuses.
func Errorf(code connect.Code, format string, args ...any) error {
	return connect.NewError(code, fmt.Errorf(format, args...))
}

// Classify gives a code to an error from the operating system. An error that
// has one keeps it, and nil stays nil.
func Classify(err error) error {
	if err == nil || errors.As(err, new(*connect.Error)) {
		return err
	}
	is := func(targets ...error) bool {
		for _, target := range targets {
			if errors.Is(err, target) {
				return true
			}
		}
		return false
	}
	code := connect.CodeInternal
	switch {
	case is(fs.ErrNotExist):
		code = connect.CodeNotFound
	case is(fs.ErrExist):
		code = connect.CodeAlreadyExists
	case is(fs.ErrPermission, unix.EROFS):
		code = connect.CodePermissionDenied
	case is(unix.ENOTDIR, unix.EISDIR, unix.EINVAL, unix.ENAMETOOLONG, unix.ELOOP, unix.EXDEV, unix.ENXIO):
		code = connect.CodeInvalidArgument
	case is(unix.ENOSPC, unix.EDQUOT):
		code = connect.CodeResourceExhausted
	case is(context.DeadlineExceeded):
		code = connect.CodeDeadlineExceeded
	case is(context.Canceled):
		code = connect.CodeCanceled
	}
	return connect.NewError(code, err)
}

var statuses = map[connect.Code]int{
	connect.CodeInvalidArgument:   http.StatusBadRequest,
	connect.CodeAlreadyExists:     http.StatusBadRequest,
	connect.CodeUnauthenticated:   http.StatusUnauthorized,
	connect.CodePermissionDenied:  http.StatusForbidden,
	connect.CodeNotFound:          http.StatusNotFound,
	connect.CodeResourceExhausted: http.StatusInsufficientStorage,
}

// Fail answers a plain request with the status that fits err.
func Fail(w http.ResponseWriter, err error) {
	coded, _ := errors.AsType[*connect.Error](Classify(err))
	status, ok := statuses[coded.Code()]
	if !ok {
		status = http.StatusInternalServerError
	}
	Refuse(w, status, coded.Message())
}

// Refuse answers a plain request with an api.Error.
func Refuse(w http.ResponseWriter, status int, message string) {
	Reply(w, status, api.Error{Code: status, Message: message})
}

// Reply answers with body as JSON.
func Reply(w http.ResponseWriter, status int, body any) {
	data, err := json.Marshal(body)
	if err != nil {
		Refuse(w, http.StatusInternalServerError, err.Error())
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(data)))
	w.WriteHeader(status)
	_, _ = w.Write(data) // fails only if the client has gone
}

// maxJSON bounds the body of a plain JSON request.
const maxJSON = 4 << 20

// Decode reads a JSON request into v. Unknown fields are skipped, since a host
// may be newer than the envd in a snapshot.
func Decode(w http.ResponseWriter, r *http.Request, v any) error {
	data, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxJSON))
	if err == nil {
		err = json.Unmarshal(data, v)
	}
	if err != nil {
		return Errorf(connect.CodeInvalidArgument, "read the request body: %w", err)
	}
	return nil
}

// KeepaliveInterval is how long a stream may stay silent.
func KeepaliveInterval(h http.Header) time.Duration {
	seconds, err := strconv.ParseInt(h.Get("Keepalive-Ping-Interval"), 10, 32)
	if err != nil || seconds <= 0 {
		seconds = 90
	}
	return time.Duration(seconds) * time.Second
}
