package repo_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/internal/fsutil"
	"agentenv/internal/isolate"
	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/repo/repotest"
)

func TestMain(m *testing.M) {
	*repo.ListPage = 3
	isolate.Main(m)
}

var must = testenv.Must

func open(t testing.TB, cfg repo.Config) *repo.Repo {
	t.Helper()
	r, err := repo.Open(t.Context(), cfg)
	must(t, err)
	return r
}

func put(t testing.TB, r *repo.Repo, kind repo.Kind, name string, data []byte) repo.Info {
	t.Helper()
	info, err := r.Put(t.Context(), kind, name, fsutil.Bytes(data))
	must(t, err)
	return info
}

func random(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(data)
	return data
}

func is(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func holds(t testing.TB, r *repo.Repo, kind repo.Kind, name string, want []byte) {
	t.Helper()
	if got, err := r.Read(t.Context(), kind, name); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("%s holds %.20q, %v; want %.20q", name, got, err, want)
	}
}

func names(t testing.TB, r *repo.Repo, kind repo.Kind, prefix string) (names []string) {
	t.Helper()
	entries, err := r.List(t.Context(), kind, prefix)
	must(t, err)
	for _, e := range entries {
		names = append(names, e.Name)
	}
	return names
}

func set[T any](t testing.TB, variable *T, value T) {
	old := *variable
	*variable = value
	t.Cleanup(func() { *variable = old })
}

// everyCall makes each kind of call, on the object layers/a.
func everyCall(ctx context.Context, r *repo.Repo) map[string]error {
	calls := map[string]func() error{
		"ReadAt": func() error { return r.ReadAt(ctx, repo.Layers, "a", make([]byte, 1), 0) },
		"Read":   func() error { _, err := r.Read(ctx, repo.Layers, "a"); return err },
		"Stat":   func() error { _, err := r.Stat(ctx, repo.Layers, "a"); return err },
		"List":   func() error { _, err := r.List(ctx, repo.Layers, ""); return err },
		"Put":    func() error { _, err := r.Put(ctx, repo.Layers, "a", fsutil.Bytes([]byte("new"))); return err },
		"Swap":   func() error { return r.Swap(ctx, repo.Layers, "a", "", []byte("new")) },
		"Delete": func() error { return r.Delete(ctx, repo.Layers, "a") },
	}
	errs, done := map[string]error{}, make(chan func())
	for name, call := range calls {
		go func() { err := call(); done <- func() { errs[name] = err } }()
	}
	for range calls {
		(<-done)()
	}
	return errs
}

// allFail wants errors that say so, and that nobody could take for news of the object.
func allFail(t *testing.T, r *repo.Repo, say string) {
	t.Helper()
	for call, err := range everyCall(t.Context(), r) {
		if err == nil || !bytes.Contains([]byte(err.Error()), []byte(say)) ||
			errors.Is(err, fs.ErrNotExist) || errors.Is(err, repo.ErrConflict) || errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("%s gives %v, want %q", call, err, say)
		}
	}
}

func TestPosixContract(t *testing.T) {
	repotest.Warm()
	contract(t, func(t *testing.T) repo.Config { return repo.Config{Dir: t.TempDir()} })
}

// contract gives each case a new repository, and a way to open it as any number of nodes.
func contract(t *testing.T, config func(*testing.T) repo.Config) {
	t.Run("unfinished writes", func(t *testing.T) { testUnfinishedWrites(t, nodesOf(t, config(t))) })
	for name, test := range map[string]func(*testing.T, nodes){
		"sizes": testSizes, "all or nothing": testAllOrNothing, "missing": testMissing, "names": testNames, "list": testList,
		"swap": testSwap, "racing swaps": testRacingSwaps, "cancel": testCancel,
	} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t, nodesOf(t, config(t))) })
	}
}

type nodes func(owner string) *repo.Repo

func nodesOf(t *testing.T, cfg repo.Config) nodes {
	return func(owner string) *repo.Repo { cfg.Owner = owner; return open(t, cfg) }
}

