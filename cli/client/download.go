package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/envd/api"
	"agentenv/internal/e2b"
)

type download struct {
	caller
	user  string
	force bool
	maxMB uint32
}

func downloadCommand() *cobra.Command {
	var d download
	cmd := &cobra.Command{
		Use:   "download SANDBOX REMOTE [LOCAL]",
		Short: "Copy a file or directory out of a sandbox",
		Long: "Copy a file or directory out of a sandbox, merging directories.\n\n" +
			"It goes inside LOCAL if that is a directory or ends in /; the default is this directory.\n" +
			"A relative REMOTE starts at the user's home. REMOTE/. stands for the directory's contents.",
		Example:           "  aenv download $id /workspace/result.json\n  aenv download --force $id project ./backup/",
		Args:              takes(2, 3),
		ValidArgsFunction: completeFirst(sandboxes(awake), 2),
		RunE: calling(func(c caller, args []string) error {
			d.caller, args = c, append(args, ".")
			return d.run(args[0], args[1], args[2])
		}),
	}
	cmd.Flags().StringVarP(&d.user, "user", "u", "", "`user` at whose home a relative path starts (default the template's)")
	cmd.Flags().BoolVarP(&d.force, "force", "f", false, "replace files that exist")
	cmd.Flags().Uint32Var(&d.maxMB, "max-mb", 16384, "give up on a sandbox that sends more than this many `MiB`")
	return cmd
}

func (d download) run(id, remote, local string) error {
	if local == "" {
		return errors.New("the local path is empty")
	}
	if err := checkRemote(remote); err != nil {
		return err
	}
	guest, leave, err := d.enter(id)
	if err != nil {
		return err
	}
	defer leave()
	entry, err := guest.As(d.user).Stat(d.ctx, remote)
	if err != nil {
		return err
	}
	// The name is the one that the user typed, never the one that the guest reports.
	target := local
	if info, err := os.Stat(local); err == nil && info.IsDir() || strings.HasSuffix(local, "/") {
		target = strings.TrimSuffix(local, "/") + "/" + nameIn(remote)
	}
	return d.receive(guest.As("root"), entry, target)
}

func (d download) receive(guest e2b.User, entry e2b.Entry, target string) (err error) {
	dir := filepath.Dir(target)
	if info, err := os.Lstat(target); err == nil {
		if err := d.clash(target, entry.IsDir(), info); err != nil { // before a long wait
			return err
		}
		if info.IsDir() { // it may be a mount point
			dir = target
		}
	}
	staging := filepath.Join(dir, stagingName())
	if err := cmp.Or(os.MkdirAll(dir, 0o777), os.Mkdir(staging, 0o700)); err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, os.RemoveAll(staging)) }()
	if err := d.fetch(guest, entry, staging); err != nil {
		return err
	}
	staged := filepath.Join(staging, item)
	if err := d.merge(staged, target, func(string, string) error { return nil }); err != nil {
		return err
	}
	return d.merge(staged, target, os.Rename)
}

func (d download) fetch(guest e2b.User, entry e2b.Entry, staging string) error {
	root, err := os.OpenRoot(staging)
	if err != nil {
		return err
	}
	defer root.Close()
	u := &unpacker{root: root, room: int64(d.maxMB) << 20, omitted: omissions{note: d.note}}
	if entry.IsDir() {
		return d.fetchDirectory(guest, entry.Path, u)
	}
	contents, err := guest.Open(d.ctx, entry.Path)
	if err != nil {
		return err
	}
	defer contents.Close()
	return u.file(item, fs.FileMode(entry.Mode), entry.ModifiedTime, contents)
}

// fetchDirectory asks for a tar, since the protocol's listings change links and names.
func (d download) fetchDirectory(guest e2b.User, dir string, u *unpacker) error {
	ctx, cancel := context.WithCancel(d.ctx)
	defer cancel()
	packing, err := guest.Launch(ctx, e2b.Program{Argv: []string{api.Busybox, "tar", "-c", "-f", "-", "."}, Dir: dir})
	if err != nil {
		return err
	}
	archive, w := io.Pipe()
	defer archive.Close()
	go func() { w.CloseWithError(succeed(packing, w)) }()
	if err = u.archive(archive); err != nil {
		tidying, stop := d.afterwards()
		defer stop()
		_ = packing.Signal(tidying, "KILL") // or it reads the rest for nobody
	}
	return err
}

// merge calls move for each part of staged that takes a place under target. It
// follows no link that it finds there, as an earlier download may have made that.
func (d download) merge(staged, target string, move func(from, to string) error) error {
	existing, err := os.Lstat(target)
	if errors.Is(err, fs.ErrNotExist) {
		return move(staged, target)
	}
	info, stagedErr := os.Lstat(staged)
	if err := cmp.Or(err, stagedErr); err != nil {
		return err
	}
	if err := d.clash(target, info.IsDir(), existing); err != nil {
		return err
	}
	if !info.IsDir() {
		return move(staged, target)
	}
	entries, err := os.ReadDir(staged)
	for _, entry := range entries {
		if err == nil {
			err = d.merge(filepath.Join(staged, entry.Name()), filepath.Join(target, entry.Name()), move)
		}
	}
	return err
}

func (d download) clash(target string, isDir bool, existing fs.FileInfo) error {
	switch {
	case isDir && !existing.IsDir():
		return fmt.Errorf("%s is a directory in the sandbox but not here", target)
	case !isDir && existing.IsDir():
		return fmt.Errorf("%s is a directory here but not in the sandbox", target)
	case existing.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0:
		return fmt.Errorf("%s is not a file; for a stream, use `aenv exec SANDBOX cat PATH`", target)
	case !isDir && !d.force:
		return fmt.Errorf("%s exists; --force replaces it", target)
	}
	return nil
}
