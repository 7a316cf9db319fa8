package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
)

// In v2 only the root may have both processes and children with limits. So the processes
// of the server's cgroup move into this child of it, where its limits bind them as before.
const serverLeaf = "aenv-server"

// delegate makes a v2 controller available to the children of tree.
func delegate(tree Place, controller string) error {
	own := tree.parent()
	if err := own.offers(controller); err != nil {
		return err
	}
	// Unlike memory, cpu and pids are accepted beside processes, and would leave the children unusable.
	if _, err := os.Stat(own.file("cgroup.type")); err == nil { // which the root lacks
		if err := os.Mkdir(own.file(serverLeaf), 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := moveAll(own, own.child(serverLeaf)); err != nil {
			return err
		}
	}
	if err := write(own.file("cgroup.subtree_control"), "+"+controller); err != nil {
		return err
	}
	return write(tree.file("cgroup.subtree_control"), "+"+controller)
}

// undelegate leaves own as it was found, so that a process can be started in it again. It does
// nothing if it was never changed, or while another server's tree needs it.
func undelegate(own Place) {
	entries, _ := os.ReadDir(own.Dir) // it may have gone
	if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == serverLeaf }) ||
		slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.IsDir() && e.Name() != serverLeaf }) {
		return
	}
	if write(own.file("cgroup.subtree_control"), "-"+strings.Join(controllers, " -")) == nil && moveAll(own.child(serverLeaf), own) == nil {
		removeSoon(own.file(serverLeaf))
	}
}

func moveAll(from, to Place) error {
	for range 10 { // a process may fork before it is moved
		pids, err := os.ReadFile(from.file("cgroup.procs"))
		if err != nil || len(pids) == 0 {
			return err
		}
		for _, pid := range strings.Fields(string(pids)) {
			if err := write(to.file("cgroup.procs"), pid); err != nil && !errors.Is(err, syscall.ESRCH) {
				return err
			}
		}
	}
	return fmt.Errorf("%s has processes that cannot be moved", from.Dir)
}
