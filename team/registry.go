package team

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"agentenv/internal/format"
	"agentenv/internal/ident"
	"agentenv/internal/sleep"
	"agentenv/repo"
)

const (
	// formatVersion is the newest format that this build reads, and the one it writes.
	formatVersion = 1
	objectName    = "teams.json"
	maxKeyName    = 100

	// Another node's change is looked for every rereadEvery while there are keys to revoke,
	// and after a key that is not known, but at most once in rereadRest.
	rereadEvery = 10 * time.Second
	rereadRest  = time.Second
)

// document is every team, as it is stored.
type document struct {
	Version int                   `json:"version"`
	Teams   map[string]storedTeam `json:"teams"`
	Keys    []storedKey           `json:"keys"` // oldest first
}

type storedTeam struct {
	Quota Quota `json:"quota,omitempty"`
}

type storedKey struct {
	Key
	SHA256 string `json:"sha256"`
}

// roster is a document that never changes, with its keys indexed.
type roster struct {
	document
	byHash, byID map[string]Key
}

// Registry is the teams of one repository. It is safe for concurrent use, and only
// its changes do I/O. A nil one has no teams, and cannot be changed.
type Registry struct {
	repo    *repo.Repo
	current atomic.Pointer[roster]
	turn    sync.Mutex // held from a read of the repository until it is current, so that none undoes a later one

	doubt    chan struct{} // asks for a read
	stop     context.CancelFunc
	watching sync.WaitGroup
}

// Open reads a repository's teams, and follows other nodes' changes until Close.
func Open(ctx context.Context, from *repo.Repo) (*Registry, error) {
	r := &Registry{repo: from, doubt: make(chan struct{}, 1)}
	if err := r.Reload(ctx); err != nil {
		return nil, err
	}
	ctx, r.stop = context.WithCancel(context.WithoutCancel(ctx))
	r.watching.Go(func() { r.watch(ctx) })
	return r, nil
}

// Close stops following the repository.
func (r *Registry) Close() {
	r.stop()
	r.watching.Wait()
}

func (r *Registry) watch(ctx context.Context) {
	for failing := false; ; {
		var due <-chan time.Time
		if len(r.roster().Keys) > 0 {
			due = time.After(rereadEvery - rereadRest)
		}
		select {
		case <-due:
		case <-r.doubt:
		case <-ctx.Done():
			return
		}
		err := r.Reload(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("keys and quotas stay as they were last read", "error", err)
		}
		failing = err != nil
		sleep.For(ctx, rereadRest)
	}
}

func (r *Registry) askToReread() {
	select {
	case r.doubt <- struct{}{}:
	default:
	}
}

// Reload puts in force what the repository has now.
func (r *Registry) Reload(ctx context.Context) error {
	r.turn.Lock()
	defer r.turn.Unlock()
	doc, _, err := r.load(ctx)
	if err == nil {
		r.enforce(doc)
	}
	return err
}

func (r *Registry) load(ctx context.Context) (doc document, version repo.Version, err error) {
	doc.Teams = map[string]storedTeam{}
	data, version, err := r.repo.Load(ctx, repo.Teams, objectName)
	if err == nil {
		err = format.Open(data, formatVersion, &doc)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return doc, "", fmt.Errorf("cannot read %s/%s in the repository: %w", repo.Teams, objectName, err)
	}
	return doc, version, nil
}

func (r *Registry) enforce(doc document) {
	next := &roster{doc, map[string]Key{}, map[string]Key{}}
	for _, key := range doc.Keys {
		next.byHash[key.SHA256], next.byID[key.ID] = key.Key, key.Key
	}
	r.current.Store(next)
}

var nobody roster

func (r *Registry) roster() *roster {
	if r == nil {
		return &nobody
	}
	return r.current.Load()
}

