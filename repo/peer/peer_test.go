package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"agentenv/layer"
	"agentenv/repo/cache"
)

// once fails the test unless work has the store serve the layer about once. Its last chunk and its index overlap.
func (f *fleet) once(p *packed, work func()) {
	f.Helper()
	if got, size := f.cost(work), int64(len(p.file)); got < size-layer.ChunkSize || got > size+layer.ChunkSize {
		f.Errorf("the store served %d bytes of a layer of %d", got, size)
	}
}

func TestTheStoreIsReadOnce(t *testing.T) {
	f := newFleet(t, 3, secretOf(t, "a"))
	inTurn, together := f.pack("turn", 12<<20+512), f.pack("together", 12<<20)
	f.once(inTurn, func() {
		for _, n := range f.nodes {
			n.read(inTurn, 1<<20)
		}
	})
	for _, n := range f.nodes { // so that requests meet at their owners
		n.fromStore.set(func(context.Context, []byte) error { time.Sleep(5 * time.Millisecond); return nil })
	}
	f.once(together, func() {
		var reading sync.WaitGroup
		for i, n := range f.nodes {
			reading.Go(func() { n.read(together, []int{4096, 200 << 10, 3 << 20}[i]) })
		}
		reading.Wait()
	})
	var sent, received int64
	for _, n := range f.nodes {
		n.passedOver("")
		st := n.Stats()
		sent, received = sent+st.Sent, received+st.Received
	}
	if sent != received || sent < 2*24<<20 || sent > 2*25<<20 {
		t.Errorf("%d bytes were sent and %d received, of 24 MiB that each of two others needed", sent, received)
	}
}

func TestAnOwnerAsksNoOtherPeer(t *testing.T) {
	f := newFleet(t, 3, secretOf(t, "a"))
	a, b, c := f.nodes[0], f.nodes[1], f.nodes[2]
	a.SetMembers([]Member{b.Member})
	b.SetMembers([]Member{c.Member})
	p := f.pack(a.owned("layer", b), 8<<20)
	f.once(p, func() { a.read(p, 1<<20) })
	if b.Stats().Sent == 0 || c.Stats().Sent != 0 {
		t.Errorf("the owner has %+v, and its own peer %+v", b.Stats(), c.Stats())
	}
}

func TestBadBytesAreNeitherUsedNorKept(t *testing.T) {
	for _, part := range []string{"index", "data"} {
		t.Run(part, func(t *testing.T) {
			f := newFleet(t, 3, secretOf(t, "a"))
			reader, liar, honest := f.nodes[0], f.nodes[1], f.nodes[2]
			p := f.pack(reader.owned("layer", liar), 8<<20)
			if part == "data" {
				opened, err := reader.open(p)
				must(t, err)
				must(t, opened.Close())
			}
			liar.toPeer.set(flip)
			reader.read(p, 4096)
			reader.passedOver(Corrupt)
			reader.hasShunned(1)

			// A change of members is no pardon, and what was the liar's is now shared by the others.
			f.introduce(f.nodes...)
			before, next := liar.Stats().Sent, f.pack("next", 8<<20)
			reader.read(next, 1<<20)
			if sent := liar.Stats().Sent - before; sent != 0 || honest.Stats().Sent == 0 {
				t.Errorf("the liar was asked for %d more bytes, and the other has %+v", sent, honest.Stats())
			}

			reader.cache.SetPeers(nil)
			if cost := f.cost(func() { reader.read(p, 1<<20) }); cost != 0 {
				t.Errorf("%d bytes had not been kept", cost)
			}
		})
	}
}

// holes is a layer that is all index.
type holes struct{ io.ReaderAt }

func (holes) Size() int64 { return 1 << 40 }

func (holes) Extents() (extents []layer.Extent) {
	for i := range int64(500_000) {
		extents = append(extents, layer.Extent{Offset: i<<20 + i*i%1021<<9, Length: (1 + i*7%1000) << 9, Zero: true})
	}
	return extents
}

