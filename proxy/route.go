package proxy

import (
	"bytes"
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode"

	"github.com/valyala/fasthttp"

	"agentenv/envd/api"
	"agentenv/sandbox"
	"agentenv/sandbox/machine"
	"agentenv/team"
)

const (
	headerSandboxID    = "E2b-Sandbox-Id"
	headerSandboxPort  = "E2b-Sandbox-Port"
	headerAccessToken  = "X-Access-Token"
	headerTrafficToken = "E2b-Traffic-Access-Token"
	headerAPIKey       = "X-Api-Key"
	headerOriginalHost = "X-Forwarded-Host"

	dialTimeout = 30 * time.Second
)

// The SDKs look for these words.
const (
	notFound    = "The sandbox was not found"
	portNotOpen = "The sandbox is running but port is not open"
)

// destination is a guest's port, or the API if it is zero.
type destination struct {
	sandboxID string
	port      uint16
}

// splitHost takes apart a host name that begins with PORT-ID and a dot.
func splitHost(host []byte) (id, port []byte, ok bool) {
	label, _, dotted := bytes.Cut(host, []byte("."))
	port, id, _ = bytes.Cut(label, []byte("-"))
	ok = dotted && len(id) > 0 && len(port) > 0
	for i, b := range label {
		digit, letter := '0' <= b && b <= '9', 'a' <= b|0x20 && b|0x20 <= 'z'
		ok = ok && (digit || i == len(port) || i > len(port) && letter)
	}
	return id, port, ok
}

// route goes by name, and failing that by a signed URL's signature.
// last is the sandbox of the connection's last request, which saves copying its id.
func (s *Server) route(h *fasthttp.RequestHeader, last string) (destination, *refusal) {
	to, refused := routeByName(h, last)
	if to.sandboxID == "" && refused == nil && !isPreflight(h) {
		if _, ok := parseSignedURL(h.Method(), h.RequestURI()); ok {
			return s.routeBySignature(h)
		}
	}
	return to, refused
}

// routeByName goes by host name, and then by headers.
func routeByName(h *fasthttp.RequestHeader, last string) (destination, *refusal) {
	id, port, named := splitHost(h.Host())
	if !named {
		id, port = h.Peek(headerSandboxID), h.Peek(headerSandboxPort)
	}
	if len(id) == 0 {
		return destination{}, nil
	}
	number, err := strconv.ParseUint(string(port), 10, 16)
	if err != nil || number == 0 {
		return destination{}, refuse(fasthttp.StatusBadRequest, "the sandbox port %.20q is not a number from 1 to 65535", port)
	}
	if number == api.Port && isPreflight(h) { // answered here, so that a page may go on to hear that the sandbox is gone
		return destination{}, nil
	}
	if named && bytes.ContainsFunc(id, unicode.IsUpper) {
		id = bytes.ToLower(id)
	}
	if string(id) != last {
		last = string(id)
	}
	return destination{last, uint16(number)}, nil
}

func same(given []byte, secret string) bool {
	return subtle.ConstantTimeCompare(given, []byte(secret)) == 1
}

// mayEnter leaves envd's port to envd's own check.
func mayEnter(h *fasthttp.RequestHeader, to destination, info *sandbox.Info) bool {
	return !info.Private || to.port == api.Port || same(h.Peek(headerTrafficToken), info.TrafficToken)
}

// mayWake stands in for envd's own check, which a paused guest cannot make.
func mayWake(h *fasthttp.RequestHeader, to destination, info sandbox.Info) bool {
	if to.port != api.Port || same(h.Peek(headerAccessToken), info.AccessToken) {
		return true
	}
	url, ok := parseSignedURL(h.Method(), h.RequestURI())
	return ok && url.signedWith(info.AccessToken) && !url.expired()
}

