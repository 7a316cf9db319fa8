package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"agentenv/internal/ident"
	"agentenv/vmm/jail"
)

// qmp is one conversation with QEMU's monitor.
type qmp struct {
	id      string // marks its replies
	out     *json.Encoder
	in      *json.Decoder
	resumed bool // the RESUME event has been seen
}

type message struct {
	ID     string          `json:"id"`
	Event  string          `json:"event"`
	Return json.RawMessage `json:"return"`
	Error  *struct {
		Desc string `json:"desc"`
	} `json:"error"`
}

// withMonitor gives talk a connection and an id of its own, so that an abandoned
// reply, which QEMU sends to whoever is connected, is never taken for the next one.
func (v *vm) withMonitor(ctx context.Context, talk func(*qmp) error) error {
	conn, err := jail.DialStaged(ctx, filepath.Join(v.dir, socketFile))
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	q := &qmp{id: ident.New(), out: json.NewEncoder(conn), in: json.NewDecoder(io.LimitReader(conn, 1<<20))}
	if _, err = q.next(); err == nil { // the greeting
		_, err = q.execute("qmp_capabilities", nil)
	}
	if err == nil {
		err = talk(q)
	}
	if err != nil {
		return fmt.Errorf("QEMU's monitor: %w", errors.Join(ctx.Err(), err))
	}
	return nil
}

func (v *vm) execute(ctx context.Context, command string, arguments map[string]any) error {
	return v.withMonitor(ctx, func(q *qmp) error {
		_, err := q.execute(command, arguments)
		return err
	})
}

func (q *qmp) next() (m message, err error) {
	err = q.in.Decode(&m)
	q.resumed = q.resumed || m.Event == "RESUME"
	return m, err
}

func (q *qmp) execute(command string, arguments map[string]any) (json.RawMessage, error) {
	request := map[string]any{"execute": command, "id": q.id}
	if arguments != nil {
		request["arguments"] = arguments
	}
	if err := q.out.Encode(request); err != nil {
		return nil, err
	}
	for {
		switch m, err := q.next(); {
		case err != nil:
			return nil, fmt.Errorf("%s: %w", command, err)
		case m.ID != q.id:
		case m.Error != nil:
			return nil, fmt.Errorf("%s: %s", command, m.Error.Desc)
		case m.Return != nil:
			return m.Return, nil
		}
	}
}

func (q *qmp) status() (string, error) {
	reply, err := q.execute("query-status", nil)
	if err != nil {
		return "", err
	}
	var vm struct{ Status string }
	err = json.Unmarshal(reply, &vm)
	return vm.Status, err
}

func (q *qmp) awaitRunning() error {
	status, err := q.status()
	for err == nil && status != "running" && !q.resumed {
		_, err = q.next()
	}
	return err
}
