// Package directory is all that a cluster keeps in etcd, and the only package that talks to it.
//
//	format                  the layout's version, sealed, so that it also proves the secret
//	members/nodes/NODE      a node, and what the operator has said of it
//	members/alive/NODE      there while its lease lasts
//	members/schedulers/ID   likewise
//	offers/NODE/SANDBOX     a durable pause that another node may take, with its record sealed
//	moved/NODE/SANDBOX      who took it, until NODE has let go of its copy
//	away/NODE/SANDBOX       NODE has a sandbox that its id does not lead to
//	claims/DIGEST           the node that serves an Idempotency-Key
//
// Invariants:
//   - A write that was given up may still happen. So each of a node's is conditional on the revision
//     of its own key, its fence, and after any doubt it moves the fence before it trusts what it reads.
//   - A node gives up a sandbox only on the word of a key in moved, never because one is missing.
//     An etcd that has lost its data is filled again by the nodes, each of which first recalls those keys.
//   - A node is declared dead only while it has no lease, and takes no lease while it is dead.
package directory

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"

	"agentenv/internal/format"
	"agentenv/internal/sleep"
	"agentenv/internal/trust"
)

// formatVersion is the newest format that this build reads, and the one it writes.
const formatVersion = 1

const (
	formatKey     = "format"
	membersKey    = "members/"
	nodesKey      = membersKey + "nodes/"
	aliveKey      = membersKey + "alive/"
	schedulersKey = membersKey + "schedulers/"
	offersKey     = "offers/"
	movedKey      = "moved/"
	awayKey       = "away/"
	claimsKey     = "claims/"
)

const (
	callTimeout = 5 * time.Second
	checkEvery  = 2 * time.Second
	retryAfter  = 500 * time.Millisecond
	// leaseSeconds is how long a silent process is still taken to be there.
	leaseSeconds = 10
	// refillTime is how long the nodes are given to fill an etcd that has lost its data.
	refillTime = 15 * time.Second
)

// ErrOffline means that etcd did not answer. ErrNotAsked, which wraps it, adds that nothing was sent.
var (
	ErrOffline  = errors.New("etcd is unreachable")
	ErrNotAsked = fmt.Errorf("%w", ErrOffline)
)

// Config says where a cluster's directory is.
type Config struct {
	Endpoints []string
	// Prefix begins every key, so that clusters can share an etcd.
	Prefix string
	// TLS is nil for plain connections.
	TLS    *tls.Config
	Secret *trust.Secret
}

// Directory is one process's connection to etcd. It is safe for concurrent use.
type Directory struct {
	client *clientv3.Client
	prefix string
	secret *trust.Secret

	life    context.Context
	end     context.CancelFunc
	workers sync.WaitGroup

	view    atomic.Pointer[View]
	trouble atomic.Pointer[error] // from the last check

	mu   sync.Mutex
	mark []byte // the value of formatKey, which is new if etcd has lost its data
	// era ends when that has happened. It is nil until the first check has passed.
	era    context.Context
	endEra context.CancelFunc
	wiped  time.Time
}

// Open connects in the background, and follows the members from then on. Its error is one that
// waiting would not mend, such as another secret. An etcd that does not answer is none: see Ready.
func Open(ctx context.Context, cfg Config) (*Directory, error) {
	client, err := clientv3.New(clientv3.Config{
		Endpoints: cfg.Endpoints, TLS: cfg.TLS, Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: callTimeout,
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second}, MinConnectTimeout: callTimeout,
		})},
	})
	if err != nil {
		return nil, fmt.Errorf("etcd: %w", err)
	}
	d := &Directory{client: client, prefix: strings.TrimSuffix(cfg.Prefix, "/") + "/", secret: cfg.Secret}
	d.life, d.end = context.WithCancel(context.Background())
	d.view.Store(newView(nil, nil))
	if err := d.check(ctx); err != nil && !errors.Is(err, ErrOffline) {
		d.Close()
		return nil, err
	}
	d.workers.Go(func() {
		for sleep.For(d.life, checkEvery) {
			_ = d.check(d.life) // Ready has the outcome
		}
	})
	d.followMembers()
	return d, nil
}

