package files

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"path/filepath"
	"slices"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/envd/proto/filesystempb"
	"agentenv/envd/watch"
	"agentenv/envd/wire"
)

type watcher = watch.Watcher[*filesystempb.FilesystemEvent]

// watchRequest is what WatchDir and CreateWatcher both take.
type watchRequest interface {
	GetPath() string
	GetRecursive() bool
	GetIncludeEntry() bool
	GetAllowNetworkMounts() bool
}

var eventTypes = map[watch.Op]filesystempb.EventType{
	watch.Create: filesystempb.EventType_EVENT_TYPE_CREATE,
	watch.Write:  filesystempb.EventType_EVENT_TYPE_WRITE,
	watch.Remove: filesystempb.EventType_EVENT_TYPE_REMOVE,
	watch.Rename: filesystempb.EventType_EVENT_TYPE_RENAME,
	watch.Chmod:  filesystempb.EventType_EVENT_TYPE_CHMOD,
}

func (s *Service) watch(h http.Header, req watchRequest) (*watcher, error) {
	caller, root, err := s.resolve(h, req.GetPath())
	if err != nil {
		return nil, err
	}
	if err := requireDir(root); err != nil {
		return nil, err
	}
	if !req.GetAllowNetworkMounts() && onFilesystem(root, networkFilesystems) {
		return nil, wire.Errorf(connect.CodeInvalidArgument, "path '%s' is on a network filesystem, whose remote changes cannot be watched", root)
	}
	w, err := watch.New(root, req.GetRecursive(), func(name string, op watch.Op) *filesystempb.FilesystemEvent {
		event := &filesystempb.FilesystemEvent{Name: text(name), Type: eventTypes[op]}
		if req.GetIncludeEntry() && op != watch.Remove && op != watch.Rename {
			event.Entry, _ = describe(filepath.Join(root, name), caller.Accounts) // it may have gone again
		}
		return event
	})
	return w, watchError(err)
}

var networkFilesystems = []uint32{unix.NFS_SUPER_MAGIC, unix.SMB_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC}

func onFilesystem(path string, kinds []uint32) bool {
	var fs unix.Statfs_t
	return unix.Statfs(path, &fs) == nil && slices.Contains(kinds, uint32(fs.Type))
}

func watchError(err error) error {
	if errors.Is(err, watch.ErrOverflow) || errors.Is(err, unix.EMFILE) {
		return connect.NewError(connect.CodeResourceExhausted, err)
	}
	return wire.Classify(err)
}

// WatchDir streams the changes in a directory. Its start event says that none will be missed.
func (s *Service) WatchDir(ctx context.Context, req *connect.Request[filesystempb.WatchDirRequest], stream *connect.ServerStream[filesystempb.WatchDirResponse]) error {
	w, err := s.watch(req.Header(), req.Msg)
	if err != nil {
		return err
	}
	defer w.Close()
	interval := wire.KeepaliveInterval(req.Header())
	keepalive := time.NewTimer(interval)
	defer keepalive.Stop()
	send := func(r *filesystempb.WatchDirResponse) error {
		keepalive.Reset(interval)
		return stream.Send(r)
	}
	err = send(&filesystempb.WatchDirResponse{Event: &filesystempb.WatchDirResponse_Start{Start: &filesystempb.WatchDirResponse_StartEvent{}}})
	for err == nil {
		select {
		case <-w.Ready():
			err = sendChanges(w, send)
		case <-keepalive.C:
			err = send(&filesystempb.WatchDirResponse{Event: &filesystempb.WatchDirResponse_Keepalive{Keepalive: &filesystempb.WatchDirResponse_KeepaliveEvent{}}})
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return watchError(err)
}

func sendChanges(w *watcher, send func(*filesystempb.WatchDirResponse) error) error {
	events, err := w.Take()
	for _, event := range events {
		if err := send(&filesystempb.WatchDirResponse{Event: &filesystempb.WatchDirResponse_Filesystem{Filesystem: event}}); err != nil {
			return err
		}
	}
	return err
}

// CreateWatcher starts a watch that is read by polling.
func (s *Service) CreateWatcher(_ context.Context, req *connect.Request[filesystempb.CreateWatcherRequest]) (*connect.Response[filesystempb.CreateWatcherResponse], error) {
	w, err := s.watch(req.Header(), req.Msg)
	if err != nil {
		return nil, err
	}
	id := rand.Text()
	s.watchers.Lock()
	defer s.watchers.Unlock()
	s.watchers.byID[id] = w
	return connect.NewResponse(&filesystempb.CreateWatcherResponse{WatcherId: id}), nil
}

// GetWatcherEvents returns the changes since it was last called.
func (s *Service) GetWatcherEvents(_ context.Context, req *connect.Request[filesystempb.GetWatcherEventsRequest]) (*connect.Response[filesystempb.GetWatcherEventsResponse], error) {
	s.watchers.Lock()
	w := s.watchers.byID[req.Msg.WatcherId]
	s.watchers.Unlock()
	if w == nil {
		return nil, unknownWatcher(req.Msg.WatcherId)
	}
	events, err := w.Take()
	if err != nil {
		return nil, watchError(err)
	}
	return connect.NewResponse(&filesystempb.GetWatcherEventsResponse{Events: events}), nil
}

// RemoveWatcher ends a watch that CreateWatcher started.
func (s *Service) RemoveWatcher(_ context.Context, req *connect.Request[filesystempb.RemoveWatcherRequest]) (*connect.Response[filesystempb.RemoveWatcherResponse], error) {
	s.watchers.Lock()
	w := s.watchers.byID[req.Msg.WatcherId]
	delete(s.watchers.byID, req.Msg.WatcherId)
	s.watchers.Unlock()
	if w == nil {
		return nil, unknownWatcher(req.Msg.WatcherId)
	}
	w.Close()
	return connect.NewResponse(&filesystempb.RemoveWatcherResponse{}), nil
}

func unknownWatcher(id string) error {
	return wire.Errorf(connect.CodeNotFound, "watcher %q not found", id)
}
