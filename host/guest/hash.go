package guest

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// fingerprintFile hashes a file's content without reading its holes. The result
// does not depend on which of its zeros the filesystem stores as holes.
func fingerprintFile(path string) (string, error) {
	const chunk = 1 << 20
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return "", err
	}
	hash, buf, zeros := sha256.New(), make([]byte, chunk), make([]byte, chunk)
	for at := int64(0); at < size; at += chunk {
		data, err := f.Seek(at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			break
		} else if err != nil {
			return "", err
		}
		at = data - data%chunk
		n := min(chunk, size-at)
		if _, err := f.ReadAt(buf[:n], at); err != nil {
			return "", err
		}
		if !bytes.Equal(buf[:n], zeros[:n]) {
			fmt.Fprintln(hash, at)
			hash.Write(buf[:n])
		}
	}
	return fingerprint(size, hash.Sum(nil)), nil
}
