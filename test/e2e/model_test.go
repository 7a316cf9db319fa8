package e2e

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"agentenv/internal/e2b"
	"agentenv/internal/failpoint"
)

//go:embed testdata/keeper.py
var keeper string

const (
	modelWorkers   = 3
	modelSandboxes = 6
	modelSnapshots = 4
	slotBytes      = 64 << 10
	// soakLifetime is in seconds, and longer than any run.
	soakLifetime = 24 * 3600
)

// contents is the token in each of a keeper's slots.
type contents [8]string

// held is what a sandbox must be.
type held struct {
	e2b.Sandbox
	contents contents
	state    string
	started  time.Time // no later than its machine
}

// kept is what a snapshot must be.
type kept struct {
	name     string
	contents contents
	users    int // guarded by oracle.mu
}

// oracle is the model: what every sandbox and snapshot must be.
type oracle struct {
	client         *e2b.Client
	faults         *faults
	serial, losses atomic.Int64
	// census is shared by what makes or removes a sandbox.
	census sync.RWMutex
	// unheard bounds the sandboxes that requests which got no reply may have made.
	unheard atomic.Int64

	mu        sync.Mutex
	all       map[string]bool
	idle      []*held
	snapshots []*kept
}

func newOracle(s *server, f *faults) *oracle {
	b := s.create(nil)
	b.run("python3 - <<'END'\n" + keeper + "END")
	first := &kept{name: b.snapshot(), users: 1}
	for i := range first.contents {
		first.contents[i] = "00000000"
	}
	b.kill()
	return &oracle{client: e2b.NewClient(s.URL, s.Key), faults: f, all: map[string]bool{}, snapshots: []*kept{first}}
}

type worker struct {
	*oracle
	rng *rand.Rand
}

// step does one operation, and names it.
func (w worker) step(ctx context.Context) (op string, err error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	from, h, crowded := w.take()
	defer w.release(from)
	if h == nil {
		return "create", w.create(ctx, from)
	}
	var choices string
	switch h.state {
	case "running":
		choices = "write write write write write pause pause snapshot snapshot fork rollback disk kill list"
	case "paused":
		choices = "resume resume resume resume rollback kill"
	default:
		choices = "rollback kill"
	}
	if crowded {
		choices = strings.ReplaceAll(choices, "fork", "kill")
	}
	ops := strings.Fields(choices)
	op = ops[w.rng.IntN(len(ops))]
	err = map[string]func() error{
		"write":    func() error { return w.write(ctx, h) },
		"pause":    func() error { return w.pause(ctx, h) },
		"resume":   func() error { return w.resume(ctx, h) },
		"snapshot": func() error { return w.snapshot(ctx, h) },
		"disk":     func() error { return w.snapshotDisk(ctx, h) },
		"fork":     func() error { return w.fork(ctx, h) },
		"rollback": func() error { return w.rollback(ctx, h, from) },
		"kill":     func() error { return w.kill(ctx, h) },
		"list":     func() error { return w.takeCensus(ctx) },
	}[op]()
	if op != "kill" {
		w.put(h)
	}
	if err != nil && !errors.Is(err, errLost) {
		return op, fmt.Errorf("sandbox %s: %w", h.ID, err)
	}
	return op, nil
}

// take chooses a snapshot, and a sandbox that no other worker has or none.
func (w worker) take() (from *kept, h *held, crowded bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	from, crowded = w.snapshots[w.rng.IntN(len(w.snapshots))], len(w.all) >= modelSandboxes
	if from.users++; len(w.idle) > 0 && (crowded || w.rng.IntN(12) > 0) {
		i := w.rng.IntN(len(w.idle))
		h = w.idle[i]
		w.idle = slices.Delete(w.idle, i, i+1)
	}
	return from, h, crowded
}

func (m *oracle) release(k *kept) {
	m.mu.Lock()
	defer m.mu.Unlock()
	k.users--
}

func (m *oracle) put(h *held) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.idle = append(m.idle, h)
}

func (m *oracle) admit(sandbox e2b.Sandbox, c contents, started time.Time) *held {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.all[sandbox.ID] = true
	return &held{sandbox, c, "running", started}
}

var (
	errLost     = errors.New("the sandbox went with its storage process")
	errHalfDone = errors.New("an operation that failed has left its mark")
)

func statusOf(err error) int {
	if reply, ok := errors.AsType[*e2b.Error](err); ok {
		return reply.Code
	}
	return 0
}

