package directory

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"agentenv/internal/sleep"
)

const pageSize = 10_000

// change is a key, without its prefix, that was written or deleted.
type change struct {
	name    string
	deleted bool
	entry
}

// list reads the keys under a prefix as they were at one revision.
func (d *Directory) list(ctx context.Context, prefix string, options ...clientv3.OpOption) (found []change, revision int64, err error) {
	for from := prefix; ; {
		done, err := d.read(ctx, clientv3.OpGet(from, append(options,
			clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix)), clientv3.WithLimit(pageSize), clientv3.WithRev(revision))...))
		if err != nil {
			return nil, 0, err
		}
		if revision == 0 {
			revision = done.Header.Revision
		}
		page := done.Responses[0].GetResponseRange()
		for _, kv := range page.Kvs {
			found = append(found, change{name: strings.TrimPrefix(string(kv.Key), prefix), entry: entry{kv.Value, kv.ModRevision}})
		}
		if !page.More {
			return found, revision, nil
		}
		from = string(page.Kvs[len(page.Kvs)-1].Key) + "\x00"
	}
}

// follow gives apply all that is under a prefix, with afresh, and then each change to it, until Close.
// It starts afresh whenever it may have missed one.
func (d *Directory) follow(prefix string, apply func(changes []change, afresh bool)) {
	d.workers.Go(func() {
		for ok := true; ok; ok = sleep.For(d.life, retryAfter) {
			_ = d.watch(d.life, prefix, apply) // check reports on etcd
		}
	})
}

// watch is one round of follow.
func (d *Directory) watch(ctx context.Context, prefix string, apply func(changes []change, afresh bool)) error {
	ctx, cancel, err := d.within(ctx)
	if err != nil {
		return err
	}
	defer cancel()
	present, revision, err := d.list(ctx, prefix)
	if err == nil {
		err = d.checkMark(ctx) // which ends ctx if these are a new etcd's keys
	}
	if err = errors.Join(err, ctx.Err()); err != nil {
		return err
	}
	d.mu.Lock()
	refilled := d.wiped.Add(refillTime)
	d.mu.Unlock()
	refilling := time.Now().Before(refilled)
	if refilling { // what was known stands until then
		ctx, cancel = context.WithDeadline(ctx, refilled)
		defer cancel()
	}
	apply(present, !refilling)
	// A member of etcd that is cut off from the rest would otherwise just fall silent.
	for batch := range d.client.Watch(clientv3.WithRequireLeader(ctx), prefix, clientv3.WithPrefix(), clientv3.WithRev(revision+1)) {
		if err := batch.Err(); err != nil {
			return fmt.Errorf("%w: %w", ErrOffline, err)
		}
		changes := make([]change, len(batch.Events))
		for i, e := range batch.Events {
			changes[i] = change{strings.TrimPrefix(string(e.Kv.Key), prefix), e.Type == clientv3.EventTypeDelete, entry{e.Kv.Value, e.Kv.ModRevision}}
		}
		apply(changes, false)
	}
	return ErrOffline
}
