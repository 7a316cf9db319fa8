// Package repotest gives tests repositories on a real S3 server, behind a proxy that adds faults.
// The package's TestMain must be isolate.Main.
package repotest

import (
	"context"
	"crypto/rand"
	"strings"
	"sync"
	"testing"

	"github.com/minio/minio-go/v7"

	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/repo/faulty"
	"agentenv/repo/seaweed"
)

// server is started once for a test binary, whose variables then hold its key.
var server = sync.OnceValues(func() (*seaweed.Server, error) {
	s, err := seaweed.Start(context.Background())
	if err != nil {
		return nil, err
	}
	return s, s.Export()
})

// Warm starts the server in the background, so that other tests can run while the first New would wait.
func Warm() {
	go func() { _, _ = server() }() // New reports a failure
}

// Store is a place for one repository, with a proxy of its own.
type Store struct {
	*faulty.Proxy
	Server *seaweed.Server
	Prefix string
}

// New returns an empty store, which is emptied again when the test ends.
func New(t testing.TB) *Store {
	t.Helper()
	s, err := server()
	testenv.Must(t, err)
	store := &Store{Server: s, Prefix: strings.ToLower(rand.Text())}
	t.Cleanup(func() {
		ctx := context.Background()
		objects := s.Client.ListObjects(ctx, seaweed.Bucket, minio.ListObjectsOptions{Prefix: store.Prefix + "/", Recursive: true})
		for failed := range s.Client.RemoveObjects(ctx, seaweed.Bucket, objects, minio.RemoveObjectsOptions{}) {
			t.Error(failed.Err)
		}
	})
	return store.Another(t)
}

// Another returns the same place behind a new proxy, as a second node would see it.
func (s *Store) Another(t testing.TB) *Store {
	t.Helper()
	proxy, err := faulty.Start(s.Server.URL)
	testenv.Must(t, err)
	t.Cleanup(func() { proxy.Close() })
	return &Store{proxy, s.Server, s.Prefix}
}

// Config reaches the store through the proxy.
func (s *Store) Config() repo.Config {
	return repo.Config{OSS: &repo.OSS{Endpoint: s.URL, Region: seaweed.Region, Bucket: seaweed.Bucket, Prefix: s.Prefix}}
}

// Open opens the repository of Config.
func (s *Store) Open(t testing.TB) *repo.Repo {
	t.Helper()
	r, err := repo.Open(t.Context(), s.Config())
	testenv.Must(t, err)
	return r
}

// Flags make `aenv serve` use the store. It also needs this process's variables, or Server.Env.
func (s *Store) Flags() []string {
	return []string{"--repo", "oss", "--oss-endpoint", s.URL, "--oss-region", seaweed.Region, "--oss-bucket", seaweed.Bucket, "--oss-prefix", s.Prefix}
}
