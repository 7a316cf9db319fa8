package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"agentenv/envd/api"
	"agentenv/envd/identity"
	"agentenv/envd/standin"
)

// Hostname is every guest's name.
const Hostname = "aenv"

// defaultUser is the account that E2B programs count on.
const defaultUser = "user"

// Adapt adds what E2B programs count on and an image lacks. Of the image's own
// files it changes only passwd, group, shadow and hosts, by appending. A second
// call changes nothing.
func (d Disk) Adapt() error {
	return d.enter(func() error {
		for _, step := range []struct {
			name string
			run  func() error
		}{
			{"make the standard directories", addStandardDirs},
			{"add the accounts", addAccounts},
			{"complete /etc/hosts", func() error { return CompleteHosts("/etc/hosts") }},
			{"link the missing programs", addPrograms},
			{"allow sudo", func() error { return addFile(standin.SudoersDir+"/aenv", standin.SudoersRule(defaultUser), 0o440) }},
			{"keep PATH in login shells", func() error { return addFile(standin.PathScript, standin.PathScriptText, 0o644) }},
		} {
			if err := step.run(); err != nil {
				return fmt.Errorf("%s: %w", step.name, err)
			}
		}
		return nil
	})
}

// addStandardDirs includes the mount points, which every start would otherwise make again.
func addStandardDirs() error {
	errs := []error{addDir("/tmp", 0o1777, Owner{}), addDir("/var/tmp", 0o1777, Owner{}), addDir("/root", 0o700, Owner{})}
	for _, dir := range []string{"/proc", "/sys", "/dev", "/run", "/etc"} {
		_, err := makeDirs(dir, Owner{})
		errs = append(errs, err)
	}
	return errors.Join(append(errs, addFile("/etc/resolv.conf", "", 0o644), addFile("/etc/hostname", "", 0o644))...)
}

func addAccounts() error {
	if err := errors.Join(addGroup("root", 0), addLogin("root", 0, 0, "/root"), addUser(defaultUser)); err != nil {
		return err
	}
	accounts, err := identity.ReadAccounts("/etc")
	if err != nil {
		return err
	}
	// The image may have had the account without its home. One such as /nonexistent is meant so.
	if user, _ := accounts.Find(defaultUser); strings.HasPrefix(user.Home, "/home/") {
		return makeHome(user.Home, Owner{int(user.UID), int(user.GID)})
	}
	return nil
}

// addPrograms puts each link where a package would put the real program, so
// that installing that replaces it.
func addPrograms() error {
	for _, program := range []struct{ path, standIn string }{
		{"/bin/bash", api.Bash},
		{"/bin/sh", api.Bash},
		{"/usr/bin/env", standin.AppletsDir + "/env"},
		{"/usr/bin/sudo", standin.SudoPath},
	} {
		target := program.standIn
		if own, ok := standin.Search(filepath.SplitList(api.DefaultPath), path.Base(program.path)); ok {
			target = own
		}
		if err := add(program.path, func(at string) error { return os.Symlink(target, at) }); err != nil {
			return err
		}
	}
	return nil
}

// add calls create if nothing is at name, once its directory exists.
func add(name string, create func(at string) error) error {
	dir, err := makeDirs(path.Dir(name), Owner{})
	if at := path.Join(dir, path.Base(name)); err == nil && !exists(at) {
		return create(at)
	}
	return err
}

func addDir(name string, mode uint32, owner Owner) error {
	return add(name, func(at string) error {
		_, err := makeDir(at, mode, owner)
		return err
	})
}

func addFile(name, text string, mode fs.FileMode) error {
	return add(name, func(at string) error { return os.WriteFile(at, []byte(text), mode) })
}

// CompleteHosts appends the guest's own names to a hosts file that lacks them.
func CompleteHosts(file string) error {
	old, err := os.ReadFile(file)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var names []string
	for line := range strings.Lines(string(old)) {
		line, _, _ = strings.Cut(line, "#")
		if fields := strings.Fields(line); len(fields) > 1 {
			names = append(names, fields[1:]...)
		}
	}
	var missing string
	if !slices.Contains(names, "localhost") {
		missing += "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
	}
	if !slices.Contains(names, Hostname) {
		missing += "127.0.1.1\t" + Hostname + "\n"
	}
	if missing == "" {
		return nil
	}
	return appendLines(file, missing)
}
