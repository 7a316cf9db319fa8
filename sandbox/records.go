package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.etcd.io/bbolt"

	"agentenv/internal/failpoint"
	"agentenv/internal/format"
	"agentenv/internal/ident"
	"agentenv/internal/stage"
)

// recordVersion is the newest format, of the database and of a record, that this build reads, and the one it writes.
const recordVersion = 1

var (
	sandboxBucket = []byte("sandboxes")
	nodeBucket    = []byte("node")
	nodeKey       = []byte("id")
	tokenKey      = []byte("token")
	formatKey     = []byte("format")
	clusterKey    = []byte("cluster")
)

// Records is the node's database of sandboxes. Every change is synced.
type Records struct {
	db    *bbolt.DB
	node  string
	token string

	mu   sync.Mutex
	next *batch // that can still be joined
}

type storedRecord struct {
	Version int `json:"version"`
	Record
}

// OpenRecords opens the database at path, making it if need be.
func OpenRecords(path string) (*Records, error) {
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: time.Second, NoFreelistSync: true, FreelistType: bbolt.FreelistMapType})
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	r := &Records{db: db}
	err = db.Update(func(tx *bbolt.Tx) error {
		if _, err := tx.CreateBucketIfNotExists(sandboxBucket); err != nil {
			return err
		}
		node, err := tx.CreateBucketIfNotExists(nodeBucket)
		if err != nil {
			return err
		}
		if mark := node.Get(formatKey); mark != nil {
			err = format.CheckMark(mark, recordVersion)
		} else {
			err = node.Put(formatKey, format.Mark(recordVersion))
		}
		if err != nil {
			return err
		}
		if r.node, r.token = string(node.Get(nodeKey)), string(node.Get(tokenKey)); r.node != "" {
			return nil
		}
		r.node = ident.New()
		return node.Put(nodeKey, []byte(r.node))
	})
	if err != nil {
		db.Close()
		return nil, fmt.Errorf("prepare %s: %w", path, err)
	}
	return r, nil
}

// Node identifies this database, and so the node.
func (r *Records) Node() string { return r.node }

// Token is what ties these records to one repository.
func (r *Records) Token() string { return r.token }

// SetToken must come before any concurrent use.
func (r *Records) SetToken(token string) error {
	r.token = token
	return r.db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(nodeBucket).Put(tokenKey, []byte(token)) })
}

// setClustered refuses to take out of a cluster the paused sandboxes that other nodes may have taken.
func (r *Records) setClustered(clustered bool, stored []Record) error {
	return r.db.Update(func(tx *bbolt.Tx) error {
		node := tx.Bucket(nodeBucket)
		if clustered {
			return node.Put(clusterKey, []byte("yes"))
		}
		if node.Get(clusterKey) != nil && slices.ContainsFunc(stored, func(r Record) bool { return r.State == Paused }) {
			return errors.New("this node's paused sandboxes are a cluster's, and may be running on other nodes: set etcd again, and drain the node before it leaves")
		}
		return node.Delete(clusterKey)
	})
}

// Close closes the database.
func (r *Records) Close() error { return r.db.Close() }

// Import stores sandboxes that the next Open is to find.
func (r *Records) Import(records ...Record) error { return r.put(records...) }

// Encode gives the record as it is stored.
func (r Record) Encode() ([]byte, error) { return json.Marshal(storedRecord{recordVersion, r}) }

// DecodeRecord undoes Encode.
func DecodeRecord(data []byte) (Record, error) {
	var stored storedRecord
	err := format.Decode(data, recordVersion, &stored)
	return stored.Record, err
}

// put stores records, all or none.
func (r *Records) put(records ...Record) error {
	var writes []write
	for _, record := range records {
		data, err := record.Encode()
		if err != nil {
			return err
		}
		writes = append(writes, write{record.ID, data})
	}
	return r.commit(writes...)
}

func (r *Records) delete(id string) error { return r.commit(write{id: id}) }

// write is a sandbox's new record, or with no data its deletion.
type write struct {
	id   string
	data []byte
}

// batch is the writes that share one sync.
type batch struct {
	writes []write
	done   chan struct{}
	err    error
}

// commit gathers the writes that come during one sync into the next. bbolt's own Batch would make a lone write wait.
func (r *Records) commit(writes ...write) error {
	defer stage.Time("record", "sync")()
	r.mu.Lock()
	b, leader := r.next, r.next == nil
	if leader {
		b = &batch{done: make(chan struct{})}
		r.next = b
	}
	b.writes = append(b.writes, writes...)
	r.mu.Unlock()
	if !leader {
		<-b.done
		return b.err
	}
	defer close(b.done)
	closeBatch := sync.OnceFunc(func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.next = nil
	})
	defer closeBatch() // if the transaction never began
	b.err = r.db.Update(func(tx *bbolt.Tx) error {
		closeBatch()
		return errors.Join(b.apply(tx.Bucket(sandboxBucket)), failpoint.RecordBefore.Check())
	})
	failpoint.RecordAfter.Pass()
	return b.err
}

func (b *batch) apply(bucket *bbolt.Bucket) (err error) {
	for _, w := range b.writes {
		if w.data == nil {
			err = bucket.Delete([]byte(w.id))
		} else {
			err = bucket.Put([]byte(w.id), w.data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// RunningVMs names the machines of the sandboxes that are on record as running.
func (r *Records) RunningVMs() (vms []string, err error) {
	records, err := r.All()
	for _, record := range records {
		if record.State == Running {
			vms = append(vms, record.VM)
		}
	}
	return vms, err
}

// All reads every record.
func (r *Records) All() (records []Record, err error) {
	err = r.db.View(func(tx *bbolt.Tx) error {
		return tx.Bucket(sandboxBucket).ForEach(func(id, data []byte) error {
			record, err := DecodeRecord(data)
			if err != nil {
				return fmt.Errorf("cannot read the record of sandbox %s in %s: %w", id, r.db.Path(), err)
			}
			records = append(records, record)
			return nil
		})
	})
	return records, err
}
