package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

var errNotMounted = errors.New("no cgroup hierarchy with it is mounted")

// Check foretells Tree.Lacking for a server in this process's cgroups, and changes nothing.
func Check() error {
	own, err := Find("/proc", 0)
	if err != nil {
		return err
	}
	return own.check()
}

func (ps Places) check() (lacking error) {
	for _, controller := range controllers {
		err := errNotMounted
		if place, mounted := ps[controller]; mounted {
			err = place.aboveServer().offers(controller)
		}
		if err != nil {
			lacking = errors.Join(lacking, fmt.Errorf("%s: %w", controller, err))
		}
	}
	return lacking
}

// aboveServer is where a process was before a server moved it aside.
func (p Place) aboveServer() Place {
	if !p.V1 && filepath.Base(p.Dir) == serverLeaf {
		return p.parent()
	}
	return p
}

// offers says why p could have no children under a controller.
func (p Place) offers(controller string) error {
	if err := unix.Access(p.Dir, unix.W_OK); err != nil {
		return fmt.Errorf("%s cannot be changed: %w", p.Dir, err)
	}
	if p.V1 {
		return nil
	}
	available, err := os.ReadFile(p.file("cgroup.controllers"))
	if err == nil && !slices.Contains(strings.Fields(string(available)), controller) {
		return fmt.Errorf("it is not delegated to %s", p.Dir)
	}
	return err
}