// persist repeats call for as long as a fault explains its failure. h, which may be nil, is the sandbox that it needs.
func (m *oracle) persist(ctx context.Context, h *held, call func(again bool) error) error {
	for again := false; ; again = true {
		began := time.Now()
		err := call(again)
		if err == nil || ctx.Err() != nil || errors.Is(err, errHalfDone) {
			return err
		}
		if h != nil && h.state == "running" {
			began = h.started
			if err := m.checkNotLost(ctx, h); err != nil {
				return err
			}
		}
		if statusOf(err) != 0 && !strings.Contains(err.Error(), failpoint.ErrInjected.Error()) && !m.faults.storageDiedSince(began) {
			return err
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// checkNotLost accepts only the loss of a running sandbox whose storage was killed, and only with that cause.
func (m *oracle) checkNotLost(ctx context.Context, h *held) error {
	err := m.client.Call(ctx, "GET", h.Path(), nil, nil)
	switch {
	case statusOf(err) != http.StatusGone:
		return nil
	case !m.faults.storageDiedSince(h.started) || !strings.Contains(err.Error(), "storage process"):
		return err
	}
	h.state = "lost"
	m.losses.Add(1)
	return errLost
}

func (m *oracle) fetch(ctx context.Context, h *held, port, path string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, "GET", m.client.URL+path, nil)
	if err != nil {
		return nil, err
	}
	req.Header = http.Header{"E2b-Sandbox-Id": {h.ID}, "E2b-Sandbox-Port": {port}, "X-Access-Token": {h.AccessToken}}
	resp, err := m.client.HTTP.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = &e2b.Error{Code: resp.StatusCode, Message: string(body)}
	}
	return body, err
}

const onlyRead = "/0/0/0"

// verify sends a sandbox's keeper a request, and holds its memory and its disk to the model, or to another state that it may be in.
func (m *oracle) verify(ctx context.Context, h *held, request string, others ...contents) error {
	var got []byte
	if err := m.persist(ctx, h, func(bool) (err error) {
		got, err = m.fetch(ctx, h, "8000", request)
		return err
	}); err != nil {
		return err
	}
	for _, want := range append(others, h.contents) {
		if string(got) == strings.Join(slices.Concat(want[:], want[:]), " ") {
			return nil
		}
	}
	return fmt.Errorf("its memory and its disk have %s, want %s in each", got, h.contents)
}

func (w worker) write(ctx context.Context, h *held) error {
	serial, slot := w.serial.Add(1), w.rng.IntN(len(h.contents))
	h.contents[slot] = fmt.Sprintf("%08d", serial)
	return w.verify(ctx, h, fmt.Sprintf("/%d/%d/%s", serial, slot, h.contents[slot]))
}

// startFrom is a create that is not yet verified.
func (m *oracle) startFrom(ctx context.Context, from *kept) (h *held, err error) {
	m.census.RLock()
	defer m.census.RUnlock()
	err = m.persist(ctx, nil, func(bool) error {
		started := time.Now()
		sandbox, err := m.client.Create(ctx, object{"templateID": from.name, "timeout": soakLifetime})
		if err == nil {
			h = m.admit(sandbox, from.contents, started)
		} else if statusOf(err) == 0 {
			m.unheard.Add(1)
		}
		return err
	})
	return h, err
}

func (m *oracle) create(ctx context.Context, from *kept) error {
	h, err := m.startFrom(ctx, from)
	if err != nil {
		return err
	}
	return m.verifyNew(ctx, h)
}

func (m *oracle) verifyNew(ctx context.Context, h *held) error {
	defer m.put(h)
	if err := m.verify(ctx, h, onlyRead); err != nil && !errors.Is(err, errLost) {
		return fmt.Errorf("new sandbox %s: %w", h.ID, err)
	}
	return nil
}

func (w worker) fork(ctx context.Context, h *held) error {
	var children []*held
	count := 1 + w.rng.IntN(2)
	w.census.RLock()
	err := w.persist(ctx, h, func(bool) error {
		started := time.Now()
		forks, err := w.client.Fork(ctx, h.Sandbox, count-len(children), soakLifetime)
		for _, child := range forks {
			children = append(children, w.admit(child, h.contents, started))
		}
		if err != nil && statusOf(err) == 0 {
			w.unheard.Add(int64(count))
		}
		return err
	})
	w.census.RUnlock()
	for _, child := range children {
		if err := w.verifyNew(ctx, child); err != nil {
			return err
		}
	}
	return err
}

// do is persist for a call whose repeat gets the status already, if the first took effect.
func (m *oracle) do(ctx context.Context, h *held, method, path string, body any, already int) error {
	return m.persist(ctx, h, func(again bool) error {
		if err := m.client.Call(ctx, method, path, body, nil); !again || already == 0 || statusOf(err) != already {
			return err
		}
		return nil
	})
}

func (m *oracle) pause(ctx context.Context, h *held) error {
	err := m.do(ctx, h, "POST", h.Path()+"/pause", nil, http.StatusConflict)
	if err == nil {
		h.state = "paused"
	}
	return err
}

func (m *oracle) resume(ctx context.Context, h *held) error {
	h.state, h.started = "running", time.Now()
	if err := m.do(ctx, h, "POST", h.Path()+"/connect", object{"timeout": soakLifetime}, 0); err != nil {
		return err
	}
	return m.verify(ctx, h, onlyRead)
}

func (m *oracle) rollback(ctx context.Context, h *held, to *kept) error {
	request, began := object{"snapshotID": to.name, "timeout": soakLifetime}, time.Now()
	err := m.persist(ctx, nil, func(again bool) error {
		if again && h.state == "running" { // it was done whole, or not at all
			if err := m.verify(ctx, h, onlyRead, to.contents); err != nil && !errors.Is(err, errLost) {
				return errors.Join(errHalfDone, err)
			}
		}
		return m.client.Call(ctx, "POST", h.Path()+"/rollback", request, nil)
	})
	if err != nil {
		return err
	}
	h.state, h.started, h.contents = "running", began, to.contents
	return m.verify(ctx, h, onlyRead)
}

func (m *oracle) capture(ctx context.Context, h *held, memory bool) (*kept, error) {
	k := &kept{name: fmt.Sprint("kept-", m.serial.Add(1)), contents: h.contents}
	return k, m.do(ctx, h, "POST", h.Path()+"/snapshots", object{"name": k.name, "memory": memory}, 0)
}

func (m *oracle) forget(ctx context.Context, k *kept) error {
	return m.do(ctx, nil, "DELETE", "/templates/"+url.PathEscape(k.name), nil, http.StatusNotFound)
}

func (m *oracle) snapshot(ctx context.Context, h *held) error {
	k, err := m.capture(ctx, h, true)
	if err != nil {
		return err
	}
	var oldest *kept
	m.mu.Lock()
	m.snapshots = append(m.snapshots, k)
	if i := slices.IndexFunc(m.snapshots, func(k *kept) bool { return k.users == 0 }); i >= 0 && len(m.snapshots) > modelSnapshots {
		oldest = m.snapshots[i]
		m.snapshots = slices.Delete(m.snapshots, i, i+1)
	}
	m.mu.Unlock()
	if oldest == nil {
		return nil
	}
	return m.forget(ctx, oldest)
}

// snapshotDisk captures the disk alone, and reads the keeper's file in a sandbox that starts from it.
func (m *oracle) snapshotDisk(ctx context.Context, h *held) error {
	k, err := m.capture(ctx, h, false)
	if err != nil {
		return err
	}
	reader, err := m.startFrom(ctx, k)
	if err != nil {
		return err
	}
	var got, want []byte
	for _, token := range k.contents {
		want = append(want, strings.Repeat(token, slotBytes/len(token))...)
	}
	err = m.persist(ctx, reader, func(bool) (err error) {
		got, err = m.fetch(ctx, reader, "49983", "/files?path=kept")
		return err
	})
	if errors.Is(err, errLost) {
		err = nil
	} else if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("the disk alone does not have %s", k.contents)
	}
	return errors.Join(err, m.kill(ctx, reader), m.forget(ctx, k))
}

