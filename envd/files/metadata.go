package files

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/envd/wire"
)

const (
	metadataHeader = "x-metadata-"
	metadataAttr   = "user.e2b."
	// maxKey is what an attribute's name has room for.
	maxKey      = 255 - len(metadataAttr)
	maxMetadata = 4096
)

// parseMetadata returns the metadata in the headers of an upload.
func parseMetadata(h http.Header) (map[string]string, error) {
	metadata, size := map[string]string{}, 0
	for name, values := range h {
		key, ok := strings.CutPrefix(strings.ToLower(name), metadataHeader)
		if !ok {
			continue
		}
		if key == "" || len(key) > maxKey {
			return nil, wire.Errorf(connect.CodeInvalidArgument, "a metadata key must have 1 to %d bytes", maxKey)
		}
		if strings.ContainsFunc(values[0], func(r rune) bool { return r < ' ' || r > '~' }) {
			return nil, wire.Errorf(connect.CodeInvalidArgument, "metadata %q is not printable ASCII", key)
		}
		metadata[key] = values[0]
		size += len(key) + len(values[0])
	}
	if size > maxMetadata {
		return nil, wire.Errorf(connect.CodeInvalidArgument, "metadata has %d bytes, more than %d", size, maxMetadata)
	}
	return metadata, nil
}

// fetch calls get, an xattr system call, with a buffer that is large enough.
func fetch(get func([]byte) (int, error)) (string, error) {
	for {
		size, err := get(nil)
		if err != nil || size == 0 {
			return "", err
		}
		buf := make([]byte, size)
		if size, err = get(buf); err == nil {
			return string(buf[:size]), nil
		} else if !errors.Is(err, unix.ERANGE) {
			return "", err
		}
	}
}

// metadataKeys picks the keys out of a list of attribute names.
func metadataKeys(names string) []string {
	var keys []string
	for name := range strings.SplitSeq(names, "\x00") {
		if key, ok := strings.CutPrefix(name, metadataAttr); ok {
			keys = append(keys, key)
		}
	}
	return keys
}

// readMetadata returns what it can read. Many filesystems have no attributes.
func readMetadata(path string) map[string]string {
	names, _ := fetch(func(b []byte) (int, error) { return unix.Listxattr(path, b) })
	var metadata map[string]string
	for _, key := range metadataKeys(names) {
		if value, err := fetch(func(b []byte) (int, error) { return unix.Getxattr(path, metadataAttr+key, b) }); err == nil {
			if metadata == nil {
				metadata = map[string]string{}
			}
			metadata[text(key)] = text(value)
		}
	}
	return metadata
}

// replaceMetadata leaves f with exactly the given metadata.
func replaceMetadata(f *os.File, metadata map[string]string) error {
	fd := int(f.Fd())
	names, err := fetch(func(b []byte) (int, error) { return unix.Flistxattr(fd, b) })
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return fmt.Errorf("list the metadata of %s: %w", f.Name(), err)
	}
	for _, key := range metadataKeys(names) {
		if err := unix.Fremovexattr(fd, metadataAttr+key); err != nil && !errors.Is(err, unix.ENODATA) {
			return fmt.Errorf("remove metadata %q from %s: %w", key, f.Name(), err)
		}
	}
	for key, value := range metadata {
		if err := unix.Fsetxattr(fd, metadataAttr+key, []byte(value), 0); err != nil {
			return fmt.Errorf("set metadata %q on %s: %w", key, f.Name(), err)
		}
	}
	return nil
}