// Close stops following etcd.
func (d *Directory) Close() {
	d.end()
	d.workers.Wait()
	d.client.Close()
}

// Ready returns nil if the members have been read, and etcd answered when it was last asked.
func (d *Directory) Ready() error {
	if err := *d.trouble.Load(); err != nil {
		return err
	}
	if !d.View().Loaded {
		return errors.New("the members have yet to be read from etcd")
	}
	return nil
}

func (d *Directory) check(ctx context.Context) error {
	err := d.checkMark(ctx)
	switch was := d.trouble.Swap(&err); {
	case ctx.Err() != nil:
	case errors.Is(err, ErrOffline) && (was == nil || *was == nil):
		slog.Warn("etcd does not answer", "endpoints", strings.Join(d.client.Endpoints(), ","), "error", err)
	case err == nil && was != nil && *was != nil:
		slog.Info("etcd answers again")
	}
	return err
}

func (d *Directory) checkMark(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	key := d.key(formatKey)
	got, err := d.client.Get(ctx, key)
	if err == nil && len(got.Kvs) == 0 {
		_, err = d.client.Txn(ctx).If(absent(key)).Then(clientv3.OpPut(key, string(d.secret.Seal(format.Mark(formatVersion), formatKey)))).Commit()
		if err == nil {
			return d.checkMark(ctx)
		}
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrOffline, err)
	}
	mark := got.Kvs[0].Value
	opened, err := d.secret.Open(mark, formatKey)
	if err == nil {
		err = format.CheckMark(opened, formatVersion)
	}
	if err != nil {
		return fmt.Errorf("cannot read %s in etcd: %w", key, err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !bytes.Equal(mark, d.mark) {
		if d.era != nil {
			slog.Warn("etcd has lost its data, and the nodes are filling it again")
			d.endEra()
			d.wiped = time.Now()
		}
		d.mark = mark
		d.era, d.endEra = context.WithCancel(d.life)
	}
	return nil
}

// within returns a context that also ends if etcd loses its data.
func (d *Directory) within(ctx context.Context) (context.Context, context.CancelFunc, error) {
	d.mu.Lock()
	era := d.era
	d.mu.Unlock()
	if era == nil {
		return nil, nil, ErrNotAsked
	}
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(era, cancel)
	return ctx, func() {
		stop()
		cancel()
	}, nil
}

func (d *Directory) key(parts ...string) string { return d.prefix + strings.Join(parts, "") }

// of is the key of a node's sandbox, or with no sandbox the prefix of them all.
func (d *Directory) of(kind, node, sandbox string) string { return d.key(kind, node, "/", sandbox) }

// reachable saves a call that would only wait, and whose outcome would then be in doubt.
func (d *Directory) reachable() error {
	switch err := *d.trouble.Load(); {
	case err != nil && !errors.Is(err, ErrOffline):
		return fmt.Errorf("%w: %w", ErrNotAsked, err)
	case err != nil || d.client.ActiveConnection().GetState() != connectivity.Ready:
		return ErrNotAsked
	}
	return nil
}

// txn runs then if every condition holds, and otherwise the rest.
func (d *Directory) txn(ctx context.Context, conditions []clientv3.Cmp, then []clientv3.Op, otherwise ...clientv3.Op) (*clientv3.TxnResponse, error) {
	if err := d.reachable(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	done, err := d.client.Txn(ctx).If(conditions...).Then(then...).Else(otherwise...).Commit()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrOffline, err)
	}
	return done, nil
}

// read gives what several reads find at one moment.
func (d *Directory) read(ctx context.Context, gets ...clientv3.Op) (*clientv3.TxnResponse, error) {
	return d.txn(ctx, nil, gets)
}

// entry is a key's value. Its revision is zero if there is none.
type entry struct {
	value    []byte
	revision int64
}

// found is the first key that a transaction's i-th read found.
func found(done *clientv3.TxnResponse, i int) entry {
	if kvs := done.Responses[i].GetResponseRange().Kvs; len(kvs) > 0 {
		return entry{kvs[0].Value, kvs[0].ModRevision}
	}
	return entry{}
}

func at(key string, revision int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(key), "=", revision)
}

func absent(key string) clientv3.Cmp { return at(key, 0) }

func all[T any](items ...T) []T { return items }