func (m *oracle) kill(ctx context.Context, h *held) error {
	m.census.RLock()
	defer m.census.RUnlock()
	m.mu.Lock()
	delete(m.all, h.ID)
	m.mu.Unlock()
	return m.do(ctx, nil, "DELETE", h.Path(), nil, http.StatusNotFound)
}

// takeCensus finds every sandbox in the list, and kills those whose making was never acknowledged.
func (m *oracle) takeCensus(ctx context.Context) error {
	m.census.Lock()
	defer m.census.Unlock()
	var listed []e2b.Sandbox
	if err := m.persist(ctx, nil, func(bool) error {
		return m.client.Call(ctx, "GET", "/v2/sandboxes?state=running,paused,lost", nil, &listed)
	}); err != nil {
		return err
	}
	total := len(listed)
	strays := slices.DeleteFunc(listed, func(s e2b.Sandbox) bool { return m.all[s.ID] })
	if allowed := m.unheard.Swap(0); total-len(strays) != len(m.all) || int64(len(strays)) > allowed {
		return fmt.Errorf("the list has %d of %d sandboxes, and %d others of at most %d", total-len(strays), len(m.all), len(strays), allowed)
	}
	for _, stray := range strays {
		if err := m.do(ctx, nil, "DELETE", stray.Path(), nil, http.StatusNotFound); err != nil {
			return err
		}
	}
	return nil
}

// verifyAll looks into every sandbox and every snapshot, once the workers have stopped.
func (m *oracle) verifyAll(ctx context.Context) error {
	for _, h := range m.idle {
		var err error
		switch h.state {
		case "running":
			err = m.verify(ctx, h, onlyRead)
		case "paused":
			err = m.resume(ctx, h)
		}
		if err != nil && !errors.Is(err, errLost) {
			return fmt.Errorf("sandbox %s: %w", h.ID, err)
		}
	}
	for _, k := range m.snapshots {
		if err := m.create(ctx, k); err != nil {
			return fmt.Errorf("snapshot %s: %w", k.name, err)
		}
	}
	return m.takeCensus(ctx)
}
