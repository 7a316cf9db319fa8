// Package build makes templates: those that users describe as steps on an image
// or on another template, and the built-in ones.
//
// Each step that touches files runs in a machine of its own and becomes one disk
// layer, known by the disk below it and the step. So a step is cached for as long
// as anything uses its layer, and a team's builds that run the same step share one run.
//
// Invariants:
//   - A name is given only to a build that has succeeded and is durable.
//   - Every build of a name is given the same template id.
//
// Lock order: Service.mu, then Build.mu.
package build

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sync/singleflight"

	"agentenv/sandbox"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/team"
	"agentenv/template"
	"agentenv/template/images"
	"agentenv/template/uploads"
	"agentenv/vmm"
)

const (
	// buildTimeout bounds a build from its start, waiting included.
	buildTimeout = 12 * time.Hour
	// retention is how long a build is remembered before it starts and after it
	// ends. Its good steps, and those of what it copied from, stay cached for as long.
	retention = time.Hour
	// maxEnded bounds the builds that are remembered after their end.
	maxEnded = 1024
)

// Errors that callers tell apart.
var (
	ErrNotFound = errors.New("build not found")
	ErrInvalid  = errors.New("invalid build")

	errStopping = sandbox.ErrClosed
)

// Config is what a Service works with.
type Config struct {
	Catalog   *template.Catalog
	Runtime   *machine.Runtime
	Snapshots *snapshot.Store
	Images    *images.Library
	Uploads   *uploads.Store
	// OnRequest are the built-in templates that are made when first asked for, by name.
	OnRequest map[string]func() (Recipe, error)
	// MaxUnfinished bounds a team's builds that are waiting or running. Zero is no bound.
	MaxUnfinished int
}

// Service is one team's builds on this node. It is safe for concurrent use.
type Service struct {
	Config
	*workshop

	// Guarded by mu.
	builds map[string]*Build
	ended  []*Build // oldest first
}

// workshop is what all teams' services share.
type workshop struct {
	operator *Service      // which makes the built-in templates
	slots    chan struct{} // one for each build that may run machines
	builtIns singleflight.Group

	ctx     context.Context
	stop    context.CancelCauseFunc
	running sync.WaitGroup

	mu       sync.Mutex
	services []*Service
}

// New returns the operator's service, with no builds.
func New(cfg Config) *Service {
	w := &workshop{slots: make(chan struct{}, max(4, 2*runtime.NumCPU()))}
	w.ctx, w.stop = context.WithCancelCause(context.Background())
	w.operator = w.add(cfg)
	return w.operator
}

// For returns the service of the team that has this catalog and library. A team must have only one.
func (s *Service) For(catalog *template.Catalog, library *images.Library) *Service {
	cfg := s.Config
	cfg.Catalog, cfg.Images = catalog, library
	return s.add(cfg)
}

func (w *workshop) add(cfg Config) *Service {
	s := &Service{Config: cfg, workshop: w, builds: map[string]*Build{}}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.services = append(w.services, s)
	return s
}

// Close ends every team's builds that are under way, and forgets all.
func (s *Service) Close() {
	s.mu.Lock()
	s.stop(errStopping)
	services := s.services
	s.mu.Unlock()
	s.running.Wait()
	for _, service := range services {
		for _, b := range service.List() {
			service.forget(b, errStopping)
		}
	}
}

// Order is what is known of a build before its steps are.
type Order struct {
	Name       string
	TemplateID string   // that it has, or will have
	Tags       []string // at least one
	vmm.Shape
	MinFreeDiskMB int
}

// Open records a build, which waits for Start.
func (s *Service) Open(order Order) (*Build, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.builds) - len(s.ended); s.MaxUnfinished > 0 && n >= s.MaxUnfinished {
		return nil, fmt.Errorf("%w: the team has %d builds waiting or running, and the limit is %d", team.ErrQuota, n, s.MaxUnfinished)
	}
	b := &Build{Order: order, ID: uuid.NewString(), CreatedAt: time.Now().UTC(), state: Waiting}
	b.ctx, b.cancel = context.WithCancelCause(s.ctx)
	s.builds[b.ID] = b
	b.expiry = time.AfterFunc(retention, func() { s.forget(b, fmt.Errorf("%w: it was not started in time", ErrNotFound)) })
	return b, nil
}

// Get finds a build that is remembered.
func (s *Service) Get(templateID, buildID string) (*Build, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := s.builds[buildID]; b != nil && b.TemplateID == templateID {
		return b, nil
	}
	return nil, fmt.Errorf("%w: %.100q; a build that made no template is forgotten after an hour, and when the server restarts", ErrNotFound, buildID)
}

// List returns the builds that are remembered, newest first.
func (s *Service) List() (builds []*Build) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range s.builds {
		builds = append(builds, b)
	}
	slices.SortFunc(builds, func(a, b *Build) int { return b.CreatedAt.Compare(a.CreatedAt) })
	return builds
}

// Start checks a plan and carries it out in the background. Repeating it is no
// error, since a client that lost the answer will.
func (s *Service) Start(b *Build, plan Plan) error {
	j := &job{Service: s, Build: b, plan: plan}
	if err := j.prepare(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.ctx.Err() != nil || !b.begin() {
		j.closeFiles()
		return context.Cause(b.ctx)
	}
	b.expiry.Stop()
	s.running.Go(func() {
		defer j.closeFiles()
		s.end(b, j.run())
	})
	return nil
}

func (s *Service) end(b *Build, err error) {
	b.end(err)
	if _, _, failure := b.Status(); failure != nil { // the cause may quote its commands and their output, and so a secret
		slog.Warn("a build failed, and its own log says why", "template", b.Name, "build", b.ID, "step", failure.Step)
	} else {
		slog.Info("template built", "template", b.Name, "build", b.ID)
	}
	s.mu.Lock()
	evicted := b
	if s.builds[b.ID] != nil {
		b.expiry.Reset(retention)
		if s.ended, evicted = append(s.ended, b), nil; len(s.ended) > maxEnded {
			evicted = s.ended[0]
		}
	}
	s.mu.Unlock()
	if evicted != nil {
		s.forget(evicted, nil)
	}
}

// forget ends a build if it is running, and lets go of all that it holds.
func (s *Service) forget(b *Build, cause error) {
	b.cancel(cause)
	s.mu.Lock()
	delete(s.builds, b.ID)
	s.ended = slices.DeleteFunc(s.ended, func(other *Build) bool { return other == b })
	b.expiry.Stop()
	s.mu.Unlock()
	b.release()
}

// Delete removes what ref names from the catalog. If that is a whole template,
// its builds are ended and forgotten too, even if none has succeeded.
func (s *Service) Delete(ref template.Ref) error {
	name, id, found := ref.Name, ref.Name, false
	if about, err := s.Catalog.Find(ref.Name); err == nil {
		name, id = about.Name, about.ID
	}
	for _, b := range s.List() {
		if ref.Tag == "" && (b.Name == name || b.TemplateID == id) {
			b.naming.Lock() // so that it names nothing after the deletion
			s.forget(b, fmt.Errorf("%w: its template was deleted", ErrNotFound))
			b.naming.Unlock()
			found = true
		}
	}
	if err := s.Catalog.Delete(ref); !found || !errors.Is(err, template.ErrNotFound) {
		return err
	}
	return nil
}