func TestALargeIndexHasSeveralOwners(t *testing.T) {
	f := newFleet(t, 4, secretOf(t, "a"))
	reader, liar, honest := f.nodes[0], f.nodes[1], f.nodes[2]
	p := &packed{name: "index"}
	for reader.ownerOf(p.name, -1) != honest.ID || reader.ownerOf(p.name, -2) != liar.ID || reader.ownerOf(p.name, -3) != reader.ID {
		p.name += "x"
	}
	tail := int64(len(f.store(p, holes{}).file)) - p.seal.TailAt
	if cost := f.cost(func() { honest.read(p, 1); f.nodes[3].read(p, 1); liar.read(p, 1) }); tail < 2*cache.MaxWant || cost != tail {
		t.Errorf("the store served %d bytes of an index of %d", cost, tail)
	}
	liar.toPeer.set(flip)
	reader.read(p, 1)
	reader.passedOver(Corrupt)
	if reader.ownerOf(p.name, -1) != honest.ID || reader.ownerOf(p.name, -2) == liar.ID {
		t.Errorf("the wrong peer is blamed: %+v", reader.Stats())
	}
	if cost := f.cost(func() { reader.read(p, 1) }); cost != 0 {
		t.Errorf("%d bytes had not been kept", cost)
	}
}

func TestAnOwnerIsRidOfADamagedIndex(t *testing.T) {
	f := newFleet(t, 3, secretOf(t, "a"))
	owner := f.nodes[1]
	p := f.pack(f.nodes[0].owned("layer", owner), 1<<20)
	owner.fromStore.set(func(ctx context.Context, p []byte) error {
		owner.fromStore.set(nil)
		return flip(ctx, p)
	})
	f.nodes[0].read(p, 1<<20)
	f.nodes[0].passedOver(Corrupt)
	f.nodes[2].read(p, 1<<20)
	f.nodes[2].passedOver("")
}

func TestADamagedStoreIsNoPeersFault(t *testing.T) {
	f := newFleet(t, 2, secretOf(t, "a"))
	reader := f.nodes[0]
	p := f.pack(reader.owned("layer", f.nodes[1]), 1<<20)
	p.file[2000] ^= 1
	opened, err := reader.open(p)
	must(t, err)
	defer opened.Close()
	if _, err := opened.Layer.ReadAt(make([]byte, 4096), 0); !errors.Is(err, layer.ErrCorrupt) {
		t.Errorf("a damaged chunk gives %v", err)
	}
	p = f.pack(reader.owned("other", f.nodes[1]), 1<<20)
	p.file[p.seal.TailAt] ^= 1
	if _, err := reader.open(p); !errors.Is(err, layer.ErrCorrupt) {
		t.Errorf("a damaged index gives %v", err)
	}
	reader.passedOver(Failed)
	reader.hasShunned(0)
}

func TestASilentPeerIsPassedOverUntilItAnswers(t *testing.T) {
	for _, when := range []string{"before its handshake", "later"} {
		t.Run(when, func(t *testing.T) {
			t.Parallel()
			cfg := secretOf(t, "a")
			cfg.Timeout = time.Second
			f := newFleet(t, 2, cfg)
			reader, hung := f.nodes[0], f.nodes[1]
			p, next := f.pack(reader.owned("layer", hung), 4<<20), f.pack(reader.owned("next", hung), 1<<20)
			if when == "later" {
				must(t, reader.Owner(p.name, 0).(*remote).ping())
			}
			thaw := hung.freeze()
			reader.read(p, 1<<20)
			reader.passedOver(Silent)
			reader.hasShunned(1)
			if waits := reader.Stats().PassedOver[Silent]; waits != 1 {
				t.Errorf("%d requests waited for it", waits)
			}
			thaw()
			eventually(t, func() error {
				reader.cache.Evict(next.name)
				if reader.read(next, 1<<20); reader.Stats().Received == 0 {
					return errors.New("it is still passed over")
				}
				return nil
			})
		})
	}
}

