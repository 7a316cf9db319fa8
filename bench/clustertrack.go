package bench

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"agentenv/cluster"
	"agentenv/cluster/simnode"
	"agentenv/internal/e2b"
)

const (
	// listPages are read from each end of the list.
	listPages, listPage = 5, 100
	// etcdSettles is longer than etcd keeps writes from its file.
	etcdSettles = 300 * time.Millisecond
)

// move takes some sandboxes from their homes by the steps that real nodes take in etcd, and costs each step.
func (r *clusterRig) move() error {
	type journey struct {
		id       string
		from, to *simnode.Node
	}
	var moves []journey
	for i, n := range r.nodes {
		for _, s := range n.Sandboxes() {
			moves = append(moves, journey{s.ID, n, r.nodes[(i+1+rand.N(r.Nodes-1))%r.Nodes]})
		}
	}
	rand.Shuffle(len(moves), func(i, j int) { moves[i], moves[j] = moves[j], moves[i] })
	step := func(row string, do func(journey) error) func() error {
		return func() error {
			revision, size, errBefore := r.etcdStanding()
			err := r.measure(row, func() (clusterTally, error) {
				return atOnce(r.ctx, r.Connections, r.Moved, func(i int) error { return do(moves[i]) })
			})
			revisionAfter, sizeAfter, errAfter := r.etcdStanding()
			r.report.row(row).Etcd = &EtcdCost{(revisionAfter - revision) / float64(r.Moved), (sizeAfter - size) / float64(r.Moved)}
			return errors.Join(errBefore, err, errAfter)
		}
	}
	err := inTurn(
		step(rowOffer, func(j journey) error { return j.from.Pause(r.ctx, j.id, simulatedNeeds()) }),
		step(rowMove, func(j journey) error {
			if err := j.to.Take(r.ctx, cluster.TakeRequest{Sandbox: j.id, From: j.from.ID}); err != nil {
				return err
			}
			return j.from.LetGo(r.ctx, j.id)
		}),
		step(rowWithdraw, func(j journey) error { return j.to.Resume(r.ctx, j.id) }),
	)
	if err != nil {
		return err
	}
	// A real node would pass requests on until the gateway has heard.
	_, err = atOnce(r.ctx, r.Connections, r.Moved, func(i int) error {
		return r.await(func() error { return r.gateway.Call(r.ctx, http.MethodGet, "/sandboxes/"+moves[i].id, nil, nil) })
	})
	return err
}

func (r *clusterRig) etcdStanding() (revision, size float64, err error) {
	time.Sleep(etcdSettles)
	revision, errRevision := r.metric(r.etcd, "etcd_debugging_mvcc_current_revision")
	size, errSize := r.metric(r.etcd, "etcd_mvcc_db_total_size_in_use_in_bytes")
	return revision, size, errors.Join(errRevision, errSize)
}

func (r *clusterRig) list() (err error) {
	all := idsOf(r.sandboxes())
	err = inTurn(
		func() error { return r.walk(rowPage, r.gateway, all) },
		func() error { return r.walk(floorOf(rowPage), r.floorClient, idsOf(r.floor.Sandboxes())) },
		func() (err error) { r.report.Memory, err = r.readMemory(); return err },
	)
	if err != nil {
		return err
	}
	slices.Reverse(all)
	if _, err := r.expect(rowWholeList, r.gateway, "/sandboxes", all); err != nil {
		return err
	}
	after, err := r.readMemory()
	for i, m := range after {
		r.report.Memory[i].PeakBytes = m.PeakBytes
	}
	return err
}

// walk reads pages from both ends of a list, which should be of these ids.
func (r *clusterRig) walk(row string, client *e2b.Client, oldestFirst []string) (err error) {
	for _, order := range []string{"asc", "desc"} {
		ids, token := slices.Clone(oldestFirst), ""
		if order == "desc" {
			slices.Reverse(ids)
		}
		for page := range slices.Chunk(ids[:min(len(ids), listPages*listPage)], listPage) {
			if token, err = r.expect(row, client, fmt.Sprintf("/v2/sandboxes?order=%s&limit=%d&nextToken=%s", order, listPage, token), page); err != nil {
				return err
			}
		}
	}
	return nil
}

// expect times a list, and fails unless it is of these ids.
func (r *clusterRig) expect(row string, client *e2b.Client, path string, ids []string) (nextToken string, err error) {
	var body []byte
	var listed []struct{ SandboxID string }
	err = r.measure(row, func() (clusterTally, error) {
		return atOnce(r.ctx, 1, 1, func(int) (err error) {
			body, nextToken, err = getPage(r.ctx, client, client.URL+path)
			return err
		})
	})
	if err == nil {
		err = json.Unmarshal(body, &listed)
	}
	if err == nil && !slices.EqualFunc(listed, ids, func(s struct{ SandboxID string }, id string) bool { return s.SandboxID == id }) {
		err = fmt.Errorf("the %d sandboxes of %s are not the %d that it should have, in order", len(listed), path, len(ids))
	}
	return nextToken, err
}
