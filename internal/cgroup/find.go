package cgroup

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
)

// The controllers that a Group uses.
const (
	CPU    = "cpu"
	Memory = "memory"
	Tasks  = "pids"
)

var controllers = []string{CPU, Memory, Tasks}

// Place is a cgroup in one hierarchy.
type Place struct {
	Top string // where the hierarchy is mounted
	Dir string // Top, or under it
	V1  bool
}

func (p Place) file(name string) string { return filepath.Join(p.Dir, name) }

func (p Place) child(name string) Place { return Place{p.Top, p.file(name), p.V1} }

func (p Place) parent() Place { return Place{p.Top, filepath.Dir(p.Dir), p.V1} }

// Places are by controller. Several may be the same.
type Places map[string]Place

func (ps Places) distinct() (all []Place) {
	for _, c := range controllers {
		if p, ok := ps[c]; ok && !slices.Contains(all, p) {
			all = append(all, p)
		}
	}
	return all
}

// Find says where the process with pid is, or this one if it is 0, as far as the
// hierarchies are mounted. proc is where procfs is.
func Find(proc string, pid int) (Places, error) {
	all, err := procfs.NewFS(proc)
	if err != nil {
		return nil, err
	}
	self, err := all.Self()
	process := self
	if err == nil && pid != 0 {
		process, err = all.Proc(pid)
	}
	if err != nil {
		return nil, err
	}
	memberships, err := process.Cgroups()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	mounts, mountErr := self.MountInfo()
	if err := errors.Join(err, mountErr); err != nil {
		return nil, err
	}
	places := Places{}
	for _, controller := range controllers {
		if place, ok := locate(controller, memberships, mounts); ok {
			places[controller] = place
		}
	}
	return places, nil
}

func locate(controller string, memberships []procfs.Cgroup, mounts []*procfs.MountInfo) (Place, bool) {
	// A controller is in v2 only if no v1 hierarchy has it.
	i := slices.IndexFunc(memberships, func(c procfs.Cgroup) bool { return slices.Contains(c.Controllers, controller) })
	v1 := i >= 0
	if !v1 {
		if i = slices.IndexFunc(memberships, func(c procfs.Cgroup) bool { return c.HierarchyID == 0 }); i < 0 {
			return Place{}, false
		}
	}
	for _, mount := range slices.Backward(mounts) { // a later one may cover an earlier
		if _, has := mount.SuperOptions[controller]; v1 && (mount.FSType != "cgroup" || !has) || !v1 && mount.FSType != "cgroup2" {
			continue
		}
		if below, err := filepath.Rel(mount.Root, memberships[i].Path); err == nil && !strings.HasPrefix(below, "..") {
			return Place{mount.MountPoint, filepath.Join(mount.MountPoint, below), v1}, true
		}
	}
	return Place{}, false
}
