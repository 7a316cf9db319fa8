package machine

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"strings"

	"agentenv/envd/api"
)

// DialLoopback connects, through envd, to a port on the guest's loopback.
func (m *Machine) DialLoopback(ctx context.Context, port uint16) (_ *Conn, err error) {
	conn, err := m.dial(ctx, api.Port)
	if err != nil {
		return nil, err
	}
	cancelled := context.AfterFunc(ctx, func() { conn.Close() })
	defer func() {
		if !cancelled() && err == nil {
			err = ctx.Err()
		}
		if err != nil {
			conn.Close()
		}
	}()
	if err := writeControl(conn, fmt.Sprintf("%s?port=%d", api.RouteDial, port), nil); err != nil {
		return nil, err
	}
	head, err := readHead(conn)
	if err != nil {
		return nil, err
	}
	if !strings.HasPrefix(head, "HTTP/1.1 101") {
		return nil, fmt.Errorf("nothing listens on port %d", port)
	}
	conn.port, conn.reusable = port, true
	return conn, nil
}

// readHead reads a reply's head and not a byte of the stream that follows it.
func readHead(conn net.Conn) (string, error) {
	head, b := make([]byte, 0, 256), make([]byte, 1)
	for !bytes.HasSuffix(head, []byte("\r\n\r\n")) && len(head) < maxReply {
		if _, err := io.ReadFull(conn, b); err != nil {
			return "", err
		}
		head = append(head, b[0])
	}
	return string(head), nil
}
