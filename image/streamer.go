package image

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/distribution/reference"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// maxSessions bounds the repositories that a Streamer remembers being signed in to.
const maxSessions = 1024

// Streamer reads blobs by range, with no credentials but those in Docker's files.
// It is safe for concurrent use.
type Streamer struct {
	registries Registries
	timeout    time.Duration

	mu       sync.Mutex
	sessions map[signIn]*session
}

type signIn struct {
	repository string
	anonymous  bool
}

// Streamer returns one that gives each read so long, or a minute if timeout is zero.
func (r Registries) Streamer(timeout time.Duration) *Streamer {
	return &Streamer{registries: r, timeout: cmp.Or(timeout, time.Minute), sessions: map[signIn]*session{}}
}

// Blob asks the registry nothing until it is read. An anonymous one uses Docker's files only for a mirror, as Open does.
func (s *Streamer) Blob(repository, blob string, size int64, anonymous bool) (*Blob, error) {
	named, err := parseName(repository)
	if err != nil {
		return nil, err
	}
	if err := validate(oci.Descriptor{Digest: digest.Digest(blob), Size: size}); err != nil {
		return nil, err
	}
	at, mirrored, err := s.registries.locate(named)
	if err != nil {
		return nil, err
	}
	key := signIn{repository, anonymous && !mirrored}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sessions[key] == nil {
		if len(s.sessions) >= maxSessions {
			clear(s.sessions) // open blobs keep theirs
		}
		s.sessions[key] = &session{at: at, named: named, anonymous: key.anonymous, turn: make(chan struct{}, 1)}
	}
	return &Blob{session: s.sessions[key], digest: blob, size: size, timeout: s.timeout}, nil
}

// session is the sign-in that a repository's blobs share.
type session struct {
	at        endpoint
	named     reference.Named
	anonymous bool

	turn chan struct{} // a lock that can be given up on
	repo *repository
}

// connected signs in if that has not been done, or was done only as refused.
// Tokens renew themselves, but a password from a credential helper expires too.
func (s *session) connected(ctx context.Context, refused *repository) (*repository, error) {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if s.repo != nil && s.repo != refused {
		return s.repo, nil
	}
	var creds *Credentials
	if s.anonymous {
		creds = Anonymous
	}
	repo, err := newRepository(ctx, s.at, s.named, creds)
	if err != nil {
		return nil, err
	}
	repo.reached = true // when the image was pulled
	if err = repo.signIn(ctx, repo.name.Scope(transport.PullScope)); err == nil {
		s.repo = repo
	}
	return repo, err
}
