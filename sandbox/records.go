package sandbox

import (
	"encoding/json"
	"fmt"
	"time"

	"go.etcd.io/bbolt"

	"agentenv/internal/format"
	"agentenv/internal/ident"
)

// recordVersion is the newest record format that this build reads, and the one it writes.
const recordVersion = 1

var (
	sandboxBucket = []byte("sandboxes")
	nodeBucket    = []byte("node")
	nodeKey       = []byte("id")
	tokenKey      = []byte("token")
)

// Records is the node's database of sandboxes. Every change is synced.
type Records struct {
	db    *bbolt.DB
	node  string
	token string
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

// Close closes the database.
func (r *Records) Close() error { return r.db.Close() }

// put stores records, all or none.
func (r *Records) put(records ...Record) error {
	return r.db.Update(func(tx *bbolt.Tx) error {
		for _, record := range records {
			data, err := json.Marshal(storedRecord{recordVersion, record})
			if err == nil {
				err = tx.Bucket(sandboxBucket).Put([]byte(record.ID), data)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func (r *Records) delete(id string) error {
	return r.db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(sandboxBucket).Delete([]byte(id)) })
}

func (r *Records) all() (records []Record, err error) {
	err = r.db.View(func(tx *bbolt.Tx) error {
		return tx.Bucket(sandboxBucket).ForEach(func(id, data []byte) error {
			var stored storedRecord
			if err := format.Decode(data, recordVersion, &stored); err != nil {
				return fmt.Errorf("cannot read the record of sandbox %s in %s: %w", id, r.db.Path(), err)
			}
			records = append(records, stored.Record)
			return nil
		})
	})
	return records, err
}
