package envd_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"connectrpc.com/connect"
	fusefs "github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	pb "agentenv/envd/proto/filesystempb"
)

func (g *guest) stat(path string) *pb.EntryInfo {
	g.Helper()
	return call(g, g.fs.Stat, &pb.StatRequest{Path: path}).Entry
}

func summary(e *pb.EntryInfo) string {
	return fmt.Sprintf("%s %s %o %s %s:%s", e.Name, strings.TrimPrefix(e.Type.String(), "FILE_TYPE_"), e.Mode, e.Permissions, e.Owner, e.Group)
}

func TestStat(t *testing.T) {
	g := newGuest(t)
	file := g.home + "/file"
	g.put(file, "12345")
	check(t, errors.Join(
		os.Chown(file, 1234, 999), os.Chmod(file, 0o640|os.ModeSetuid),
		unix.Setxattr(file, "user.e2b.key", []byte("value"), 0), unix.Setxattr(file, "user.other", nil, 0),
		os.Symlink("file", g.home+"/link"), os.Symlink("absent", g.home+"/dangling"), unix.Mkfifo(g.home+"/fifo", 0o600),
	))
	e := g.stat("file")
	info, err := os.Stat(file)
	check(t, err)
	equal(t, summary(e), "file FILE 640 -rw-r----- user:999")
	equal(t, []any{e.Path, e.Size, e.ModifiedTime.AsTime(), e.Metadata}, []any{file, int64(5), info.ModTime().UTC(), map[string]string{"key": "value"}})
	e = g.stat("~/link")
	equal(t, []any{summary(e), e.IsSymlink, e.GetSymlinkTarget()}, []any{"link FILE 640 -rw-r----- root:root", true, file})
	e = g.stat("dangling")
	equal(t, []any{e.Type, e.GetSymlinkTarget()}, []any{pb.FileType_FILE_TYPE_SYMLINK, g.home + "/absent"})
	equal(t, summary(g.stat("fifo")), "fifo UNSPECIFIED 600 prw------- root:root")
	equal(t, summary(g.stat("")), "home DIRECTORY 755 drwxr-xr-x user:staff")

	refused(g, connect.CodeNotFound, g.fs.Stat, &pb.StatRequest{Path: "absent"})
	refused(g, connect.CodeNotFound, g.fs.Stat, &pb.StatRequest{Path: "file/below"})
	refused(g, connect.CodeInvalidArgument, g.fs.Stat, &pb.StatRequest{Path: "~root/x"})
	g.do("POST", pb.FilesystemStatProcedure, `{"path":"/"}`, append(as("nobody"), "Content-Type", "application/json")...).want(401, "invalid username")
}

func TestMakeMoveRemove(t *testing.T) {
	g := newGuest(t)
	equal(t, summary(call(g, g.fs.MakeDir, &pb.MakeDirRequest{Path: "a/b"}).Entry), "b DIRECTORY 755 drwxr-xr-x user:staff")
	equal(t, g.stat("a").Owner, "user")
	g.put(g.home+"/a/b/file", "kept")
	refused(g, connect.CodeAlreadyExists, g.fs.MakeDir, &pb.MakeDirRequest{Path: "a"})
	refused(g, connect.CodeInvalidArgument, g.fs.MakeDir, &pb.MakeDirRequest{Path: "a/b/file"})
	refused(g, connect.CodeInvalidArgument, g.fs.MakeDir, &pb.MakeDirRequest{Path: "a/b/file/below"})

	equal(t, call(g, g.fs.Move, &pb.MoveRequest{Source: "a/b", Destination: "x/y/z"}).Entry.Path, g.home+"/x/y/z")
	equal(t, g.get(g.home+"/x/y/z/file"), "kept")
	refused(g, connect.CodeNotFound, g.fs.Move, &pb.MoveRequest{Source: "a/b", Destination: "new/b"})
	equal(t, exists(g.home+"/new"), false)

	check(t, os.Symlink("x", g.home+"/link"))
	for _, path := range []string{"link", "absent", "x/y/z/file/below"} {
		call(g, g.fs.Remove, &pb.RemoveRequest{Path: path})
	}
	refused(g, connect.CodeInvalidArgument, g.fs.Remove, &pb.RemoveRequest{})
	equal(t, g.get(g.home+"/x/y/z/file"), "kept")
	call(g, g.fs.Remove, &pb.RemoveRequest{Path: "x"})
	equal(t, exists(g.home+"/x"), false)
}

