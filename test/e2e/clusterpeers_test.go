package e2e

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/trust"
	"agentenv/repo"
)

// peerRig is three nodes that can fetch from each other, and a template that is in the store.
type peerRig struct {
	*rig
	// lying has a bit changed in each reply of the last node's.
	lying atomic.Bool
}

// What it reads is on the disk alone, and is checked.
const peerCommand = "python3 -c 'import json' && cksum wanted | diff - sum"

func newPeerRig(t *testing.T) *peerRig {
	r := &peerRig{rig: newEmptyRig(t)}
	for range 3 {
		r.addMember("--p2p")
	}
	last := r.members[2]
	last.args = append(last.args, "--p2p-listen", "127.0.0.1:8002", "--advertise", last.host.Addr().String())
	r.startMembers()
	r.standBefore(last)
	first := r.members[0]
	steps := runSteps("head -c 8M /dev/urandom >wanted && cksum wanted >sum")
	equal(t, first.awaitBuild(first.startBuild("mine", steps), func(buildStatus) bool { return false }).Status, "ready")
	return r
}

// standBefore takes the address that a node advertises, with the cluster's secret, and passes its peers' requests on.
func (r *peerRig) standBefore(m *member) {
	secret, err := trust.Load(r.flags[slices.Index(r.flags, "--cluster-secret-file")+1])
	must(r.t, err)
	behind := from(m.host)
	behind.TLSClientConfig, behind.ForceAttemptHTTP2 = secret.Client(m.id), true
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "https", Host: "127.0.0.1:8002"})
	proxy.Transport = behind
	proxy.ErrorHandler = func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }
	proxy.ModifyResponse = func(resp *http.Response) error {
		data, err := io.ReadAll(resp.Body)
		if len(data) > 0 && r.lying.Load() {
			data[len(data)/2] ^= 1
		}
		resp.Body = io.NopCloser(bytes.NewReader(data))
		return err
	}
	config := secret.Server(m.id)
	config.NextProtos = []string{"h2"}
	server := &http.Server{Handler: proxy}
	must(r.t, m.host.Do(func() error {
		l, err := tls.Listen("tcp", net.JoinHostPort(m.host.Addr().String(), "8002"), config)
		if err == nil {
			go func() { _ = server.Serve(l) }() // it ends with Close
		}
		return err
	}))
	r.t.Cleanup(func() {
		server.Close()
		behind.CloseIdleConnections()
	})
}

// chill restarts the nodes, so that not even the kernel has a page of the template, and empties their caches.
func (r *peerRig) chill(p2p bool) {
	r.t.Helper()
	var logged []int
	for _, m := range r.members {
		m.stop()
		logged, m.args = append(logged, len(m.read("server.log"))), append(m.args, fmt.Sprint("--p2p=", p2p))
	}
	for _, m := range r.members {
		m.launch()
	}
	for i, m := range r.members {
		m.awaitServing(logged[i])
	}
	for _, m := range r.members {
		if p2p {
			m.awaitPeers("usable", 2)
		}
	}
	r.served()
	for _, m := range r.members { // a start reads a node's base, on which the template stands
		must(r.t, os.RemoveAll(m.path("cache")))
		equal(r.t, m.metric("aenv_cache_used_bytes"), 0)
	}
}

func (m *member) awaitPeers(state string, want float64) {
	m.t.Helper()
	eventually(m.t, func() error {
		if got := m.metric("aenv_p2p_peers", "state", state); got != want {
			return fmt.Errorf("%v peers are %s, want %v", got, state, want)
		}
		return nil
	})
}

func (m *member) passedOver(reason string) int64 {
	return int64(m.metric("aenv_p2p_passed_over_total", "reason", reason))
}

func (m *member) signalStorage(signal syscall.Signal) {
	m.t.Helper()
	pid, err := strconv.Atoi(strings.TrimSpace(m.read("run/storage.pid")))
	must(m.t, err)
	must(m.t, syscall.Kill(pid, signal))
}

// served gives the bytes, of every kind, that the store has sent each node since the last call.
func (r *peerRig) served() (each []int64, total int64) {
	var last []int64
	same := 0
	eventually(r.t, func() error {
		each = nil
		for _, m := range r.members {
			each = append(each, m.store.Counts()["layers"].Down)
		}
		if same++; !slices.Equal(each, last) {
			last, same = each, 0
		}
		if same < 20 {
			return fmt.Errorf("the store is still busy: %v", each)
		}
		return nil
	})
	for i, m := range r.members {
		each[i] = m.store.Total().Down
		total += each[i]
		m.store.Reset()
	}
	return each, total
}

