// Package files serves the guest's filesystem: names and attributes through the
// filesystem.Filesystem service, contents through /files.
//
// Invariants:
//   - As on E2B, everything is done as root. The user of a request decides only
//     where relative paths start and who owns what is created.
//   - Contents are streamed, and only to and from regular files, so a request
//     neither holds a file in memory nor hangs on a FIFO.
//
// Service.watchers' mutex is the only lock, and is never held across I/O.
package files

import (
	"context"
	"errors"
	"io/fs"
	"mime"
	"net/http"
	"os"
	"path/filepath"
	"sync"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/envd/identity"
	"agentenv/envd/proto/filesystempb"
	"agentenv/envd/wire"
)

// maxEntries bounds a listing, which is built in the memory of PID 1.
const maxEntries = 200_000

// Service implements filesystem.Filesystem and the /files routes.
type Service struct {
	identity *identity.Store
	watchers struct {
		sync.Mutex
		byID map[string]*watcher
	}
}

// New returns the service.
func New(id *identity.Store) *Service {
	// The first lookup parses the system's tables. In the initramfs there are
	// none, which spares every sandbox that work on its first download.
	mime.TypeByExtension(".html")
	s := &Service{identity: id}
	s.watchers.byID = map[string]*watcher{}
	return s
}

// resolve returns the user of an RPC and what path means to that user.
func (s *Service) resolve(h http.Header, path string) (*identity.Caller, string, error) {
	caller, err := s.identity.RPCCaller(h)
	if err != nil {
		return nil, "", err
	}
	path, err = caller.Resolve(path)
	return caller, path, err
}

// missing reports whether err says that a path leads nowhere.
func missing(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) }

// lookupError classifies the failure to reach a path that should exist.
func lookupError(path string, err error) error {
	if missing(err) {
		return wire.Errorf(connect.CodeNotFound, "path '%s' does not exist", path)
	}
	return wire.Classify(err)
}

func requireDir(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return lookupError(path, err)
	}
	if !info.IsDir() {
		return wire.Errorf(connect.CodeInvalidArgument, "path '%s' is not a directory", path)
	}
	return nil
}

// makeDirs creates dir and its parents, and gives user those that it created.
func makeDirs(dir string, user *identity.User) error {
	err := requireDir(dir)
	if connect.CodeOf(err) != connect.CodeNotFound {
		return err
	}
	if err := makeDirs(filepath.Dir(dir), user); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); errors.Is(err, fs.ErrExist) {
		return requireDir(dir) // another request was first
	} else if err != nil {
		return wire.Classify(err)
	}
	return wire.Classify(ownerless(os.Lchown(dir, int(user.UID), int(user.GID))))
}

// ownerless excuses a chown that root is refused: that filesystem has no owners to change.
func ownerless(err error) error {
	if errors.Is(err, unix.EPERM) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// Stat describes one path.
func (s *Service) Stat(_ context.Context, req *connect.Request[filesystempb.StatRequest]) (*connect.Response[filesystempb.StatResponse], error) {
	caller, path, err := s.resolve(req.Header(), req.Msg.Path)
	if err != nil {
		return nil, err
	}
	entry, err := describe(path, caller.Accounts)
	if err != nil {
		return nil, err
	}
	return connect.NewResponse(&filesystempb.StatResponse{Entry: entry}), nil
}

// MakeDir creates a directory and its parents.
func (s *Service) MakeDir(_ context.Context, req *connect.Request[filesystempb.MakeDirRequest]) (*connect.Response[filesystempb.MakeDirResponse], error) {
	caller, path, err := s.resolve(req.Header(), req.Msg.Path)
	if err != nil {
		return nil, err
	}
	if requireDir(path) == nil {
		return nil, wire.Errorf(connect.CodeAlreadyExists, "directory '%s' already exists", path)
	}
	if err := makeDirs(path, &caller.User); err != nil {
		return nil, err
	}
	entry, err := describe(path, caller.Accounts)
	if err != nil {
		return nil, err
	}
	return connect.NewResponse(&filesystempb.MakeDirResponse{Entry: entry}), nil
}

// Move renames a path, creating the parents of its destination.
func (s *Service) Move(_ context.Context, req *connect.Request[filesystempb.MoveRequest]) (*connect.Response[filesystempb.MoveResponse], error) {
	caller, from, err := s.resolve(req.Header(), req.Msg.Source)
	if err != nil {
		return nil, err
	}
	to, err := caller.Resolve(req.Msg.Destination)
	if err != nil {
		return nil, err
	}
	if _, err := os.Lstat(from); err != nil {
		return nil, lookupError(from, err)
	}
	if err := makeDirs(filepath.Dir(to), &caller.User); err != nil {
		return nil, err
	}
	if err := os.Rename(from, to); err != nil {
		return nil, wire.Classify(err)
	}
	entry, err := describe(to, caller.Accounts)
	if err != nil {
		return nil, err
	}
	return connect.NewResponse(&filesystempb.MoveResponse{Entry: entry}), nil
}

// Remove deletes a path and all below it. A missing one is no error.
func (s *Service) Remove(_ context.Context, req *connect.Request[filesystempb.RemoveRequest]) (*connect.Response[filesystempb.RemoveResponse], error) {
	_, path, err := s.resolve(req.Header(), req.Msg.Path)
	if err != nil {
		return nil, err
	}
	// An empty path would be the whole workdir, which an unset variable should not cost.
	if req.Msg.Path == "" {
		return nil, wire.Errorf(connect.CodeInvalidArgument, "path is empty")
	}
	if err := os.RemoveAll(path); err != nil && !missing(err) {
		return nil, wire.Classify(err)
	}
	return connect.NewResponse(&filesystempb.RemoveResponse{}), nil
}

// ListDir lists a directory depth first, in name order.
func (s *Service) ListDir(ctx context.Context, req *connect.Request[filesystempb.ListDirRequest]) (*connect.Response[filesystempb.ListDirResponse], error) {
	caller, root, err := s.resolve(req.Header(), req.Msg.Path)
	if err != nil {
		return nil, err
	}
	if err := requireDir(root); err != nil {
		return nil, err
	}
	entries, err := list(ctx, nil, root, max(req.Msg.Depth, 1), caller.Accounts)
	if err != nil {
		return nil, wire.Classify(err)
	}
	return connect.NewResponse(&filesystempb.ListDirResponse{Entries: entries}), nil
}

// list appends the contents of dir to entries. What vanishes meanwhile is left out.
func list(ctx context.Context, entries []*filesystempb.EntryInfo, dir string, depth uint32, accounts *identity.Accounts) ([]*filesystempb.EntryInfo, error) {
	children, err := os.ReadDir(dir)
	if err != nil && !missing(err) {
		return nil, err
	}
	if len(entries)+len(children) > maxEntries {
		return nil, wire.Errorf(connect.CodeResourceExhausted, "the listing has more than %d entries", maxEntries)
	}
	for _, child := range children {
		path := filepath.Join(dir, child.Name())
		entry, err := describe(path, accounts)
		if connect.CodeOf(err) == connect.CodeNotFound {
			continue
		} else if err != nil {
			return nil, err
		}
		entries = append(entries, entry)
		if child.IsDir() && depth > 1 {
			if entries, err = list(ctx, entries, path, depth-1, accounts); err != nil {
				return nil, err
			}
		}
	}
	return entries, ctx.Err()
}
