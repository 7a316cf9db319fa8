package boot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
	"agentenv/envd/rootfs"
)

// namesDir holds the files that are shown in place of the image's.
const namesDir = api.Dir + "/etc"

// configureNames makes name resolution work, and keeps the files that it shows
// in place of etc's in shown. It writes nothing to a disk that has been through it before.
func configureNames(etc, shown string) error {
	if err := errors.Join(os.MkdirAll(etc, 0o755), os.MkdirAll(shown, 0o755)); err != nil {
		return err
	}
	return errors.Join(
		rootfs.CompleteHosts(filepath.Join(etc, "hosts")),
		showLine(etc, shown, "resolv.conf", "nameserver "+api.GatewayAddr.String()),
		showLine(etc, shown, "hostname", rootfs.Hostname),
	)
}

// showLine mounts a file that holds line over etc's file name, unless that has
// the line. If it is a link, as to the file of a resolver that does not run
// here, the mount covers the link itself.
func showLine(etc, shown, name, line string) error {
	ours, theirs := filepath.Join(shown, name), filepath.Join(etc, name)
	if old, err := os.ReadFile(theirs); err == nil && slices.Contains(strings.Split(string(old), "\n"), line) {
		return nil
	}
	if _, err := os.Lstat(theirs); err != nil {
		if err := os.WriteFile(theirs, nil, 0o644); err != nil {
			return err
		}
	}
	if err := os.WriteFile(ours, []byte(line+"\n"), 0o644); err != nil {
		return err
	}
	return bindFile(ours, theirs)
}

// bindFile differs from mount(2) in not following a link at to.
func bindFile(from, to string) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, from, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err == nil {
		defer unix.Close(tree)
		err = unix.MoveMount(tree, "", unix.AT_FDCWD, to, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err != nil {
		return fmt.Errorf("mount %s on %s: %w", from, to, err)
	}
	return nil
}