// startOn starts the template on those nodes at once, and has each guest check what it reads.
func (r *peerRig) startOn(members ...*member) {
	r.t.Helper()
	var starts errgroup.Group
	for _, m := range members {
		starts.Go(func() error {
			b, err := m.Create(r.t.Context(), object{"templateID": "mine", "timeout": lifetime})
			if err == nil {
				_, err = m.Envd(b).Run(r.t.Context(), peerCommand)
			}
			if err == nil {
				err = m.Call(r.t.Context(), "DELETE", b.Path(), nil, nil)
			}
			return err
		})
	}
	must(r.t, starts.Wait())
}

func (r *peerRig) forgetTraces() {
	for _, name := range r.names(repo.Traces) {
		must(r.t, r.repo.Delete(r.t.Context(), repo.Traces, name))
	}
}

func TestPeersReadTheStoreOnce(t *testing.T) {
	longOnACluster(t)
	r := newPeerRig(t)
	together := func() { r.startOn(r.members...) }
	inTurn := func() {
		for _, m := range r.members {
			r.startOn(m)
		}
	}
	for _, traced := range []bool{false, true} {
		measure := func(p2p bool, start func()) (each []int64, total int64) {
			if r.chill(p2p); !traced {
				r.forgetTraces()
			}
			start()
			return r.served()
		}
		each, total := measure(false, together)
		one := slices.Min(each)
		t.Logf("with a trace %v, without p2p: %v bytes, %.2f times the least", traced, each, float64(total)/float64(one))
		between(t, "bytes for one node", one, 8<<20, 1<<30)
		for order, start := range map[string]func(){"at once": together, "in turn": inTurn} {
			each, total := measure(true, start)
			t.Logf("with a trace %v, with p2p, %s: %v bytes, %.2f times one node's", traced, order, each, float64(total)/float64(one))
			for _, m := range r.members {
				t.Logf("a node received %.0f bytes, sent %.0f and passed %.0f requests over", m.metric("aenv_p2p_bytes_total", "direction", "received"),
					m.metric("aenv_p2p_bytes_total", "direction", "sent"), m.metric("aenv_p2p_passed_over_total"))
			}
			between(t, "bytes for three", total, one/2, one*13/10)
		}
	}
}

func TestBadPeersArePassedOver(t *testing.T) {
	longOnACluster(t)
	r := newPeerRig(t)
	a, b, c := r.members[0], r.members[1], r.members[2]

	// Its server keeps its lease, so only its silence tells.
	r.chill(true)
	b.signalStorage(syscall.SIGSTOP)
	r.startOn(a)
	between(t, "requests that a stopped peer left unanswered", a.passedOver("silent"), 1, 1000)
	between(t, "peers shunned", int64(a.metric("aenv_p2p_peers", "state", "shunned")), 1, 2)
	b.signalStorage(syscall.SIGCONT)
	a.awaitPeers("usable", 2)

	r.lying.Store(true)
	r.startOn(b)
	between(t, "replies with bad bytes", b.passedOver("corrupt"), 1, 1000)
	b.awaitPeers("usable", 1)
	equal(t, a.passedOver("corrupt"), 0)
	equal(t, b.damaged(), nil)

	// A new storage process is told the secret and its peers, and serves at the same address.
	a.signalStorage(syscall.SIGKILL)
	eventually(t, func() error {
		if !strings.Contains(a.read("server.log"), "a new storage process is serving") {
			return fmt.Errorf("its log is:\n%s", a.read("server.log"))
		}
		return nil
	})
	a.awaitPeers("usable", 2)
	c.awaitPeers("usable", 2)
	r.startOn(c)
	sent := int64(a.metric("aenv_p2p_bytes_total", "direction", "sent"))
	between(t, "bytes from the new storage process", sent, 1<<20, 1<<30)

	// One that is taken over goes on as it was, or stops if the next server has no p2p.
	running := a.create(nil)
	a.crash()
	a.start()
	between(t, "bytes that it has sent", int64(a.metric("aenv_p2p_bytes_total", "direction", "sent")), sent, 1<<30)
	a.crash()
	a.startWith("--p2p=false")
	if conn, err := from(a.host).DialContext(t.Context(), "tcp", "127.0.0.1:8002"); err == nil {
		conn.Close()
		t.Error("it still serves its peers")
	}
	c.awaitPeers("usable", 1)
	equal(t, running.run("echo still here"), "still here")
	r.awaitReady()
}
