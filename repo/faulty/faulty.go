// Package faulty is an HTTP proxy that makes an object store slow or unreliable, and counts what passes.
package faulty

import (
	"bytes"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Fault is what goes wrong with one request.
type Fault int

// The faults.
const (
	None       Fault = iota
	Cut              // the reply breaks off part of the way through its body
	Flip             // a byte of the reply's body is changed
	FlipUpload       // a byte of the request's body is changed
	Fail             // the answer is 503, and the store is not asked
	Lose             // the store does the work, and its reply is lost
	Stall            // nothing happens until the rule is changed
)

// Rule chooses each request's fault. It may also change the request, though not what is signed.
type Rule func(*http.Request) Fault

// Always gives a fault to each request that Match(method, part) finds.
func Always(fault Fault, method, part string) Rule { return Every(1, fault, method, part) }

// Every is Always for only the first of each n such requests.
func Every(n int, fault Fault, method, part string) Rule {
	return counting(fault, method, part, func(i int) bool { return i%n == 0 })
}

// First is Always for only the first n such requests.
func First(n int, fault Fault, method, part string) Rule {
	return counting(fault, method, part, func(i int) bool { return i < n })
}

func counting(fault Fault, method, part string, due func(int) bool) Rule {
	var seen atomic.Int64
	return func(req *http.Request) Fault {
		if Match(req, method, part) && due(int(seen.Add(1)-1)) {
			return fault
		}
		return None
	}
}

// Match reports whether a request has a method, and part in its path or query. Either may be empty.
func Match(req *http.Request, method, part string) bool {
	return (method == "" || req.Method == method) && strings.Contains(req.URL.RequestURI(), part)
}

// Count is the traffic for one kind of object.
type Count struct {
	Requests, Faults int64
	Down, Up         int64 // bytes of bodies, from the store and to it
}

// Listings stands for the kind of a request that is not about one object.
const Listings = "listings"

// Proxy listens on loopback.
type Proxy struct {
	URL string

	store     *url.URL
	server    *http.Server
	transport *http.Transport

	mu      sync.Mutex
	latency time.Duration
	rule    Rule
	changed chan struct{} // closed when rule is
	counts  map[string]Count
	random  *rand.Rand
	dials   int
}

// Start starts a proxy, with no faults, for the store at a URL.
func Start(store string) (*Proxy, error) {
	target, err := url.Parse(store)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	p := &Proxy{
		URL: "http://" + listener.Addr().String(), store: target,
		transport: &http.Transport{MaxIdleConnsPerHost: 256, DisableCompression: true},
		changed:   make(chan struct{}), counts: map[string]Count{}, random: rand.New(rand.NewPCG(1, 1)),
	}
	p.server = &http.Server{Handler: http.HandlerFunc(p.serve), ConnState: func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			p.locked(func() { p.dials++ })
		}
	}}
	go func() { _ = p.server.Serve(listener) }() // it ends with Close
	return p, nil
}

// Close stops the proxy and ends its requests.
func (p *Proxy) Close() error {
	defer p.transport.CloseIdleConnections()
	defer p.SetRule(nil)
	return p.server.Close()
}

func (p *Proxy) locked(fn func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	fn()
}

// SetLatency delays each later request.
func (p *Proxy) SetLatency(d time.Duration) { p.locked(func() { p.latency = d }) }

// SetRule sets the rule, which may be nil, and lets stalled requests go on.
func (p *Proxy) SetRule(rule Rule) {
	p.locked(func() {
		close(p.changed)
		p.rule, p.changed = rule, make(chan struct{})
	})
}

// Counts returns the traffic since the last Reset, by the objects' directory, such as "layers".
func (p *Proxy) Counts() (counts map[string]Count) {
	p.locked(func() { counts = maps.Clone(p.counts) })
	return counts
}

// Total adds up Counts.
func (p *Proxy) Total() (total Count) {
	for _, c := range p.Counts() {
		total = total.plus(c)
	}
	return total
}

// Connections returns how many have been made to the proxy since the last Reset.
func (p *Proxy) Connections() (n int) {
	p.locked(func() { n = p.dials })
	return n
}

// Reset zeroes the counts.
func (p *Proxy) Reset() { p.locked(func() { p.counts, p.dials = map[string]Count{}, 0 }) }

func (c Count) plus(d Count) Count {
	return Count{c.Requests + d.Requests, c.Faults + d.Faults, c.Down + d.Down, c.Up + d.Up}
}

func (p *Proxy) count(req *http.Request, c Count) {
	kind := Listings
	if strings.Count(strings.Trim(req.URL.Path, "/"), "/") >= 2 {
		kind = path.Base(path.Dir(req.URL.Path))
	}
	p.locked(func() { p.counts[kind] = p.counts[kind].plus(c) })
}

func (p *Proxy) serve(w http.ResponseWriter, req *http.Request) {
	p.mu.Lock()
	latency, rule, changed, luck := p.latency, p.rule, p.changed, p.random.Uint32()
	p.mu.Unlock()
	fault := None
	if rule != nil {
		fault = rule(req)
	}
	p.count(req, Count{Requests: 1, Faults: int64(min(fault, 1)), Up: max(req.ContentLength, 0)})
	time.Sleep(latency)
	out := req.Clone(req.Context()) // it keeps the Host, which is signed
	out.RequestURI, out.URL.Scheme, out.URL.Host = "", p.store.Scheme, p.store.Host
	switch fault {
	case Fail:
		_, _ = io.Copy(io.Discard, req.Body)
		http.Error(w, "the store is made to fail", http.StatusServiceUnavailable)
		return
	case Stall:
		if req.ContentLength > 0 { // a hang-up shows only once the body has been read
			out.Body = io.NopCloser(bytes.NewReader(readAll(req.Body)))
		}
		select {
		case <-changed:
		case <-req.Context().Done():
			return
		}
	case FlipUpload:
		if req.ContentLength > 0 {
			out.Body = io.NopCloser(bytes.NewReader(flip(readAll(req.Body), luck)))
		}
	}
	resp, err := p.transport.RoundTrip(out)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	defer resp.Body.Close()
	var body io.Reader = resp.Body
	switch fault {
	case Lose:
		panic(http.ErrAbortHandler)
	case Flip:
		body = bytes.NewReader(flip(readAll(body), luck))
	case Cut:
		data := readAll(body)
		body = bytes.NewReader(data[:int(luck)%max(len(data), 1)])
	}
	maps.Copy(w.Header(), resp.Header)
	w.WriteHeader(resp.StatusCode)
	buf := buffers.Get().(*[256 << 10]byte)
	defer buffers.Put(buf)
	if _, err := io.CopyBuffer(counted{p, req, w}, body, buf[:]); err != nil || fault == Cut {
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	}
}

var buffers = sync.Pool{New: func() any { return new([256 << 10]byte) }}

// counted counts bytes before they are sent, so that whoever has them finds them counted.
type counted struct {
	p   *Proxy
	req *http.Request
	w   io.Writer
}

func (c counted) Write(b []byte) (int, error) {
	c.p.count(c.req, Count{Down: int64(len(b))})
	return c.w.Write(b)
}

func readAll(r io.Reader) []byte {
	data, err := io.ReadAll(r)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	return data
}

func flip(data []byte, luck uint32) []byte {
	if len(data) > 0 {
		data[int(luck>>3)%len(data)] ^= 1 << (luck % 8)
	}
	return data
}
