package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"agentenv/internal/e2b"
)

type object = map[string]any

const lifetime = 3600

func equal[T any](t testing.TB, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %#v, want %#v", got, want)
	}
}

// refused checks that err is a reply with this status, whose message has text in it.
func refused(t testing.TB, err error, status int, text string) {
	t.Helper()
	if reply, ok := errors.AsType[*e2b.Error](err); !ok || reply.Code != status || !strings.Contains(reply.Message, text) {
		t.Fatalf("got %v, want %d with %q", err, status, text)
	}
}

func (s *server) try(method, path string, in any) error {
	return s.Call(s.t.Context(), method, path, in, nil)
}

func (s *server) call(method, path string, in, out any) {
	s.t.Helper()
	must(s.t, s.Call(context.Background(), method, path, in, out))
}

// box is a sandbox.
type box struct {
	e2b.Sandbox
	s *server
}

// create starts a sandbox from base, unless fields say otherwise.
func (s *server) create(fields object) box {
	s.t.Helper()
	request := object{"templateID": "base", "timeout": lifetime}
	maps.Copy(request, fields)
	sandbox, err := s.Create(s.t.Context(), request)
	must(s.t, err)
	return box{sandbox, s}
}

func (b box) run(command string) string {
	b.s.t.Helper()
	limit := time.Hour
	if testing.Short() {
		limit = 5 * time.Minute
	}
	ctx, cancel := context.WithTimeout(b.s.t.Context(), limit)
	defer cancel()
	out, err := b.s.Envd(b.Sandbox).Run(ctx, command)
	must(b.s.t, err)
	return strings.TrimSpace(out)
}

func (b box) health() error { return b.s.Envd(b.Sandbox).Health(b.s.t.Context()) }

func (b box) post(route string, in any) {
	b.s.t.Helper()
	b.s.call("POST", b.Path()+route, in, nil)
}

func (b box) pause()  { b.s.t.Helper(); b.post("/pause", nil) }
func (b box) resume() { b.s.t.Helper(); b.post("/connect", object{"timeout": lifetime}) }
func (b box) kill()   { b.s.t.Helper(); b.s.call("DELETE", b.Path(), nil, nil) }

func (b box) fork(count int) (children []box) {
	b.s.t.Helper()
	started, err := b.s.Fork(b.s.t.Context(), b.Sandbox, count, lifetime)
	must(b.s.t, err)
	for _, child := range started {
		children = append(children, box{child, b.s})
	}
	return children
}

func (b box) snapshot() string {
	b.s.t.Helper()
	var reply struct{ SnapshotID string }
	b.s.call("POST", b.Path()+"/snapshots", nil, &reply)
	return reply.SnapshotID
}

type info struct {
	SandboxID, State   string
	CPUCount, MemoryMB int
	EndAt              time.Time
	Durable            bool
}

func (b box) info() (i info) {
	b.s.t.Helper()
	b.s.call("GET", b.Path(), nil, &i)
	return i
}

func (b box) awaitDurable() {
	b.s.t.Helper()
	var i info
	b.s.call("GET", b.Path()+"?waitDurable=900", nil, &i)
	equal(b.s.t, i.Durable, true)
}

func (b box) awaitState(state string) {
	b.s.t.Helper()
	eventually(b.s.t, func() error {
		if got := b.info().State; got != state {
			return fmt.Errorf("the sandbox is %s, want %s", got, state)
		}
		return nil
	})
}

func (b box) awaitStatus(status int) {
	b.s.t.Helper()
	eventually(b.s.t, func() error {
		err := b.s.try("GET", b.Path(), nil)
		if reply, ok := errors.AsType[*e2b.Error](err); ok && reply.Code == status {
			return nil
		}
		return errors.Join(fmt.Errorf("its info is not a %d", status), err)
	})
}

// remember stores random data in memory and on the disk. recall fails unless
// the guest still has it, and so does that for all it has ever remembered.
func (b box) remember(name string, megabytes int) {
	b.s.t.Helper()
	b.run(fmt.Sprintf(`head -c 1M /dev/urandom >%[1]s && for i in $(seq %[2]d); do cat %[1]s; done >/dev/shm/%[1]s &&
		cksum %[1]s /dev/shm/%[1]s >>sums && sync`, name, megabytes))
}

func (b box) recall(names ...string) {
	b.s.t.Helper()
	got := b.run(`sudo sh -c 'echo 1 >/proc/sys/vm/drop_caches' && cksum $(cut -d' ' -f3 sums) | diff - sums >&2 && echo $(ls /dev/shm -tr)`)
	equal(b.s.t, got, strings.Join(names, " "))
}

func (s *server) list(query string) (ids []string) {
	s.t.Helper()
	var infos []info
	s.call("GET", "/v2/sandboxes?"+query, nil, &infos)
	for _, i := range infos {
		ids = append(ids, i.SandboxID)
	}
	return ids
}

func (s *server) deleteEverything() {
	s.t.Helper()
	const all = "state=running,paused,lost"
	for ids := s.list(all); len(ids) > 0; ids = s.list(all) {
		for _, id := range ids {
			s.call("DELETE", "/sandboxes/"+id, nil, nil)
		}
	}
	var snapshots []struct{ SnapshotID string }
	s.call("GET", "/snapshots", nil, &snapshots)
	for _, snapshot := range snapshots {
		s.call("DELETE", "/templates/"+url.PathEscape(snapshot.SnapshotID), nil, nil)
	}
	var templates []struct {
		TemplateID string
		Aliases    []string
	}
	s.call("GET", "/templates", nil, &templates)
	for _, template := range templates {
		if !slices.Contains(template.Aliases, "base") {
			s.call("DELETE", "/templates/"+template.TemplateID, nil, nil)
		}
	}
	for images := s.images(""); len(images) > 0; images = s.images("") {
		s.call("DELETE", "/images?image="+url.QueryEscape(images[0].Image), nil, nil)
	}
}

type storedImage struct {
	Image, Status, Error string
	DiskSizeMB           int
	Layers               []struct {
		Digest     string
		Size, Done int64
		Reused     bool
		Streamed   bool
	}
}

// images lists those with this name, or all.
func (s *server) images(name string) (images []storedImage) {
	s.t.Helper()
	s.call("GET", "/images?image="+url.QueryEscape(name), nil, &images)
	return images
}