// update stores what change makes of the document, and calls it again if another node was quicker.
func (r *Registry) update(ctx context.Context, change func(*document) error) error {
	r.turn.Lock()
	defer r.turn.Unlock()
	defer r.askToReread() // a write that failed may yet have happened, and a first key must start the watch
	for {
		doc, version, err := r.load(ctx)
		if err != nil {
			return err
		}
		if err := change(&doc); err != nil {
			return err
		}
		doc.Version = formatVersion
		data, err := format.Seal(doc)
		if err == nil {
			err = r.repo.Swap(ctx, repo.Teams, objectName, version, data)
		}
		if err == nil {
			r.enforce(doc)
		}
		if !errors.Is(err, repo.ErrConflict) {
			return err
		}
	}
}

// Authenticate finds the key that secret is. How long that takes depends on the hash alone.
func (r *Registry) Authenticate(secret []byte) (Key, bool) {
	hash := hashOf(secret)
	key, ok := r.roster().byHash[string(hash[:])]
	if !ok && r != nil && IsSecret(secret) {
		r.askToReread()
	}
	return key, ok
}

// Key finds a key that has not been revoked.
func (r *Registry) Key(id string) (Key, bool) {
	key, ok := r.roster().byID[id]
	return key, ok
}

// Keys lists those that have not been revoked, oldest first.
func (r *Registry) Keys() (keys []Key) {
	for _, key := range r.roster().Keys {
		keys = append(keys, key.Key)
	}
	return keys
}

// Names lists the teams in order.
func (r *Registry) Names() []string { return slices.Sorted(maps.Keys(r.roster().Teams)) }

// Quota is a team's. The caller must not change it.
func (r *Registry) Quota(team string) Quota { return r.roster().Teams[team].Quota }

// CreateKey gives a team another key, whose secret cannot be had again. A team begins with its first.
func (r *Registry) CreateKey(ctx context.Context, team, name string) (key Key, secret string, err error) {
	if err := checkName(team); err != nil {
		return Key{}, "", err
	}
	if n := utf8.RuneCountInString(name); n > maxKeyName {
		return Key{}, "", fmt.Errorf("%w: a key's has at most %d characters, not %d", ErrInvalid, maxKeyName, n)
	}
	key, secret = Key{ident.New(), team, name, time.Now().UTC()}, NewSecret()
	hash := hashOf([]byte(secret))
	return key, secret, r.update(ctx, func(doc *document) error {
		if _, known := doc.Teams[team]; !known {
			doc.Teams[team] = storedTeam{}
		}
		if _, stored := doc.find(key.ID); !stored { // as it is after a try whose reply was lost
			doc.Keys = append(doc.Keys, storedKey{key, string(hash[:])})
		}
		return nil
	})
}

func (d *document) find(id string) (at int, ok bool) {
	at = slices.IndexFunc(d.Keys, func(key storedKey) bool { return key.ID == id })
	return at, at >= 0
}

// Revoke ends the key with this id. Its team keeps all that it has.
func (r *Registry) Revoke(ctx context.Context, id string) (revoked Key, err error) {
	err = r.update(ctx, func(doc *document) error {
		at, ok := doc.find(id)
		switch {
		case ok:
			revoked, doc.Keys = doc.Keys[at].Key, slices.Delete(doc.Keys, at, at+1)
		case revoked.ID == "":
			r.enforce(*doc) // another node may just have revoked it
			// Not quoted, since a secret is easily given for an id.
			return fmt.Errorf("%w; `aenv key ls` shows their ids", ErrNoKey)
		}
		return nil
	})
	return revoked, err
}

// SetQuota changes some of a team's limits. One that is nil is lifted.
func (r *Registry) SetQuota(ctx context.Context, team string, limits map[Resource]*int) error {
	return r.update(ctx, func(doc *document) error {
		stored, known := doc.Teams[team]
		if !known {
			return fmt.Errorf("%w: %.40q; a team begins with its first key", ErrNoTeam, team)
		}
		if stored.Quota == nil {
			stored.Quota = Quota{}
		}
		for resource, limit := range limits {
			if delete(stored.Quota, resource); limit != nil {
				stored.Quota[resource] = *limit
			}
		}
		doc.Teams[team] = stored
		return nil
	})
}