func TestListDir(t *testing.T) {
	g := newGuest(t)
	for _, name := range []string{"d/b/deep/file", "d/b.txt", "d/a", "d/z\xff"} {
		g.put(g.home+"/"+name, "")
	}
	check(t, errors.Join(os.Symlink("d", g.home+"/link"), os.Symlink("b", g.home+"/d/c")))
	list := func(path string, depth uint32) string {
		var paths []string
		for _, e := range call(g, g.fs.ListDir, &pb.ListDirRequest{Path: path, Depth: depth}).Entries {
			paths = append(paths, strings.TrimPrefix(e.Path, g.home+"/"))
		}
		return strings.Join(paths, " ")
	}
	equal(t, list("d", 0), "d/a d/b d/b.txt d/c d/z\uFFFD")
	equal(t, list("link", 2), "link/a link/b link/b/deep link/b.txt link/c link/z\uFFFD")
	refused(g, connect.CodeNotFound, g.fs.ListDir, &pb.ListDirRequest{Path: "absent"})
	refused(g, connect.CodeInvalidArgument, g.fs.ListDir, &pb.ListDirRequest{Path: "d/a"})
}

func change(e *pb.FilesystemEvent) string {
	return fmt.Sprint(strings.TrimPrefix(e.GetType().String(), "EVENT_TYPE_"), " ", e.GetName(), " ", e.GetEntry() != nil)
}

func TestWatchDir(t *testing.T) {
	g := newGuest(t)
	req := connect.NewRequest(&pb.WatchDirRequest{Recursive: true, IncludeEntry: true})
	req.Header().Set("Keepalive-Ping-Interval", "1")
	stream, err := g.fs.WatchDir(t.Context(), req)
	check(t, err)
	next := func() *pb.WatchDirResponse {
		t.Helper()
		equal(t, stream.Receive(), true)
		return stream.Msg()
	}
	expect := func(err error, want ...string) {
		t.Helper()
		check(t, err)
		for len(want) > 0 {
			if event := next().GetFilesystem(); event != nil {
				equal(t, change(event), want[0])
				want = want[1:]
			}
		}
	}
	equal(t, next().GetStart() != nil, true)
	expect(os.MkdirAll(g.home+"/a/b", 0o755), "CREATE a true", "CREATE a/b true")
	expect(os.WriteFile(g.home+"/a/f", []byte("x"), 0o644), "CREATE a/f true", "WRITE a/f true")
	expect(os.Chmod(g.home+"/a/f", 0o600), "CHMOD a/f true")
	expect(os.Rename(g.home+"/a/f", g.home+"/g"), "RENAME a/f false", "CREATE g true")
	expect(os.Remove(g.home+"/g"), "REMOVE g false")
	equal(t, next().GetKeepalive() != nil, true)

	for message, code := range map[string]string{`{}`: "deadline_exceeded", `{"path":"absent"}`: "not_found", `{"path":"/dev/null"}`: "invalid_argument"} {
		body, err := io.ReadAll(g.sendStream("127.0.0.1", pb.FilesystemWatchDirProcedure, "Connect-Timeout-Ms: 300\r\n", message).Body)
		check(t, err)
		reply{t: t, body: string(body)}.want(0, code)
	}
}

func TestPollingWatcher(t *testing.T) {
	g := newGuest(t)
	id := call(g, g.fs.CreateWatcher, &pb.CreateWatcherRequest{Path: "~"}).WatcherId
	poll := func() (changes []string) {
		for _, e := range call(g, g.fs.GetWatcherEvents, &pb.GetWatcherEventsRequest{WatcherId: id}).Events {
			changes = append(changes, change(e))
		}
		return changes
	}
	g.put(g.home+"/dir/unseen", "x")
	g.put(g.home+"/file", "x")
	equal(t, poll(), []string{"CREATE dir false", "CREATE file false", "WRITE file false"})
	equal(t, poll(), nil)
	call(g, g.fs.RemoveWatcher, &pb.RemoveWatcherRequest{WatcherId: id})
	refused(g, connect.CodeNotFound, g.fs.RemoveWatcher, &pb.RemoveWatcherRequest{WatcherId: id})
	refused(g, connect.CodeNotFound, g.fs.GetWatcherEvents, &pb.GetWatcherEventsRequest{WatcherId: id})
	refused(g, connect.CodeNotFound, g.fs.CreateWatcher, &pb.CreateWatcherRequest{Path: "absent"})
}

func TestWatchingFUSENeedsConsent(t *testing.T) {
	g := newGuest(t)
	server, err := fusefs.Mount(g.home, &fusefs.Inode{}, &fusefs.Options{MountOptions: fuse.MountOptions{DirectMountStrict: true}})
	check(t, err)
	defer func() { check(t, server.Unmount()) }()
	refused(g, connect.CodeInvalidArgument, g.fs.CreateWatcher, &pb.CreateWatcherRequest{})
	id := call(g, g.fs.CreateWatcher, &pb.CreateWatcherRequest{AllowNetworkMounts: true}).WatcherId
	call(g, g.fs.RemoveWatcher, &pb.RemoveWatcherRequest{WatcherId: id})
}
