package simnode

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"agentenv/cluster"
	"agentenv/cluster/directory"
	"agentenv/internal/ident"
	"agentenv/sandbox"
	"agentenv/sandbox/lineage"
	"agentenv/snapshot"
	"agentenv/vmm"
)

// Sandbox is all that there is of one.
type Sandbox struct {
	ID, Template string
	// StartedAt is in Unix nanoseconds.
	StartedAt int64
	Paused    bool
}

// Compare gives the order of a list, oldest first.
func (s Sandbox) Compare(other Sandbox) int {
	return cmp.Or(cmp.Compare(s.StartedAt, other.StartedAt), cmp.Compare(s.ID, other.ID))
}

// Sandboxes returns those that the node has, oldest first.
func (n *Node) Sandboxes() []Sandbox {
	n.mu.Lock()
	defer n.mu.Unlock()
	all := make([]Sandbox, len(n.oldest))
	for i, s := range n.oldest {
		all[i] = *s
	}
	return all
}

// Create starts a sandbox, whether or not there is room.
func (n *Node) Create(template string, source cluster.Source) Sandbox {
	s := Sandbox{ID: cluster.NewID(n.ID), Template: template, StartedAt: time.Now().UnixNano()}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.cache.Use(template, source) {
		n.generation++
	}
	n.add(s)
	return s
}

// place and the two below need n.mu.
func (n *Node) place(s Sandbox) (i int, found bool) {
	return slices.BinarySearchFunc(n.oldest, s, func(a *Sandbox, b Sandbox) int { return a.Compare(b) })
}

func (n *Node) add(s Sandbox) {
	n.remove(s.ID)
	i, _ := n.place(s)
	n.byID[s.ID], n.oldest = &s, slices.Insert(n.oldest, i, &s)
	if !s.Paused {
		n.running++
	}
}

func (n *Node) remove(id string) {
	if s := n.byID[id]; s != nil {
		i, _ := n.place(*s)
		n.oldest = slices.Delete(n.oldest, i, i+1)
		if delete(n.byID, id); !s.Paused {
			n.running--
		}
	}
}

func (n *Node) find(id string) (Sandbox, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if s := n.byID[id]; s != nil {
		return *s, nil
	}
	return Sandbox{}, fmt.Errorf("the node %s has no sandbox %.40q", n.ID, id)
}

func (n *Node) store(s Sandbox) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.add(s)
}

// record is as large as that of a real sandbox with no variables and no metadata.
func (s Sandbox) record() sandbox.Record {
	started := time.Unix(0, s.StartedAt)
	return sandbox.Record{
		ID: s.ID, Options: sandbox.Options{TemplateID: ident.New(), Alias: s.Template}, Shape: vmm.Shape{CPUs: 2, MemoryMB: 1024},
		AccessToken: ident.Secret(), TrafficToken: ident.Secret(), VM: ident.New(), Pointer: snapshot.Pointer{Snapshot: ident.New()},
		State: sandbox.Paused, StartedAt: started, EndAt: time.Now(), Timeout: lifetime,
		Lineage: lineage.Path{
			{Node: ident.New(), Kind: lineage.Template, ID: s.Template, CreatedAt: started}, {Node: ident.New(), Kind: lineage.Created, ID: s.ID, CreatedAt: started},
		},
	}
}

// Pause stops a sandbox, and offers it to the nodes that meet the needs.
func (n *Node) Pause(ctx context.Context, id string, needs vmm.Needs) error {
	s, err := n.find(id)
	if err != nil {
		return err
	}
	record, err := s.record().Encode()
	if err != nil {
		return err
	}
	s.Paused = true
	n.store(s)
	return stillOurs(n.etcd.Offer(ctx, id, needs, record))
}

// Resume withdraws the offer, and runs the sandbox.
func (n *Node) Resume(ctx context.Context, id string) error {
	s, err := n.find(id)
	if err == nil {
		err = stillOurs(n.etcd.Withdraw(ctx, id))
	}
	if err == nil {
		s.Paused, s.StartedAt = false, time.Now().UnixNano()
		n.store(s)
	}
	return err
}

func stillOurs(takenBy string, err error) error {
	if takenBy != "" {
		return fmt.Errorf("the sandbox has been taken by %s", takenBy)
	}
	return err
}

// Take takes another node's offer. That node keeps its copy until LetGo.
func (n *Node) Take(ctx context.Context, request cluster.TakeRequest) error {
	where, err := n.etcd.Locate(ctx, request.From, request.Sandbox)
	switch {
	case err != nil:
		return err
	case where.Offer == nil:
		return directory.ErrWithdrawn
	}
	data, err := n.etcd.Record(where.Offer)
	if err != nil {
		return err
	}
	record, err := sandbox.DecodeRecord(data)
	if err = cmp.Or(err, n.cfg.Abilities.Check(where.Offer.Needs)); err != nil {
		return err
	}
	if err := n.etcd.Take(ctx, where.Offer, data); err != nil {
		return err
	}
	n.store(Sandbox{ID: record.ID, Template: record.Alias, StartedAt: record.StartedAt.UnixNano(), Paused: true})
	return nil
}

// LetGo forgets a sandbox that another node has taken.
func (n *Node) LetGo(ctx context.Context, id string) error {
	n.mu.Lock()
	n.remove(id)
	n.mu.Unlock()
	return n.etcd.Forget(ctx, id)
}