func TestAPeerThatAnswersOnlyPingsIsOutrun(t *testing.T) {
	t.Parallel()
	cfg := secretOf(t, "a")
	cfg.Timeout = time.Second
	f := newFleet(t, 2, cfg)
	reader, stuck := f.nodes[0], f.nodes[1]
	stuck.fromStore.set(hang)
	reader.read(f.pack(reader.owned("layer", stuck), 512<<10), 1<<20)
	reader.passedOver(Slow)
}

func TestASlowStoreIsNoPeersFault(t *testing.T) {
	t.Parallel()
	cfg := secretOf(t, "a")
	cfg.Timeout = time.Second
	f := newFleet(t, 2, cfg)
	reader, owner := f.nodes[0], f.nodes[1]
	// The owner's store answers once the reader has asked its own, which never does.
	hedged := make(chan struct{})
	hedge := sync.OnceFunc(func() { close(hedged) })
	reader.fromStore.set(func(ctx context.Context, p []byte) error { hedge(); return hang(ctx, p) })
	owner.fromStore.set(func(context.Context, []byte) error { <-hedged; return nil })
	reader.read(f.pack(reader.owned("layer", owner), 512<<10), 1<<20)
	reader.passedOver("")
}

func TestOnlyTheSecretOpensAPeer(t *testing.T) {
	f := newFleet(t, 2, secretOf(t, "a"))
	member, other, stranger := f.nodes[0], f.nodes[1], f.add(secretOf(t, "b"), 64<<20)
	member.SetMembers([]Member{stranger.Member})
	stranger.SetMembers([]Member{member.Member})
	other.SetMembers([]Member{{stranger.ID, member.Address}}) // which has been given that node's old address
	for reader, owner := range map[*node]*node{member: stranger, stranger: member, other: stranger} {
		reader.read(f.pack(reader.owned(reader.ID, owner), 1<<20), 1<<20)
		reader.passedOver(Unreachable)
		reader.hasShunned(1)
	}
	// A client that takes any server for the right one gets no further.
	lax := stranger.cfg.Secret.Client(member.ID)
	lax.VerifyConnection = nil
	for name, certificates := range map[string]int{"another secret": 1, "no certificate": 0} {
		config := lax.Clone()
		config.Certificates = config.Certificates[:certificates]
		client := http.Client{Transport: &http.Transport{TLSClientConfig: config, Protocols: onlyHTTP2()}}
		if resp, err := client.Post("https://"+member.Address+routePing, "", nil); err == nil {
			t.Errorf("a client with %s gets %s", name, resp.Status)
		}
	}
	if sent := member.Stats().Sent + stranger.Stats().Sent; sent != 0 {
		t.Errorf("%d bytes went to strangers", sent)
	}
}

func TestOwnersAreEvenAndMoveLittle(t *testing.T) {
	f := newFleet(t, 5, secretOf(t, "a"))
	const stripes = 5000
	owners, shares := make([]string, stripes), map[string]int{}
	for i := range owners {
		owners[i] = f.nodes[0].ownerOf("layer", int64(i))
		shares[owners[i]]++
		if other := f.nodes[1+i%4].ownerOf("layer", int64(i)); other != owners[i] {
			t.Fatalf("stripe %d is %s's and %s's", i, owners[i], other)
		}
	}
	for _, n := range f.nodes {
		if share := shares[n.ID]; share < 900 || share > 1100 {
			t.Errorf("the shares are %v", shares)
		}
	}
	gone := f.nodes[4].ID
	f.introduce(f.nodes[:4]...)
	for i, was := range owners {
		if now := f.nodes[0].ownerOf("layer", int64(i)); now == gone || was != gone && now != was {
			t.Fatalf("stripe %d has gone from %s to %s", i, was, now)
		}
	}
}

