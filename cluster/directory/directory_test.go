package directory

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"agentenv/cluster"
	"agentenv/cluster/etcdtest"
	"agentenv/cluster/link"
	"agentenv/internal/format"
	"agentenv/internal/testenv"
	"agentenv/internal/trust"
	"agentenv/vmm"
)

var (
	must       = testenv.Must
	eventually = testenv.Eventually
	ctx        = context.Background()
)

type world struct {
	*Directory
	t    *testing.T
	etcd *etcdtest.Server
}

func newWorld(t *testing.T) *world {
	etcd, err := etcdtest.Start(t.TempDir())
	must(t, err)
	t.Cleanup(etcd.Kill)
	w := &world{t: t, etcd: etcd}
	w.Directory, err = w.open("s")
	must(t, err)
	t.Cleanup(w.Close)
	eventually(t, w.Ready)
	return w
}

func (w *world) open(letter string) (*Directory, error) {
	secret, err := trust.New(strings.Repeat(letter, trust.MinLength))
	must(w.t, err)
	return Open(ctx, Config{Endpoints: []string{w.etcd.Endpoint}, Prefix: "/test", Secret: secret})
}

func (w *world) join(letter string) (*Member, *Lease) {
	m := w.Member(Node{Peer: link.Peer{ID: strings.Repeat(letter, 20), Address: letter + ":1"}})
	lease, err := m.Join(ctx)
	must(w.t, err)
	return m, lease
}

func (w *world) offer(m *Member, id string) *Offer {
	takenBy, err := m.Offer(ctx, id, vmm.Needs{VMM: "qemu"}, []byte("record"))
	must(w.t, err)
	where, err := w.Locate(ctx, m.self.ID, id)
	if err != nil || takenBy != "" || where.Offer == nil {
		w.t.Fatalf("the offer is %+v, taken by %q, %v", where, takenBy, err)
	}
	return where.Offer
}

func awaitOwner(t *testing.T, owners *Owners, id string, want *Member) {
	t.Helper()
	eventually(t, func() error {
		if node, _ := owners.Of(id); node.ID != want.self.ID {
			return fmt.Errorf("the owner is %q, want %s", node.ID, want.self.ID)
		}
		return nil
	})
}

func TestOfTakersAndAWithdrawalOneWins(t *testing.T) {
	w := newWorld(t)
	a, _ := w.join("a")
	b, _ := w.join("b")
	c, _ := w.join("c")
	owners := w.FollowOwners()
	for range 30 {
		id := cluster.NewID(a.self.ID)
		offer := w.offer(a, id)
		var wins atomic.Int32
		var winner *Member
		var race sync.WaitGroup
		for _, m := range all(a, b, c) {
			race.Go(func() {
				var takenBy string
				var err error
				if m == a {
					takenBy, err = m.Withdraw(ctx, id)
				} else {
					err = m.Take(ctx, offer, []byte("record"))
				}
				if err == nil && takenBy == "" && wins.Add(1) == 1 {
					winner = m
				}
			})
		}
		if race.Wait(); wins.Load() != 1 {
			t.Fatalf("%d nodes have the sandbox", wins.Load())
		}
		awaitOwner(t, owners, id, winner)
	}
}

func TestAnOfferThatWasReplacedCannotBeTaken(t *testing.T) {
	w := newWorld(t)
	a, _ := w.join("a")
	b, _ := w.join("b")
	owners, id := w.FollowOwners(), cluster.NewID(a.self.ID)
	stale, fresh := w.offer(a, id), w.offer(a, id)
	if err := b.Take(ctx, stale, []byte("record")); !errors.Is(err, ErrWithdrawn) {
		t.Fatalf("an earlier pause was taken: %v", err)
	}
	must(t, b.Take(ctx, fresh, []byte("record")))
	awaitOwner(t, owners, id, b)
	if takenBy, err := a.Offer(ctx, id, vmm.Needs{}, nil); takenBy != b.self.ID {
		t.Fatalf("its old node could offer it: %v", err)
	}

	// It comes home, with its record.
	where, err := w.Locate(ctx, b.self.ID, id)
	must(t, err)
	must(t, a.Take(ctx, where.Offer, []byte("record")))
	awaitOwner(t, owners, id, a)
	record, err := w.Record(where.Offer)
	mentions, _ := a.Mentions(ctx)
	if string(record) != "record" || mentions[id] != (Mention{Offered: true}) {
		t.Fatalf("it has %q and %+v, %v", record, mentions, err)
	}
}

