package rootfs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"agentenv/envd/identity"
)

// firstID is where the numbers of ordinary users and groups start.
const firstID = 1000

// AddUser makes spec, which is user[:group], name an account. Numbers need none.
func (d Disk) AddUser(spec string) error {
	return d.enter(func() error { return addUser(spec) })
}

func addUser(spec string) error {
	name, group, hasGroup := strings.Cut(spec, ":")
	accounts, err := identity.ReadAccounts("/etc")
	if err != nil {
		return err
	}
	_, userKnown := accounts.Find(name)
	_, groupKnown := accounts.FindGroup(group)
	switch {
	case !userKnown && !isName(name):
		return invalid("%q cannot be a user's name", name)
	case hasGroup && !groupKnown && !isName(group):
		return invalid("%q cannot be a group's name", group)
	case !userKnown:
		if err := addAccount(accounts, name); err != nil {
			return err
		}
		if !hasGroup {
			return nil
		}
		return addUser("0:" + group) // the group may be the one that came with the account
	case hasGroup && !groupKnown:
		return addGroup(group, accounts.FreeID(firstID))
	}
	return nil
}

// isName is about as strict as useradd.
func isName(name string) bool {
	const digits, letters = "0123456789", "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"
	return len(name) <= 32 && strings.Trim(name, digits+letters+".-") == "" &&
		strings.Trim(name, digits+".") != "" && name[0] != '-'
}

// addAccount writes passwd last, so that the account exists only when it is whole.
func addAccount(accounts *identity.Accounts, name string) error {
	uid := accounts.FreeID(firstID)
	gid, ok := accounts.FindGroup(name)
	if !ok {
		gid = uid
		if err := addGroup(name, gid); err != nil {
			return err
		}
	}
	home := "/home/" + name
	if err := makeHome(home, Owner{int(uid), int(gid)}); err != nil {
		return err
	}
	return addLogin(name, uid, gid, home)
}

func addGroup(name string, gid uint32) error {
	return addRow("/etc/group", name, fmt.Sprintf("x:%d:", gid))
}

// addLogin gives the account no password that could be typed. PAM, and so sudo,
// refuses an account that points at shadow and is not there.
func addLogin(name string, uid, gid uint32, home string) error {
	password := "*"
	if exists("/etc/shadow") && !hasRow("/etc/passwd", name) {
		password = "x"
		if err := addRow("/etc/shadow", name, "*::0:99999:7:::"); err != nil {
			return err
		}
	}
	return addRow("/etc/passwd", name, fmt.Sprintf("%s:%d:%d::%s:/bin/bash", password, uid, gid, home))
}

func hasRow(table, name string) bool {
	rows, _ := os.ReadFile(table) // appending will say why it cannot be read
	return strings.Contains("\n"+string(rows), "\n"+name+":")
}

func addRow(table, name, rest string) error {
	if hasRow(table, name) {
		return nil
	}
	return appendLines(table, name+":"+rest+"\n")
}

// appendLines makes the file if need be, and ends its last line first.
func appendLines(file, lines string) error {
	old, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		err = makeWayTo(file)
	}
	if err != nil {
		return err
	}
	if len(old) > 0 && old[len(old)-1] != '\n' {
		lines = "\n" + lines
	}
	f, err := os.OpenFile(file, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = f.WriteString(lines)
	return cmp.Or(err, f.Close())
}

// makeWayTo makes the directory that file will be in, even if file is a dangling link.
func makeWayTo(file string) error {
	for range maxLinks {
		dir, err := makeDirs(path.Dir(file), Owner{})
		target, notLink := os.Readlink(file)
		if err != nil || notLink != nil {
			return err
		}
		if file = target; !path.IsAbs(target) {
			file = path.Join(dir, target)
		}
	}
	return nil // opening it will report the loop
}

// makeHome leaves a home that exists as it is.
func makeHome(home string, owner Owner) error {
	if exists(home) {
		return nil
	}
	if err := addDir(home, 0o755, owner); err != nil {
		return err
	}
	return copySkeleton("/etc/skel", home, owner)
}

func copySkeleton(from, to string, owner Owner) error {
	entries, _ := os.ReadDir(from) // many images have none
	for _, entry := range entries {
		// Debian's clears the console, which fails a command that ends in `exit` under `set -e`.
		if entry.Name() == ".bash_logout" {
			continue
		}
		if err := copySkeletonEntry(path.Join(from, entry.Name()), path.Join(to, entry.Name()), owner); err != nil {
			return err
		}
	}
	return nil
}

func copySkeletonEntry(from, to string, owner Owner) error {
	info, err := os.Lstat(from)
	switch {
	case err != nil:
		return err
	case info.IsDir():
		return cmp.Or(addDir(to, uint32(info.Mode().Perm()), owner), copySkeleton(from, to, owner))
	case info.Mode().IsRegular():
		data, err := os.ReadFile(from)
		return cmp.Or(err, os.WriteFile(to, data, info.Mode().Perm()), os.Lchown(to, owner.UID, owner.GID))
	case info.Mode().Type() == fs.ModeSymlink:
		target, err := os.Readlink(from)
		return cmp.Or(err, os.Symlink(target, to), os.Lchown(to, owner.UID, owner.GID))
	}
	return nil
}
