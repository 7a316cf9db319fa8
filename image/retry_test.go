package image

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/image/imagetest"
)

// cutter lets through some of a body, calls then, and drops the connection.
type cutter struct {
	http.ResponseWriter
	left int
	then func()
}

func (c *cutter) Write(p []byte) (int, error) {
	n, err := c.ResponseWriter.Write(p[:min(len(p), c.left)])
	if c.left -= n; n < len(p) && err == nil {
		_ = http.NewResponseController(c.ResponseWriter).Flush()
		if c.then != nil {
			c.then()
		}
		panic(http.ErrAbortHandler)
	}
	return n, err
}

func TestRetries(t *testing.T) {
	r := imagetest.StartRegistry(t)
	big := r.Push(t, "app", app).Layers[0].Digest
	// through pulls through a proxy that passes m the count of requests for that path.
	through := func(t *testing.T, m func(try int, w http.ResponseWriter, req *http.Request, next http.Handler)) (*Image, error) {
		var tries sync.Map
		return pull(t, front(t, r, func(w http.ResponseWriter, req *http.Request, next http.Handler) {
			n, _ := tries.LoadOrStore(req.URL.Path, new(atomic.Int32))
			m(int(n.(*atomic.Int32).Add(1)), w, req, next)
		})+"/app", nil)
	}
	isBig := func(req *http.Request) bool { return strings.HasSuffix(req.URL.Path, big) }

	t.Run("every request fails at first", func(t *testing.T) {
		holds(t, app)(through(t, func(try int, w http.ResponseWriter, req *http.Request, next http.Handler) {
			switch try {
			case 1:
				w.WriteHeader(http.StatusServiceUnavailable)
			case 2:
				w.WriteHeader(http.StatusTooManyRequests)
			case 3:
				panic(http.ErrAbortHandler)
			case 4:
				next.ServeHTTP(&cutter{ResponseWriter: w, left: 10}, req)
			default:
				next.ServeHTTP(w, req)
			}
		}))
	})
	t.Run("more cuts than attempts", func(t *testing.T) { // it ends only if each resumes
		holds(t, app)(through(t, func(_ int, w http.ResponseWriter, req *http.Request, next http.Handler) {
			next.ServeHTTP(&cutter{ResponseWriter: w, left: 50_000}, req)
		}))
	})
	t.Run("no ranges", func(t *testing.T) {
		holds(t, app)(through(t, func(try int, w http.ResponseWriter, req *http.Request, next http.Handler) {
			req.Header.Del("Range")
			next.ServeHTTP(&cutter{ResponseWriter: w, left: try * 400_000}, req)
		}))
	})
	t.Run("stalls", func(t *testing.T) {
		defer func(was time.Duration) { patience.stall = was }(patience.stall)
		patience.stall = 500 * time.Millisecond
		holds(t, app)(through(t, func(try int, w http.ResponseWriter, req *http.Request, next http.Handler) {
			hang := func() { <-req.Context().Done() }
			switch {
			case isBig(req) && try == 1:
				hang()
			case isBig(req) && try == 2:
				next.ServeHTTP(&cutter{w, 100_000, hang}, req)
			default:
				next.ServeHTTP(w, req)
			}
		}))
	})

	for word, c := range map[string]struct {
		kind  error
		fault middleware
	}{
		"cut off after 1000 of": {ErrInvalid, func(w http.ResponseWriter, req *http.Request, next http.Handler) {
			next.ServeHTTP(&cutter{ResponseWriter: w}, req)
		}},
		"another part": {ErrInvalid, func(w http.ResponseWriter, req *http.Request, next http.Handler) {
			req.Header.Set("Range", "bytes=5-")
			next.ServeHTTP(w, req)
		}},
		"502 Bad Gateway (tried 6 times)": {nil, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
			http.Error(w, secret, http.StatusBadGateway)
		}},
		"left alone for 1h": {nil, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
			w.Header().Set("Retry-After", "3600")
			w.WriteHeader(http.StatusTooManyRequests)
		}},
		"cannot reach 127.0.0.1:1:": {nil, func(w http.ResponseWriter, req *http.Request, _ http.Handler) {
			http.Redirect(w, req, "http://127.0.0.1:1/blob?signature=s3cr3t", http.StatusTemporaryRedirect) // our namespace's
		}},
	} {
		t.Run(word, func(t *testing.T) {
			img, err := through(t, func(try int, w http.ResponseWriter, req *http.Request, next http.Handler) {
				switch {
				case !isBig(req):
					next.ServeHTTP(w, req)
				case try == 1:
					next.ServeHTTP(&cutter{ResponseWriter: w, left: 1000}, req)
				default:
					c.fault(w, req, next)
				}
			})
			must(t, err)
			_, err = readLayer(t, img.Layers[0], 1<<30)
			fails(t, err, c.kind, "layer "+big, word)
		})
	}
}

