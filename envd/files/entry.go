package files

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"google.golang.org/protobuf/types/known/timestamppb"

	"agentenv/envd/identity"
	"agentenv/envd/proto/filesystempb"
)

// text makes s fit a protobuf string. One file with a stray byte in its name
// would otherwise fail the listing of its directory.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

// describe returns the entry of path. A symlink has the type and mode of its
// target, or its own if that is missing.
func describe(path string, accounts *identity.Accounts) (*filesystempb.EntryInfo, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, lookupError(path, err)
	}
	stat := info.Sys().(*syscall.Stat_t)
	entry := &filesystempb.EntryInfo{
		Name:      text(filepath.Base(path)),
		Path:      text(path),
		Size:      info.Size(),
		Owner:     text(accounts.UserName(stat.Uid)),
		Group:     text(accounts.GroupName(stat.Gid)),
		Metadata:  readMetadata(path),
		IsSymlink: info.Mode()&fs.ModeSymlink != 0,
	}
	if modified := timestamppb.New(info.ModTime()); modified.IsValid() {
		entry.ModifiedTime = modified
	}
	if entry.IsSymlink {
		entry.SymlinkTarget = new(text(linkTarget(path)))
		if target, err := os.Stat(path); err == nil {
			info = target
		}
	}
	entry.Mode, entry.Permissions = uint32(info.Mode().Perm()), permissions(info.Mode())
	switch info.Mode().Type() {
	case 0:
		entry.Type = filesystempb.FileType_FILE_TYPE_FILE
	case fs.ModeDir:
		entry.Type = filesystempb.FileType_FILE_TYPE_DIRECTORY
	case fs.ModeSymlink:
		entry.Type = filesystempb.FileType_FILE_TYPE_SYMLINK
	}
	return entry, nil
}

// linkTarget returns the absolute path that link leads to, or would if it existed.
func linkTarget(link string) string {
	if target, err := filepath.EvalSymlinks(link); err == nil {
		return target
	}
	target, err := os.Readlink(link)
	if err != nil || filepath.IsAbs(target) {
		return target
	}
	return filepath.Join(filepath.Dir(link), target)
}

var typeLetters = map[fs.FileMode]string{
	0: "-", fs.ModeDir: "d", fs.ModeSymlink: "l", fs.ModeNamedPipe: "p", fs.ModeSocket: "s",
	fs.ModeDevice: "b", fs.ModeDevice | fs.ModeCharDevice: "c",
}

// permissions always has ten characters, which FileMode.String does not.
func permissions(mode fs.FileMode) string {
	return typeLetters[mode.Type()] + mode.Perm().String()[1:]
}
