package boot

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"agentenv/envd/api"
)

// configureNames makes name resolution work. It writes nothing to a disk that
// has been through it before.
func configureNames(etc string) error {
	if err := os.MkdirAll(etc, 0o755); err != nil {
		return err
	}
	return errors.Join(completeHosts(filepath.Join(etc, "hosts")), pointResolver(filepath.Join(etc, "resolv.conf")))
}

// completeHosts appends the names that the file lacks.
func completeHosts(path string) error {
	old, err := os.ReadFile(path)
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
	if !slices.Contains(names, hostname) {
		missing += "127.0.1.1\t" + hostname + "\n"
	}
	if missing == "" {
		return nil
	}
	if len(old) > 0 && old[len(old)-1] != '\n' {
		missing = "\n" + missing
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = f.WriteString(missing)
	return errors.Join(err, f.Close())
}

// pointResolver replaces a resolv.conf that does not name the gateway. It is
// often a symlink to the file of a resolver that does not run here.
func pointResolver(path string) error {
	want := "nameserver " + api.GatewayAddr.String()
	if old, err := os.ReadFile(path); err == nil && slices.Contains(strings.Split(string(old), "\n"), want) {
		return nil
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.WriteFile(path, []byte(want+"\n"), 0o644)
}
