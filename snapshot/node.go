package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"agentenv/internal/format"
	"agentenv/internal/ident"
	"agentenv/internal/sleep"
	"agentenv/repo"
)

// A node that has been silent for silentAfter may be forgotten.
const (
	announceEvery = 5 * time.Minute
	silentAfter   = 3 * announceEvery
)

// Errors of ForgetNode.
var (
	ErrNoSuchNode = errors.New("the repository knows no such node")
	ErrNodeInUse  = errors.New("the node may still be running")
)

// Node is what a node last said of itself.
type Node struct {
	ID      string    `json:"id"`
	Host    string    `json:"host"`
	Seen    time.Time `json:"seen"`
	Stopped bool      `json:"stopped"`
}

type storedNode struct {
	Version int `json:"version"`
	Node
	Token string `json:"token"`
}

// Tokens keeps, with a node's own records, the token that it gave the repository
// that it last joined. It tells that one from any other that has seen the node.
type Tokens interface {
	Token() string
	SetToken(string) error
}

var errForgotten = errors.New("the repository no longer knows this node, and may have deleted what it held")

// membership returns errForgotten unless the repository has this node's token.
func (s *Store) membership(ctx context.Context) (repo.Version, error) {
	var node storedNode
	data, version, err := s.repo.Load(ctx, repo.Nodes, s.node)
	if err == nil {
		err = format.Open(data, formatVersion, &node)
	}
	if missing(err) || err == nil && node.Token != s.tokens.Token() {
		return version, errForgotten
	}
	return version, unreadable(repo.Nodes, s.node, err)
}

// join makes this node known to the repository.
func (s *Store) join() error {
	if s.known {
		return s.announce(s.ctx, false)
	}
	if err := s.tokens.SetToken(ident.New()); err != nil {
		return err
	}
	s.announced.Store(new(time.Now()))
	return write(s.ctx, s.repo, repo.Nodes, s.node, s.self(false))
}

func (s *Store) self(stopped bool) storedNode {
	host, _ := os.Hostname() // it is only for people
	return storedNode{formatVersion, Node{s.node, host, time.Now().UTC(), stopped}, s.tokens.Token()}
}

// announce says that this node is there, unless it has been forgotten.
func (s *Store) announce(ctx context.Context, stopped bool) error {
	start := time.Now()
	version, err := s.membership(ctx)
	if err != nil {
		return err
	}
	data, err := format.Seal(s.self(stopped))
	if err == nil {
		err = s.repo.Swap(ctx, repo.Nodes, s.node, version, data)
	}
	if err == nil {
		s.announced.Store(&start)
	}
	return err
}

// stillKnown asks the repository only if this node has been silent for nearly long enough to be forgotten.
func (s *Store) stillKnown(ctx context.Context) error {
	if since(*s.announced.Load()) < silentAfter-announceEvery {
		return nil
	}
	return s.announce(ctx, false)
}

// signOff leaves pinned only what is still held. A store that was never swept does not know what that is.
func (s *Store) signOff() error {
	if !s.swept.Swap(false) {
		return nil
	}
	err := s.trim(s.grace)
	for errors.Is(err, errCollecting) && sleep.For(s.grace, firstRetry) {
		err = s.trim(s.grace)
	}
	return errors.Join(err, s.announce(s.grace, true))
}

// ForgetNode gives up all that a node which is gone for good had pinned or kept
// for itself, its paused sandboxes included. The next collection deletes it.
func (s *Store) ForgetNode(ctx context.Context, id string) error {
	if !validName.MatchString(id) || strings.HasPrefix(id, teamMark) {
		return fmt.Errorf("%w: %.100q", ErrNoSuchNode, id)
	}
	var node storedNode
	err := read(ctx, s.repo, repo.Nodes, id, &node)
	if unlessMissing(err) != nil {
		return err
	}
	if id == s.node || !node.Stopped && time.Since(node.Seen) < silentAfter {
		return fmt.Errorf("%w: stop %s, or wait until it has been silent for %v", ErrNodeInUse, id, silentAfter)
	}
	var objects []object
	for _, kind := range append([]repo.Kind{repo.Pins}, shelfKinds...) {
		entries, err := s.repo.List(ctx, kind, id+".")
		if err != nil {
			return err
		}
		for _, e := range entries {
			if e.Name != id+".json" { // a shared record, if id is a template's
				objects = append(objects, object{kind, e.Name})
			}
		}
	}
	if missing(err) && len(objects) == 0 {
		return fmt.Errorf("%w: %q", ErrNoSuchNode, id)
	}
	// Without this object, the node refuses to start with records that point at nothing.
	if err := s.repo.Delete(ctx, repo.Nodes, id); err != nil {
		return err
	}
	return forEach(ctx, objects, func(o object) error { return s.repo.Delete(ctx, o.kind, o.name) })
}

// A claim that has not been renewed for claimLapses is free.
const (
	claimRenewal = 10 * time.Second
	claimLapses  = 4 * claimRenewal
)

type claim struct {
	Version int       `json:"version"`
	Node    string    `json:"node"`
	Renewed time.Time `json:"renewed"`
}

// Claim waits until no other node is doing the work that key stands for, and keeps
// them waiting until release. It only saves work: nothing may depend on it for safety.
func (s *Store) Claim(ctx context.Context, key string) (release func(), err error) {
	mine := func() claim { return claim{formatVersion, s.node, time.Now().UTC()} }
	for wait := firstRetry; ; wait = min(2*wait, time.Second) {
		data, version, err := s.repo.Load(ctx, repo.Claims, key)
		if unlessMissing(err) != nil {
			return nil, err
		}
		var held claim
		if err = format.Open(data, formatVersion, &held); errors.Is(err, format.ErrNewer) {
			return nil, unreadable(repo.Claims, key, err)
		}
		if err != nil || held.Node == s.node || time.Since(held.Renewed) > claimLapses {
			if data, err = format.Seal(mine()); err == nil {
				err = s.repo.Swap(ctx, repo.Claims, key, version, data)
			}
			if err == nil {
				break
			}
			if !errors.Is(err, repo.ErrConflict) {
				return nil, err
			}
		}
		if !sleep.For(ctx, wait) {
			return nil, context.Cause(ctx)
		}
	}
	// If either of these fails, the claim lapses.
	stop := repeat(s.ctx, claimRenewal, func(ctx context.Context) { _ = write(ctx, s.repo, repo.Claims, key, mine()) })
	return func() {
		stop()
		_ = s.repo.Delete(s.grace, repo.Claims, key)
	}, nil
}
