package directory

import (
	"context"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"agentenv/cluster/link"
	"agentenv/internal/sleep"
)

// Lease says that a process is there.
type Lease struct {
	// Context ends when the lease may have lapsed.
	context.Context
	directory *Directory
	id        clientv3.LeaseID
	end       context.CancelFunc
}

func (d *Directory) grant(ctx context.Context, life time.Duration) (clientv3.LeaseID, error) {
	if err := d.reachable(); err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	granted, err := d.client.Grant(ctx, int64(life/time.Second))
	if err != nil {
		return 0, fmt.Errorf("%w: %w", ErrOffline, err)
	}
	return granted.ID, nil
}

// lease renews a lease, to which attach has tied a key, until ctx ends.
func (d *Directory) lease(ctx context.Context, attach func(clientv3.OpOption) error) (*Lease, error) {
	ctx, end, err := d.within(ctx)
	if err != nil {
		return nil, err
	}
	l := &Lease{Context: ctx, directory: d, end: end}
	var renewals <-chan *clientv3.LeaseKeepAliveResponse
	if l.id, err = d.grant(ctx, leaseSeconds*time.Second); err == nil {
		err = attach(clientv3.WithLease(l.id))
	}
	if err == nil {
		renewals, err = d.client.KeepAlive(ctx, l.id)
	}
	if err != nil {
		end()
		return nil, err
	}
	go func() {
		defer end()
		for range renewals {
		}
	}()
	return l, nil
}

// Abandon stops renewing the lease, which then lapses unless another takes over its key.
func (l *Lease) Abandon() { l.end() }

// Revoke ends the lease now, if etcd can be told.
func (l *Lease) Revoke() {
	l.end()
	if l.directory.reachable() == nil {
		ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
		defer cancel()
		_, _ = l.directory.client.Revoke(ctx, l.id) // or else it lapses
	}
}

// Announce makes a scheduler known, and returns once ctx has ended and it no longer is.
func (d *Directory) Announce(ctx context.Context, self link.Peer) {
	for ok := true; ok; ok = sleep.For(ctx, retryAfter) {
		l, err := d.lease(ctx, func(leased clientv3.OpOption) error {
			_, err := d.txn(ctx, nil, all(put(d.key(schedulersKey, self.ID), storedScheduler{formatVersion, self}, leased)))
			return err
		})
		if err != nil { // check reports on etcd
			continue
		}
		if <-l.Done(); ctx.Err() != nil {
			l.Revoke()
		}
	}
}
