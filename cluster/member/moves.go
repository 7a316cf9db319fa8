package member

import (
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"

	"agentenv/internal/format"
	"agentenv/repo"
	"agentenv/sandbox"
)

// A node that was out of touch learns from etcd which of its pauses were taken. If etcd has lost
// its data meanwhile, only the repository can say. So each move leaves an object there, named
// SANDBOX.MOVES.NODE, before the sandbox is run or changed on its new node.

const moveVersion = 1

// Arrived implements sandbox.Cluster.
func (m *Member) Arrived(record sandbox.Record) error {
	_, err := m.repo.Put(always, repo.Moves, fmt.Sprintf("%s.%d.%s", record.ID, record.Moves, m.id), func(w io.Writer) error {
		_, err := w.Write(format.Mark(moveVersion))
		return err
	})
	return m.laterIf(err, record.ID)
}

// recall gives, for an etcd that does not know this node, the nodes that have taken its sandboxes.
func (m *Member) recall(ctx context.Context) (takenBy map[string]string, err error) {
	records, err := m.records.All()
	if err != nil {
		return nil, err
	}
	takenBy, moves := map[string]string{}, map[string]int{}
	for _, r := range records {
		if r.Arriving {
			takenBy[r.ID] = sandbox.Unknown
		}
		if r.State != sandbox.Running {
			moves[r.ID] = r.Moves
		}
	}
	if len(moves) == 0 {
		return takenBy, nil
	}
	entries, err := m.repo.List(ctx, repo.Moves, "")
	for _, e := range entries {
		id, rest, _ := strings.Cut(e.Name, ".")
		count, node, _ := strings.Cut(rest, ".")
		latest, ours := moves[id]
		if n, _ := strconv.Atoi(count); ours && n > latest {
			takenBy[id], moves[id] = node, n
		}
	}
	return takenBy, err
}