func testSizes(t *testing.T, node nodes) {
	r, other, ctx, luck := node("a"), node("b"), t.Context(), rand.New(rand.NewPCG(1, 2))
	// The digest of "abc" is the first example in FIPS 180.
	if got := put(t, r, repo.Layers, "a", []byte("abc")); got != (repo.Info{SHA256: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", Size: 3}) {
		t.Fatal(got)
	}
	for _, size := range []int{0, 1, 4096, 70001, repo.MaxSmall, repo.MaxSmall + 1} {
		data := random(size)
		info := put(t, r, repo.Layers, "a", data)
		if got, err := other.Digest(ctx, repo.Layers, "a"); err != nil || got != info || info.Size != int64(size) {
			t.Fatalf("%d bytes were stored as %v and read as %v, %v", size, info, got, err)
		}
		if e, err := other.Stat(ctx, repo.Layers, "a"); err != nil || e.Size != int64(size) || time.Since(e.Modified).Abs() > time.Hour {
			t.Fatalf("%d bytes are described as %v, %v", size, e, err)
		}
		for range min(size, 10) {
			off := luck.IntN(size)
			p := make([]byte, 1+luck.IntN(min(size-off, 200000)))
			if must(t, other.ReadAt(ctx, repo.Layers, "a", p, int64(off))); !bytes.Equal(p, data[off:][:len(p)]) {
				t.Fatalf("%d bytes at %d of %d are wrong", len(p), off, size)
			}
		}
		for _, off := range []int{max(size-1, 0), size, size + 5000} {
			is(t, other.ReadAt(ctx, repo.Layers, "a", make([]byte, 2), int64(off)), io.ErrUnexpectedEOF)
		}
		if size <= repo.MaxSmall {
			holds(t, other, repo.Layers, "a", data)
		} else if _, err := other.Read(ctx, repo.Layers, "a"); err == nil || r.Swap(ctx, repo.Claims, "a", "", data) == nil {
			t.Fatal("a large object passes for a small one")
		}
	}
}

func testAllOrNothing(t *testing.T, node nodes) {
	r, cut := node("a"), errors.New("cut short")
	put(t, r, repo.Layers, "a", []byte("old"))
	for _, size := range []int{1 << 20, repo.PartSize + 1} {
		_, err := r.Put(t.Context(), repo.Layers, "a", func(w io.Writer) error {
			must(t, fsutil.Bytes(make([]byte, size))(w))
			holds(t, r, repo.Layers, "a", []byte("old"))
			return cut
		})
		is(t, err, cut)
		holds(t, r, repo.Layers, "a", []byte("old"))
		if left := names(t, r, "tmp", ""); left != nil {
			t.Fatalf("a failed Put left %v", left)
		}
	}
}

func testMissing(t *testing.T, node nodes) {
	r, ctx := node("a"), t.Context()
	put(t, r, repo.States, "a", []byte("of another kind"))
	put(t, r, repo.Layers, "a", []byte("x"))
	must(t, errors.Join(r.Delete(ctx, repo.Layers, "a"), r.Delete(ctx, repo.Layers, "a")))
	_, readErr := r.Read(ctx, repo.Layers, "a")
	_, statErr := r.Stat(ctx, repo.Layers, "a")
	for _, err := range []error{readErr, statErr, r.ReadAt(ctx, repo.Layers, "a", make([]byte, 1), 0)} {
		is(t, err, fs.ErrNotExist)
	}
}

func testNames(t *testing.T, node nodes) {
	r := node("a")
	for _, name := range []string{"", "..", "../states/a", "a/b", ".hidden", "A", "a?b"} {
		if _, err := r.Put(t.Context(), repo.Layers, name, fsutil.Bytes(nil)); err == nil {
			t.Errorf("%q was stored", name)
		}
	}
}

func testList(t *testing.T, node nodes) {
	r := node("a")
	all := []string{"0", "a", "a-1", "a.1", "a.1.2", "a0", "aa", "b", "b.json", "c"}
	for _, name := range slices.Backward(all) {
		put(t, r, repo.Pins, name, []byte(name))
	}
	for prefix, want := range map[string][]string{"": all, "a": all[1:7], "a.": all[3:5], "b.json": all[8:9], "d": nil, "../pins/": nil} {
		if got := names(t, node("b"), repo.Pins, prefix); !slices.Equal(got, want) {
			t.Errorf("under %q are %v, want %v", prefix, got, want)
		}
	}
	if e, err := r.List(t.Context(), repo.Pins, "b."); err != nil || e[0].Size != 6 || time.Since(e[0].Modified).Abs() > time.Hour {
		t.Errorf("got %v, %v", e, err)
	}
	if got := names(t, r, repo.Claims, ""); got != nil {
		t.Errorf("an empty kind has %v", got)
	}
}

func testSwap(t *testing.T, node nodes) {
	a, b, ctx := node("a"), node("b"), t.Context()
	version := func() repo.Version {
		_, v, err := b.Load(ctx, repo.Templates, "t")
		must(t, err)
		return v
	}
	must(t, a.Swap(ctx, repo.Templates, "t", "", nil))
	must(t, a.Swap(ctx, repo.Templates, "t", "", []byte("1")))
	first := version()
	must(t, b.Swap(ctx, repo.Templates, "t", first, []byte{}))
	for _, old := range []repo.Version{"", first} {
		for _, data := range [][]byte{[]byte("2"), {}, nil} {
			is(t, a.Swap(ctx, repo.Templates, "t", old, data), repo.ErrConflict)
		}
	}
	holds(t, a, repo.Templates, "t", []byte{})
	second := version()
	must(t, a.Swap(ctx, repo.Templates, "t", second, nil))
	is(t, b.Swap(ctx, repo.Templates, "t", second, nil), repo.ErrConflict)
	is(t, b.Swap(ctx, repo.Templates, "t", second, []byte("3")), repo.ErrConflict)
	if left := slices.Concat(names(t, a, repo.Templates, ""), names(t, a, "tmp", "")); len(left) > 0 {
		t.Fatalf("%v are left", left)
	}
}

// increment adds one to a counter, n times.
func increment(ctx context.Context, r *repo.Repo, n int) error {
	for n > 0 {
		data, old, err := r.Load(ctx, repo.Claims, "counter")
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		count, _ := strconv.Atoi(string(data))
		if err := r.Swap(ctx, repo.Claims, "counter", old, fmt.Append(nil, count+1)); err == nil {
			n--
		} else if !errors.Is(err, repo.ErrConflict) {
			return err
		}
	}
	return nil
}

func testRacingSwaps(t *testing.T, node nodes) {
	var racers errgroup.Group
	var winners atomic.Int32
	for i := range 4 {
		r := node(fmt.Sprint(i))
		racers.Go(func() error {
			if r.Swap(t.Context(), repo.Claims, "prize", "", []byte("the same bytes")) == nil {
				winners.Add(1)
			}
			return increment(t.Context(), r, 8)
		})
	}
	must(t, racers.Wait())
	holds(t, node("a"), repo.Claims, "counter", []byte("32"))
	if winners.Load() != 1 {
		t.Fatalf("%d nodes made one object", winners.Load())
	}
}

func testUnfinishedWrites(t *testing.T, node nodes) {
	data := make([]byte, repo.PartSize+1)
	// during reports whether a's write survives what is done in its midst.
	during := func(discard func(context.Context) error) bool {
		r := node("a")
		_, err := r.Put(t.Context(), repo.Layers, "a", func(w io.Writer) error {
			must(t, fsutil.Bytes(data)(w))
			// SeaweedFS brings an aborted upload back for a part that was on its way.
			testenv.Eventually(t, func() error { return repo.PartsArrived(t.Context(), r) })
			must(t, discard(t.Context()))
			return nil
		})
		if left := names(t, r, "tmp", ""); left != nil || errors.Is(err, fs.ErrNotExist) {
			t.Fatalf("the write ended with %v and left %v", err, left)
		}
		return err == nil
	}
	other := node("a.b")
	if !during(func(ctx context.Context) error {
		return errors.Join(other.DiscardPartial(ctx), other.DiscardStale(ctx))
	}) {
		t.Error("a fresh write was discarded by another node")
	}
	if during(node("a").DiscardPartial) {
		t.Error("a node's own write was not discarded")
	}
	if set(t, repo.StaleAfter, -time.Minute); during(other.DiscardStale) {
		t.Error("a stale write was not discarded")
	}
}

func testCancel(t *testing.T, node nodes) {
	r := node("a")
	put(t, r, repo.Layers, "a", []byte("old"))
	ctx, cancel := context.WithCancel(t.Context())
	_, err := r.Put(ctx, repo.Layers, "a", func(w io.Writer) error { cancel(); return fsutil.Bytes([]byte("new"))(w) })
	is(t, err, context.Canceled)
	for _, err := range everyCall(ctx, r) {
		is(t, err, context.Canceled)
	}
	holds(t, r, repo.Layers, "a", []byte("old"))
}