// connect checks the request's right to its destination, and dials it as g.
func (s *Server) connect(g *guest, h *fasthttp.RequestHeader, to destination) *refusal {
	if s.sandboxes == nil {
		return s.lookElsewhere(g, h, to, sandbox.ErrNotFound)
	}
	info, err := s.sandboxes.Get(to.sandboxID)
	if err != nil {
		return s.lookElsewhere(g, h, to, err)
	}
	if !mayEnter(h, to, &info) {
		return to.refuse(fasthttp.StatusForbidden, "The sandbox is private, and the "+headerTrafficToken+" header is missing or wrong")
	}
	// A pause may come between finding the machine and dialling it.
	for range 3 {
		var vm *machine.Machine
		vm, err = s.sandboxes.Serving(to.sandboxID)
		if errors.Is(err, sandbox.ErrPaused) && info.AutoResume {
			if !mayWake(h, to, info) {
				return to.refuse(fasthttp.StatusUnauthorized, "The sandbox is paused, and only its access token wakes it")
			}
			vm, err = s.sandboxes.Wake(to.sandboxID)
		}
		if err != nil {
			break
		}
		*g = guest{vm: vm, tryLoopback: !info.HideLoopback}
		if g.conn = vm.Reuse(to.port, isRepeatable(h)); g.conn != nil {
			g.socket, g.reused = g.conn, true
		} else {
			err = g.dial(to.port)
		}
		if err == nil {
			return g.prepare(to, &info.Options, h.Host())
		}
		if !errors.Is(err, machine.ErrStopped) {
			return to.badPort(portNotOpen)
		}
	}
	return s.lookElsewhere(g, h, to, err)
}

// guest is a connection to a guest's port, or to the node that has the guest, for one request.
type guest struct {
	socket // conn, or TLS over it
	conn   *machine.Conn
	reused bool     // conn has carried a request before
	node   NodeConn // in place of conn

	vm          *machine.Machine
	tryLoopback bool
	mask        string // the Host to send in place of the client's, if any
}

func (g *guest) dial(port uint16) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	defer cancel()
	g.conn, err = g.vm.Dial(ctx, port)
	if g.tryLoopback && errors.Is(err, syscall.ECONNREFUSED) {
		g.conn, err = g.vm.DialLoopback(ctx, port)
	}
	g.socket, g.reused = g.conn, false
	return err
}

// prepare applies a sandbox's options for its ports, none of which is for envd's.
func (g *guest) prepare(to destination, options *sandbox.Options, host []byte) (refused *refusal) {
	if g.mask = maskFor(to, options); to.port != api.Port && slices.Contains(options.HTTPSPorts, to.port) {
		g.socket, refused = to.dialTLS(g.conn, cmp.Or(g.mask, string(host)))
	}
	return refused
}

func maskFor(to destination, options *sandbox.Options) string {
	if options.MaskHost == "" || to.port == api.Port {
		return ""
	}
	return strings.ReplaceAll(options.MaskHost, "${PORT}", strconv.Itoa(int(to.port)))
}

// recycle gives up the connection between two requests.
func (g *guest) recycle() {
	if g.node != nil {
		g.node.Recycle()
		return
	}
	if plain(g.socket) == nil { // the next request would begin a handshake
		_ = g.SetLinger(0) // it fails only if it is closed already
		g.Close()
		return
	}
	g.conn.Recycle()
}

func (to destination) badPort(message string) *refusal {
	return &refusal{Code: fasthttp.StatusBadGateway, Message: message, SandboxID: to.sandboxID, Port: to.port}
}

func (to destination) refuse(code int, message string) *refusal {
	return &refusal{Code: code, Message: message, SandboxID: to.sandboxID}
}

// absent is the reply for a sandbox that is not running. Anyone may ask, so the
// cause, which may quote the guest's console, is left to the API.
func (to destination) absent(err error) *refusal {
	switch {
	case errors.Is(err, sandbox.ErrNotFound), errors.Is(err, sandbox.ErrPaused), errors.Is(err, machine.ErrStopped):
		return to.refuse(fasthttp.StatusBadGateway, notFound)
	case sandbox.LostToMemory(err):
		return to.refuse(fasthttp.StatusBadGateway, notFound+": the node ran out of memory and killed it, through no fault of its commands; its info has the figures")
	case errors.Is(err, sandbox.ErrLost):
		return to.refuse(fasthttp.StatusBadGateway, notFound+": it was lost, and its info says why")
	case errors.Is(err, sandbox.ErrClosed):
		return to.refuse(fasthttp.StatusServiceUnavailable, "The server is shutting down")
	case errors.Is(err, machine.ErrNoMemory):
		return to.refuse(fasthttp.StatusServiceUnavailable, "The sandbox is paused, and the node is too short of memory to resume it; try again later")
	case errors.Is(err, team.ErrQuota):
		return to.refuse(fasthttp.StatusTooManyRequests, "The sandbox is paused, and its team's quota has no room to resume it")
	default:
		return to.refuse(fasthttp.StatusBadGateway, "The sandbox is paused and could not be woken; connecting to it says why")
	}
}