func TestAWriteInDoubtCannotHappenLater(t *testing.T) {
	w := newWorld(t)
	a, _ := w.join("a")
	id, before := cluster.NewID(a.self.ID), a.currentFence()
	givenUp, cancel := context.WithCancel(ctx)
	cancel()
	if _, err := a.Offer(givenUp, id, vmm.Needs{}, nil); !errors.Is(err, ErrOffline) || errors.Is(err, ErrNotAsked) {
		t.Fatalf("got %v, want a doubt", err)
	}
	_, err := a.Withdraw(ctx, id)
	must(t, err)
	late, err := w.txn(ctx, all(at(a.key, before)), all(clientv3.OpPut(w.of(offersKey, a.self.ID, id), "")))
	if must(t, err); late.Succeeded {
		t.Fatal("an offer that was held up on its way arrived after the withdrawal")
	}
}

func TestDeath(t *testing.T) {
	w := newWorld(t)
	a, lease := w.join("a")
	b, _ := w.join("b")
	id := cluster.NewID(a.self.ID)
	offer := w.offer(a, id)
	if holder, first, err := a.Claim(ctx, "team", "key"); holder != a.self.Peer || !first {
		t.Fatalf("the first claim gave %v, %v", holder, err)
	}
	if holder, first, err := b.Claim(ctx, "team", "key"); holder != a.self.Peer || first {
		t.Fatalf("the second claim gave %v, %v", holder, err)
	}
	if err := w.DeclareDead(ctx, a.self.ID); !errors.Is(err, ErrInUse) {
		t.Fatalf("a live node was declared dead: %v", err)
	}
	lease.Revoke()
	must(t, w.DeclareDead(ctx, a.self.ID))
	_, withdrawal := a.Withdraw(ctx, id)
	_, joining := a.Join(ctx)
	if removal := w.Remove(ctx, a.self.ID); !errors.Is(withdrawal, ErrDead) || !errors.Is(joining, ErrDead) || !errors.Is(removal, ErrInUse) {
		t.Fatal(withdrawal, joining, removal)
	}
	if holder, first, err := b.Claim(ctx, "team", "key"); holder != b.self.Peer || !first {
		t.Fatalf("a dead node's claim gave %v, %v", holder, err)
	}
	must(t, b.Take(ctx, offer, []byte("record")))
	must(t, w.Remove(ctx, a.self.ID))
	must(t, a.Revive(ctx))
	if takenBy, err := a.Withdraw(ctx, id); takenBy != b.self.ID {
		t.Fatalf("a node that came back kept what had been taken: %v", err)
	}
}

func TestWhatCannotJoin(t *testing.T) {
	w := newWorld(t)
	w.join("a")
	if _, err := w.Member(Node{Peer: link.Peer{ID: "aaaaaaaab"}}).Join(ctx); !errors.Is(err, ErrNamesake) {
		t.Errorf("a namesake got %v", err)
	}
	if _, err := w.open("x"); err == nil || !strings.Contains(err.Error(), "another cluster secret") {
		t.Errorf("a stranger got %v", err)
	}
	_, err := w.client.Put(ctx, w.key(formatKey), string(w.secret.Seal(format.Mark(formatVersion+1), formatKey)))
	must(t, err)
	if _, err := w.open("s"); err == nil || !strings.Contains(err.Error(), "cannot read /test/format") {
		t.Errorf("a later release's layout gave %v", err)
	}
}

func TestTheViewOutlivesEtcdAndItsData(t *testing.T) {
	w := newWorld(t)
	a, lease := w.join("a")
	b, _ := w.join("b")
	owners, id := w.FollowOwners(), cluster.NewID(a.self.ID)
	must(t, b.Take(ctx, w.offer(a, id), []byte("record")))
	awaitOwner(t, owners, id, b)
	w.etcd.Kill()
	eventually(t, func() error {
		if _, err := b.Withdraw(ctx, id); !errors.Is(err, ErrNotAsked) {
			return fmt.Errorf("got %w, want ErrNotAsked", err)
		}
		return nil
	})
	must(t, w.etcd.Wipe())
	must(t, w.etcd.Start())
	<-lease.Done()
	eventually(t, w.Ready)
	c, _ := w.join("c")
	awaitOwner(t, owners, cluster.NewID(c.self.ID), c)
	if node, _ := owners.Of(id); node.ID != b.self.ID {
		t.Fatalf("before its node had filled etcd again, the sandbox was taken to be on %q", node.ID)
	}
}
