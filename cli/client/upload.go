package client

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/envd/api"
	"agentenv/internal/e2b"
)

//go:embed place.sh
var placeScript string

func uploadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "upload SANDBOX LOCAL [REMOTE]",
		Short: "Copy a file or directory into a sandbox",
		Long: "Copy a file or directory into a sandbox, replacing files and merging directories.\n\n" +
			"It goes inside REMOTE if that is a directory or ends in /. A relative REMOTE starts at the\n" +
			"user's home, which is the default. LOCAL/. stands for the directory's contents.",
		Example:           "  aenv upload $id ./project /workspace/\n  aenv upload -u root $id motd /etc/motd",
		Args:              takes(2, 3),
		ValidArgsFunction: completeFirst(sandboxes(awake), 1),
	}
	user := cmd.Flags().StringP("user", "u", "", "`user` who owns the copy (default the template's)")
	cmd.RunE = calling(func(c caller, args []string) error {
		args = append(args, "~")
		return c.upload(args[0], *user, args[1], args[2])
	})
	return cmd
}

func (c caller) upload(id, user, local, remote string) error {
	info, err := os.Stat(local)
	if err := cmp.Or(err, checkRemote(remote), checkText(nameIn(local))); err != nil {
		return err
	}
	if !info.IsDir() && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a file or a directory; to send a stream, pipe it into `aenv exec`", local)
	}
	guest, leave, err := c.enter(id)
	if err != nil {
		return err
	}
	defer leave()
	u := upload{caller: c, user: guest.As(user), root: guest.As("root"), local: local}
	if err := u.stage(remote, info.IsDir()); err != nil {
		return err
	}
	if info.IsDir() {
		err = u.directory()
	} else {
		err = u.file(info.Mode())
	}
	ctx, cancel := c.afterwards()
	defer cancel()
	return cmp.Or(err, u.root.Remove(ctx, u.staging))
}

func checkRemote(path string) error {
	if path == "" {
		return errors.New("the path in the sandbox is empty")
	}
	return checkText(path)
}

type upload struct {
	caller
	user, root             e2b.User
	local, staging, target string
}

// stage makes the staging directory on the target's filesystem: inside the target if that
// is to be merged with, as it may be a mount point, and otherwise beside it.
func (u *upload) stage(remote string, merging bool) error {
	existing, err := u.look(remote)
	if err == nil && (existing.IsDir() || strings.HasSuffix(remote, "/")) {
		remote = strings.TrimSuffix(remote, "/") + "/" + nameIn(u.local)
		existing, err = u.look(remote)
	}
	if err != nil {
		return err
	}
	dir, name := path.Split(remote)
	if merging && existing.IsDir() {
		dir, name = remote+"/", "."
	} else if merging && existing.Path != "" { // before a long wait
		return fmt.Errorf("%s is not a directory", existing.Path)
	}
	made, err := u.user.MakeDir(u.ctx, dir+stagingName())
	u.staging, u.target = made.Path, path.Join(path.Dir(made.Path), name)
	return err
}

// look returns no entry, and no error, for a path that is missing.
func (u *upload) look(remote string) (e2b.Entry, error) {
	entry, err := u.user.Stat(u.ctx, remote)
	if e2b.Status(err) == http.StatusNotFound {
		err = nil
	}
	return entry, err
}

func (u *upload) place(ctx context.Context, mode string) (*e2b.Attached, error) {
	// With -p, bash takes no options or functions from the template's variables.
	argv := []string{api.Bash, "-p", "-c", placeScript, "upload", api.Busybox, path.Join(u.staging, item), u.target, mode}
	return u.root.Launch(ctx, e2b.Program{Argv: argv, Dir: "/", Stdin: mode == ""})
}

func (u *upload) file(mode fs.FileMode) error {
	f, err := os.Open(u.local)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := u.user.Write(u.ctx, path.Join(u.staging, item), f); err != nil {
		return err
	}
	placing, err := u.place(u.ctx, fmt.Sprintf("%o", mode.Perm()))
	if err != nil {
		return err
	}
	return succeed(placing, io.Discard)
}

// directory goes as a tar, since the protocol's own uploads have no modes and no links.
func (u *upload) directory() error {
	ctx, cancel := context.WithCancelCause(u.ctx)
	defer cancel(nil)
	placing, err := u.place(ctx, "")
	if err != nil {
		return err
	}
	archive, w := io.Pipe()
	defer archive.Close()
	go func() { w.CloseWithError(pack(w, u.local, &omissions{note: u.note})) }()
	go func() {
		if err := feed(ctx, placing, archive); err != nil {
			cancel(err)
		}
	}()
	if err = succeed(placing, io.Discard); err == nil || ctx.Err() == nil {
		return err
	}
	tidying, stop := u.afterwards()
	defer stop()
	_ = placing.Signal(tidying, "KILL") // if it is out of reach, it waits for input and places nothing
	return context.Cause(ctx)
}

// pack writes dir as a tar in which its name is item.
func pack(w io.Writer, dir string, omitted *omissions) error {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(w, 1<<20) // each write is a request
	archive := tar.NewWriter(buffered)
	err = filepath.Walk(dir, func(file string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		if info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
			omitted.add(file, notCopyable)
			return nil
		}
		name, err := filepath.Rel(dir, file)
		if err != nil {
			return err
		}
		return packEntry(archive, file, path.Join(item, name), info)
	})
	if err != nil {
		return err
	}
	return cmp.Or(archive.Close(), buffered.Flush())
}

func packEntry(archive *tar.Writer, file, name string, info fs.FileInfo) (err error) {
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatGNU}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
		return archive.WriteHeader(header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(file); err != nil {
			return err
		}
		return archive.WriteHeader(header)
	}
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	header.Typeflag, header.Size = tar.TypeReg, info.Size()
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	if _, err = io.CopyN(archive, f, header.Size); errors.Is(err, io.EOF) {
		return fmt.Errorf("%s shrank while it was being read", file)
	}
	return err
}
