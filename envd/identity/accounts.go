package identity

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"connectrpc.com/connect"

	"agentenv/envd/wire"
)

// User is an account.
type User struct {
	Name, Home string
	UID, GID   uint32
	// Groups holds GID and the supplementary groups.
	Groups []uint32
}

type group struct {
	name, members string
	gid           uint32
}

// Accounts is one reading of passwd and group. It never changes. os/user will
// not do: it fails on an image without these files, and reads them again for each name.
type Accounts struct {
	users  []User
	groups []group
}

// Accounts reads the guest's accounts.
func (s *Store) Accounts() (*Accounts, error) { return ReadAccounts(s.etc) }

// ReadAccounts reads passwd and group in etc. root exists even on an empty disk.
func ReadAccounts(etc string) (*Accounts, error) {
	a := &Accounts{}
	err := errors.Join(
		readTable(filepath.Join(etc, "passwd"), 6, func(f []string) {
			uid, uidOK := parseID(f[2])
			if gid, gidOK := parseID(f[3]); uidOK && gidOK {
				a.users = append(a.users, User{Name: f[0], UID: uid, GID: gid, Home: filepath.Join("/", f[5])})
			}
		}),
		readTable(filepath.Join(etc, "group"), 4, func(f []string) {
			if gid, ok := parseID(f[2]); ok {
				a.groups = append(a.groups, group{name: f[0], gid: gid, members: f[3]})
			}
		}),
	)
	if err != nil {
		return nil, wire.Errorf(connect.CodeInternal, "read the accounts: %w", err)
	}
	a.users = append(a.users, User{Name: "root", Home: "/root"})
	a.groups = append(a.groups, group{name: "root"})
	return a, nil
}

// readTable calls row for each line of path that has enough fields.
func readTable(path string, fields int, row func([]string)) error {
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for line := range strings.Lines(string(data)) {
		if f := strings.Split(strings.TrimSpace(line), ":"); len(f) >= fields && !strings.HasPrefix(f[0], "#") {
			row(f)
		}
	}
	return nil
}

// parseID refuses the largest id, which system calls read as "leave it as it is".
func parseID(s string) (uint32, bool) {
	id, err := strconv.ParseUint(s, 10, 32)
	return uint32(id), err == nil && id != 1<<32-1
}

// Find takes what an image's USER may be: a name or number, and perhaps a colon
// and a group's name or number. A number needs no account.
func (a *Accounts) Find(spec string) (User, bool) {
	name, groupName, hasGroup := strings.Cut(spec, ":")
	user, ok := a.findUser(name)
	if ok && hasGroup {
		user.GID, ok = a.FindGroup(groupName)
	}
	user.Groups = []uint32{user.GID}
	for _, g := range a.groups {
		if g.members != "" && g.gid != user.GID && slices.Contains(strings.Split(g.members, ","), user.Name) {
			user.Groups = append(user.Groups, g.gid)
		}
	}
	return user, ok
}

func (a *Accounts) findUser(name string) (User, bool) {
	uid, numeric := parseID(name)
	for _, user := range a.users {
		if user.Name == name || numeric && user.UID == uid {
			return user, true
		}
	}
	return User{Name: name, UID: uid, Home: "/"}, numeric
}

// FindGroup takes a group's name, or any number.
func (a *Accounts) FindGroup(name string) (uint32, bool) {
	for _, g := range a.groups {
		if g.name == name {
			return g.gid, true
		}
	}
	return parseID(name)
}

// FreeID returns the first number from id on that no user and no group has.
func (a *Accounts) FreeID(id uint32) uint32 {
	for slices.ContainsFunc(a.users, func(u User) bool { return u.UID == id || u.GID == id }) ||
		slices.ContainsFunc(a.groups, func(g group) bool { return g.gid == id }) {
		id++
	}
	return id
}

// UserName returns the name of uid, or else its number.
func (a *Accounts) UserName(uid uint32) string {
	for _, user := range a.users {
		if user.UID == uid {
			return user.Name
		}
	}
	return strconv.FormatUint(uint64(uid), 10)
}

// GroupName returns the name of gid, or else its number.
func (a *Accounts) GroupName(gid uint32) string {
	for _, g := range a.groups {
		if g.gid == gid {
			return g.name
		}
	}
	return strconv.FormatUint(uint64(gid), 10)
}