func TestAReadOutlivesItsPeersMembership(t *testing.T) {
	f := newFleet(t, 2, secretOf(t, "a"))
	reader, leaver := f.nodes[0], f.nodes[1]
	leaver.toPeer.set(func(ctx context.Context, p []byte) error {
		reader.SetMembers(nil)
		return hang(ctx, p)
	})
	reader.read(f.pack(reader.owned("layer", leaver), 1<<20), 1<<20)
	reader.passedOver("")

	// One that has stopped is passed over, and is used at once when it comes back elsewhere.
	leaver.Close()
	f.introduce(reader, leaver)
	reader.read(f.pack(reader.owned("next", leaver), 1<<20), 1<<20)
	reader.passedOver(Unreachable)
	f.nodes = f.nodes[:1]
	back := f.add(secretOf(t, "a"), 64<<20)
	f.introduce(reader, back)
	if reader.read(f.pack(reader.owned("last", back), 1<<20), 1<<20); back.ID != leaver.ID || back.Stats().Sent == 0 {
		t.Errorf("%s has %+v", back.ID, back.Stats())
	}
}

func TestAReadOutlivesThePeerWhoseFetchItJoined(t *testing.T) {
	f := newFleet(t, 2, secretOf(t, "a"))
	asker, owner := f.nodes[0], f.nodes[1]
	p := f.pack(asker.owned("layer", owner), 512<<10)
	opened, err := asker.open(p)
	must(t, err)
	fetching := make(chan struct{})
	owner.fromStore.set(func(ctx context.Context, p []byte) error {
		owner.fromStore.set(nil)
		close(fetching)
		return hang(ctx, p)
	})
	var reading sync.WaitGroup
	reading.Go(func() {
		if _, err := opened.Layer.ReadAt(make([]byte, 4096), 0); err == nil {
			t.Error("a read of a closed layer succeeded")
		}
	})
	<-fetching
	misses := owner.cache.Stats().Misses
	reading.Go(func() { owner.read(p, 4096) })
	eventually(t, func() error {
		if owner.cache.Stats().Misses == misses {
			return errors.New("the owner has yet to read")
		}
		return nil
	})
	must(t, opened.Close())
	reading.Wait()
	asker.passedOver("")
}

func TestLendingLeavesANodeItsOwnCache(t *testing.T) {
	f := &fleet{T: t}
	reader, owner := f.add(secretOf(t, "a"), 64<<20), f.add(secretOf(t, "a"), 8<<20)
	own, others := f.pack("own", 5<<20), f.pack("others", 32<<20)
	owner.read(own, 1<<20)
	reader.SetMembers([]Member{owner.Member})
	reader.read(others, 1<<20)
	kept := owner.cache.Kept([]string{others.name})[others.name]
	if sent := owner.Stats().Sent; sent < 8<<20 || kept == 0 || kept > 3<<20 {
		t.Errorf("the owner sent %d bytes, and keeps %d", sent, kept)
	}
	if cost := f.cost(func() { owner.read(own, 1<<20) }); cost != 0 {
		t.Errorf("it has lost %d bytes of its own", cost)
	}
	// Or the start of a fork's child would take the layer for one that the node has, and not fetch ahead.
	if owner.cache.Has(others.name) || !owner.cache.Has(own.name) {
		t.Error("what is only lent is not told from the node's own")
	}
}

func TestAPeerSendsNoMoreThanItMay(t *testing.T) {
	f := &fleet{T: t}
	cfg := secretOf(t, "a")
	reader := f.add(cfg, 64<<20)
	cfg.SendRate, cfg.Timeout = 1, time.Second
	owner := f.add(cfg, 64<<20)
	f.introduce(reader, owner)
	reader.read(f.pack(reader.owned("layer", owner), 16<<20), 1<<20)
	reader.passedOver(Busy)
	reader.hasShunned(0)
	if st := owner.Stats(); st.Sent == 0 || st.Sent > cache.MaxWant+1024 || st.Refused != reader.Stats().PassedOver[Busy] {
		t.Errorf("the owner has %+v, and the reader %+v", st, reader.Stats())
	}
}

