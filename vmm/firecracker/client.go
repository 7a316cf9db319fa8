package firecracker

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"syscall"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"agentenv/vmm/jail"
)

type request struct {
	method, path string
	body, reply  any // either may be nil
}

func put(path string, body any) request {
	return request{method: http.MethodPut, path: path, body: body}
}

// call makes requests in turn. A failure ends the connection, so that an
// abandoned reply is never taken for the next one.
func (v *vm) call(ctx context.Context, requests ...request) (err error) {
	if v.conn == nil {
		if v.conn, err = v.dial(ctx); err != nil {
			return err
		}
	}
	conn := v.conn
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer func() {
		if !stop() || err != nil {
			conn.Close()
			v.conn = nil
		}
	}()
	replies := bufio.NewReader(conn)
	for _, r := range requests {
		if err := r.exchange(conn, replies); err != nil {
			return fmt.Errorf("firecracker %s %s: %w", r.method, r.path, errors.Join(ctx.Err(), err))
		}
	}
	return nil
}

func (r request) exchange(w io.Writer, replies *bufio.Reader) (err error) {
	var body []byte
	if r.body != nil {
		if body, err = json.Marshal(r.body); err != nil {
			return err
		}
	}
	req, err := http.NewRequest(r.method, "http://localhost"+r.path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	if err := req.Write(w); err != nil {
		return err
	}
	resp, err := http.ReadResponse(replies, req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusNoContent {
		return nil
	}
	answer := json.NewDecoder(io.LimitReader(resp.Body, 64<<10))
	if resp.StatusCode == http.StatusOK && r.reply != nil {
		return answer.Decode(r.reply)
	}
	var fault models.Error
	_ = answer.Decode(&fault) // the status stands without it
	return fmt.Errorf("status %d: %s", resp.StatusCode, fault.FaultMessage)
}

// dial waits for a new process's socket. Firecracker cannot inherit one and
// gives no sign when it listens.
func (v *vm) dial(ctx context.Context) (net.Conn, error) {
	for start := time.Now(); ; {
		conn, err := jail.DialStaged(ctx, filepath.Join(v.dir, socketFile))
		if err == nil {
			v.CloseAtExit(conn)
			return conn, nil
		}
		if !errors.Is(err, syscall.ENOENT) && !errors.Is(err, syscall.ECONNREFUSED) {
			return nil, err
		}
		select {
		case <-time.After(100*time.Microsecond + time.Since(start)/10):
		case <-v.Done():
			return nil, err
		case <-ctx.Done():
			return nil, errors.Join(ctx.Err(), err)
		}
	}
}
