package envd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"sync"

	"agentenv/envd/wire"
)

const switching = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"

// dial serves api.RouteDial.
func dial(w http.ResponseWriter, r *http.Request) {
	port, err := strconv.ParseUint(r.URL.Query().Get("port"), 10, 16)
	if err != nil || port == 0 {
		wire.Refuse(w, http.StatusBadRequest, "port must be a number from 1 to 65535")
		return
	}
	host := hostConnOf(r)
	service, err := dialLoopback(host.ctx, uint16(port))
	if err != nil {
		wire.Refuse(w, http.StatusBadGateway, fmt.Sprintf("port %d is not open: %v", port, err))
		return
	}
	defer service.Close()
	_, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		wire.Fail(w, err)
		return
	}
	defer host.Close()
	defer context.AfterFunc(host.ctx, func() { service.Close() })()
	if _, err := io.WriteString(host, switching); err != nil {
		return
	}
	early := io.LimitReader(buffered, int64(buffered.Reader.Buffered()))
	var upstream sync.WaitGroup
	upstream.Go(func() {
		// A service that has stopped reading may still be answering.
		if readErr, _ := relay(service, io.MultiReader(early, host)); readErr != nil {
			host.Close()
		}
	})
	if readErr, writeErr := relay(host.TCPConn, service); readErr != nil || writeErr != nil {
		host.Close()
	}
	upstream.Wait()
}

func dialLoopback(ctx context.Context, port uint16) (*net.TCPConn, error) {
	dialer := net.Dialer{KeepAlive: -1}
	var first error
	for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		c, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr, port))
		if err == nil {
			return c, nil
		}
		if first == nil {
			first = err
		}
	}
	return nil, first
}

// relay copies one direction and passes its end on. Unlike io.Copy it tells
// which side failed.
func relay(to *net.TCPConn, from io.Reader) (readErr, writeErr error) {
	buf := make([]byte, 64<<10)
	for {
		n, err := from.Read(buf)
		if n > 0 {
			if _, err := to.Write(buf[:n]); err != nil {
				return nil, err
			}
		}
		if errors.Is(err, io.EOF) {
			return nil, to.CloseWrite()
		}
		if err != nil {
			return err, nil
		}
	}
}
