package link

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/internal/testenv"
	"agentenv/internal/trust"
)

var must = testenv.Must

func TestMain(m *testing.M) {
	dialTimeout, quietFor = 2*time.Second, 50*time.Millisecond
	m.Run()
}

// peer echoes a word. It waits for release on "wait", hangs up on "die", and fails on "fail".
type peer struct {
	Peer
	links   *Links
	deaf    sync.RWMutex // while it is held, no handshake is answered
	release chan struct{}
	calls   atomic.Int32
	conns   sync.Map
}

func newPeer(t *testing.T) *peer {
	secret, err := trust.New(strings.Repeat("s", trust.MinLength))
	must(t, err)
	p := &peer{links: New(secret), release: make(chan struct{})}
	t.Cleanup(p.links.Close)
	config := secret.Server("peer")
	config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		p.deaf.RLock()
		defer p.deaf.RUnlock()
		p.conns.Store(hello.Conn, nil)
		return secret.Server("peer"), nil
	}
	l, err := tls.Listen("tcp", "127.0.0.1:0", config)
	must(t, err)
	t.Cleanup(func() { l.Close() })
	p.Peer = Peer{"peer", l.Addr().String()}
	go func() { _ = fasthttp.Serve(l, Handler(p.echo)) }()
	return p
}

func (p *peer) echo(c *fasthttp.RequestCtx, word string) (string, error) {
	switch p.calls.Add(1); word {
	case "wait":
		<-p.release
	case "die":
		c.Conn().Close()
	case "fail":
		return "", &Failure{409, "no"}
	}
	return word, nil
}

func (p *peer) say(ctx context.Context, word string) (err error) {
	var said string
	if err = p.links.To(p.Peer).Call(ctx, "/", word, &said); err == nil && said != word {
		err = errors.New("it said " + said)
	}
	return err
}

func TestErrorsSayWhetherThePeerMayHaveActed(t *testing.T) {
	p := newPeer(t)
	must(t, p.say(t.Context(), "one"))
	if failure, _ := errors.AsType[*Failure](p.say(t.Context(), "fail")); failure == nil || *failure != (Failure{409, "no"}) {
		t.Errorf("a failure came as %v", failure)
	}
	if err := p.say(t.Context(), "die"); !errors.Is(err, ErrNoReply) || p.calls.Load() != 3 {
		t.Errorf("a hang-up gave %v after %d calls", err, p.calls.Load())
	}

	// An idle connection that the peer has closed is not tried.
	must(t, p.say(t.Context(), "two"))
	p.conns.Range(func(conn, _ any) bool {
		conn.(net.Conn).Close()
		return true
	})
	must(t, p.say(t.Context(), "three"))

	p.Address = "127.0.0.1:1"
	if err := p.say(t.Context(), "four"); !errors.Is(err, ErrNotSent) {
		t.Errorf("a refused connection gave %v", err)
	}
}

func TestOnlySilenceEndsALongRequest(t *testing.T) {
	p := newPeer(t)
	defer close(p.release)
	time.AfterFunc(10*quietFor, func() { p.release <- struct{}{} })
	must(t, p.say(t.Context(), "wait"))

	p.deaf.Lock()
	if err := p.say(t.Context(), "wait"); !errors.Is(err, ErrNoReply) {
		t.Errorf("a peer that fell silent gave %v", err)
	}
	if err := p.say(t.Context(), "next"); !errors.Is(err, ErrNotSent) || !p.links.To(p.Peer).Silent() {
		t.Errorf("the next request gave %v", err)
	}
	p.deaf.Unlock()
	testenv.Eventually(t, func() error { return p.say(t.Context(), "back") })
}
