package sandbox

import (
	"bytes"
	"errors"
	"path/filepath"
	"testing"

	"go.etcd.io/bbolt"

	"agentenv/internal/format"
	"agentenv/internal/testenv"
)

func TestNewerRecordsAreRefusedAndKept(t *testing.T) {
	newer := format.Mark(recordVersion + 1)
	for name, at := range map[string]struct{ bucket, key []byte }{"the database": {nodeBucket, formatKey}, "a record": {sandboxBucket, []byte("a")}} {
		path := filepath.Join(t.TempDir(), "records")
		r, err := OpenRecords(path)
		testenv.Must(t, err)
		testenv.Must(t, errors.Join(r.db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(at.bucket).Put(at.key, newer) }), r.Close()))

		if r, err = OpenRecords(path); err == nil {
			_, err = r.RunningVMs()
			testenv.Must(t, r.Close())
		}
		if !errors.Is(err, format.ErrNewer) {
			t.Errorf("%s: got %v", name, err)
		}
		db, err := bbolt.Open(path, 0o600, nil)
		testenv.Must(t, err)
		testenv.Must(t, errors.Join(db.View(func(tx *bbolt.Tx) error {
			if got := tx.Bucket(at.bucket).Get(at.key); !bytes.Equal(got, newer) {
				t.Errorf("%s now holds %q", name, got)
			}
			return nil
		}), db.Close()))
	}
}