func TestARegistryThatIsNotThereIsNotWaitedFor(t *testing.T) {
	gone := httptest.NewServer(nil)
	gone.Close()
	_, err := pull(t, gone.Listener.Addr().String()+"/app", nil)
	fails(t, err, nil, "cannot reach", "refused")
	if strings.Contains(err.Error(), "tried") {
		t.Errorf("it was retried: %v", err)
	}
}

func TestFailuresBeforeTheFirstAnswer(t *testing.T) {
	const troubled = "troubled.test" // never looked up: each case is its dialer
	r := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("WWW-Authenticate", `Bearer realm="https://`+troubled+`/token"`)
		w.WriteHeader(http.StatusUnauthorized)
	}))
	defer r.Close()
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer silent.Close()
	dial := func(d net.Dialer, address string) func() (net.Conn, error) {
		return func() (net.Conn, error) { return d.Dial("tcp", address) }
	}
	lookup := func(err *net.DNSError) func() (net.Conn, error) {
		return func() (net.Conn, error) { return nil, &net.OpError{Op: "dial", Net: "tcp", Err: err} }
	}
	was := connections
	defer func() { connections = was }()
	for word, c := range map[string]struct {
		dial    func() (net.Conn, error)
		retried bool
	}{
		"i/o timeout":           {dial(net.Dialer{Deadline: time.Unix(1, 0)}, silent.Addr().String()), true},
		"TLS handshake timeout": {dial(net.Dialer{}, silent.Addr().String()), true},
		"server misbehaving":    {lookup(&net.DNSError{Err: "server misbehaving", IsTemporary: true}), true},
		"no such host":          {lookup(&net.DNSError{Err: "no such host", IsNotFound: true}), false},
		"connection refused":    {dial(net.Dialer{}, "127.0.0.1:1"), false}, // our namespace's
	} {
		connections = was.Clone()
		connections.Proxy, connections.TLSHandshakeTimeout = nil, 10*time.Millisecond
		connections.DialContext = func(_ context.Context, network, address string) (net.Conn, error) {
			if address == r.Listener.Addr().String() {
				return net.Dial(network, address)
			}
			return c.dial()
		}
		for request, host := range map[string]string{"ping": troubled, "token": r.Listener.Addr().String()} {
			t.Run(word+" for the "+request, func(t *testing.T) {
				_, err := pull(t, host+"/app", nil)
				fails(t, err, nil, troubled, word)
				if strings.Contains(err.Error(), "tried 6 times") != c.retried {
					t.Errorf("got %v, want retries: %v", err, c.retried)
				}
			})
		}
	}
}

func TestTLS(t *testing.T) {
	r := imagetest.StartRegistry(t)
	r.Push(t, "library/app", app)
	var downgrade atomic.Bool
	s := httptest.NewUnstartedServer(middleware(func(w http.ResponseWriter, req *http.Request, next http.Handler) {
		switch {
		case downgrade.Load():
			http.Redirect(w, req, "http://"+r.Host+req.URL.Path, http.StatusTemporaryRedirect)
		case req.ProtoMajor != 2:
			t.Errorf("spoken to in %s", req.Proto)
		default:
			next.ServeHTTP(&cutter{ResponseWriter: w, left: 300_000}, req)
		}
	}).before(r))
	s.EnableHTTP2 = true
	s.StartTLS()
	defer s.Close()
	via := func(mirror string) (*Image, error) {
		return Registries{Mirrors: map[string]string{"docker.io": mirror}}.Open(t.Context(), "app", nil)
	}

	_, err := via(s.URL)
	fails(t, err, nil, "cannot trust", "unknown authority")
	_, err = via("https://" + r.Host)
	fails(t, err, nil, "speaks plain HTTP")

	defer func(was *http.Transport) { connections = was }(connections)
	connections = connections.Clone()
	connections.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
	connections.TLSClientConfig.RootCAs.AddCert(s.Certificate())
	connections.TLSNextProto = nil
	holds(t, app)(via(s.URL))
	downgrade.Store(true)
	_, err = via(s.URL)
	fails(t, err, nil, r.Host+" over plain HTTP")
}