func TestOnePeerCannotTakeAllOfAnother(t *testing.T) {
	f := newFleet(t, 3, secretOf(t, "a"))
	greedy, modest, owner := f.nodes[0], f.nodes[1], f.nodes[2]
	big := f.pack("big", 2<<20)
	x, err := layer.ReadTail(big.file[big.seal.TailAt:], big.seal)
	must(t, err)
	var held atomic.Int64
	owner.toPeer.set(func(ctx context.Context, p []byte) error {
		if len(p) < cache.MaxWant {
			return nil
		}
		held.Add(cache.MaxWant)
		return hang(ctx, p)
	})
	ctx, cancel := context.WithCancel(t.Context())
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	name, buf := greedy.owned("layer", owner), make([]byte, cache.MaxWant)
	for range 2 * maxHeld / cache.MaxWant {
		asking.Go(func() {
			_ = greedy.Owner(name, 0).Ask(ctx, cache.Want{Layer: big.name, Piece: new(x.Piece(0, cache.MaxWant/layer.ChunkSize))}, buf, func() {})
		})
	}
	eventually(t, func() error {
		if held.Load() < maxHeldEach {
			return fmt.Errorf("%d bytes are held", held.Load())
		}
		return nil
	})
	modest.read(f.pack(name, 512<<10), 1<<20)
	modest.passedOver("")
	if held.Load() != maxHeldEach || modest.Stats().Received == 0 {
		t.Errorf("%d bytes are held for one peer, and the other has %+v", held.Load(), modest.Stats())
	}
}

func TestNonsenseIsRefused(t *testing.T) {
	f := newFleet(t, 2, secretOf(t, "a"))
	name := f.nodes[0].owned("layer", f.nodes[1])
	f.pack(name, 1<<20)
	const sum = `"AAAAAAAAAAAAAAAAAAAAAA=="`
	for body, want := range map[string]string{
		``:                                  "EOF",
		`{}`:                                "no layer has such chunks",
		strings.Repeat(" ", 1<<20):          "too large",
		`{"piece":{"length":1048577}}`:      "no layer has such chunks",
		`{"piece":{"length":-1}}`:           "no layer has such chunks",
		`{"tail":{"size":99999999999}}`:     "no layer has such chunks",
		`{"first":-1,"piece":{"length":1}}`: "no layer has such chunks",
		`{"first":9,"tail":{"seal":{"tailAt":512},"size":4096}}`:                                    "no layer has such chunks",
		`{"piece":{"at":512,"length":4096,"blocks":[9]}}`:                                           "not a piece",
		`{"piece":{"at":512,"length":4096,"blocks":[4000000000],"sums":` + sum + `}}`:               "not a piece",
		`{"piece":{"at":512,"length":8192,"blocks":[9],"sums":` + sum + `}}`:                        "not a piece",
		`{"layer":"` + name + `","piece":{"at":512,"length":4096,"blocks":[9],"sums":` + sum + `}}`: "checksum",
	} {
		resp, err := f.nodes[0].Owner(name, 0).(*remote).post(t.Context(), routeChunks, []byte(body))
		must(t, err)
		text, err := io.ReadAll(resp.Body)
		must(t, errors.Join(err, resp.Body.Close()))
		if resp.StatusCode == http.StatusOK || !strings.Contains(string(text), want) {
			t.Errorf("%.80q gives %s, %q", body, resp.Status, text)
		}
	}
	if kept := f.nodes[1].cache.Kept([]string{name}); len(kept) > 0 {
		t.Errorf("the owner keeps %v", kept)
	}
}
