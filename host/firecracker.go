package host

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"time"

	"agentenv/host/internal/files"
)

const (
	// FirecrackerVersion is the release that setup downloads.
	FirecrackerVersion = "1.16.1"
	// DefaultFirecrackerURL is the base of the official releases.
	DefaultFirecrackerURL = "https://github.com/firecracker-microvm/firecracker/releases/download"

	releaseTag     = "v" + FirecrackerVersion
	releaseSuffix  = "-" + releaseTag + "-x86_64"
	releaseArchive = "firecracker" + releaseSuffix + ".tgz"
	// releaseDir is the directory in BinDir. One rename installs both programs,
	// and another version never replaces one that a snapshot may need.
	releaseDir = "firecracker-" + releaseTag

	maxChecksumSize = 4 << 10
	maxArchiveSize  = 512 << 20
	stallTimeout    = time.Minute
)

var releasePrograms = []string{"firecracker", "jailer"}

// FindFirecracker returns the firecracker on PATH, or else the one that Setup
// downloaded to binDir. It has its jailer beside it.
func FindFirecracker(binDir string) (string, error) {
	return thisMachine().findFirecracker(binDir)
}

func (m *machine) findFirecracker(binDir string) (string, error) {
	found, missing := m.lookPath("firecracker")
	if missing == nil && files.Exists(filepath.Join(filepath.Dir(found), "jailer")) {
		return found, nil
	}
	downloaded, err := downloadedFirecracker(binDir)
	if err != nil && missing == nil {
		err = fmt.Errorf("%s has no jailer beside it", found)
	}
	return downloaded, err
}

func downloadedFirecracker(binDir string) (string, error) {
	dir, err := filepath.Abs(filepath.Join(binDir, releaseDir))
	if err != nil {
		return "", err
	}
	for _, program := range releasePrograms {
		if _, err := exec.LookPath(filepath.Join(dir, program)); err != nil {
			return "", fmt.Errorf("firecracker is neither on PATH nor in %s", binDir)
		}
	}
	return filepath.Join(dir, "firecracker"), nil
}

// downloadFirecracker installs the pinned release and returns the path of its firecracker.
func downloadFirecracker(ctx context.Context, o Options) (_ string, err error) {
	dir, err := files.Lock(ctx, o.BinDir, o.Progress)
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, dir.Close()) }()
	if found, err := downloadedFirecracker(o.BinDir); err == nil { // by the last holder of the lock
		return found, nil
	}
	fmt.Fprintf(o.Progress, "Downloading Firecracker %s\n", FirecrackerVersion)
	base := strings.TrimSuffix(cmp.Or(o.FirecrackerURL, DefaultFirecrackerURL), "/")
	archive, unpacked := filepath.Join(dir.Scratch, releaseArchive), filepath.Join(dir.Scratch, releaseDir)
	if err := fetchVerified(ctx, base+"/"+releaseTag+"/"+releaseArchive, archive); err != nil {
		return "", err
	}
	if err := unpackRelease(archive, unpacked); err != nil {
		return "", fmt.Errorf("unpack %s: %w", releaseArchive, err)
	}
	if err := dir.Publish(unpacked, releaseDir); err != nil {
		return "", err
	}
	return downloadedFirecracker(o.BinDir)
}

// fetchVerified saves url as a file and checks it against the output of
// sha256sum that is published beside it.
func fetchVerified(ctx context.Context, url, to string) error {
	var published strings.Builder
	if err := fetch(ctx, url+".sha256.txt", &published, maxChecksumSize); err != nil {
		return err
	}
	fields := strings.Fields(published.String())
	if len(fields) != 2 || len(fields[0]) != 2*sha256.Size || strings.TrimPrefix(fields[1], "*") != path.Base(url) {
		return fmt.Errorf("the checksum file holds no SHA-256 of %s", path.Base(url))
	}
	hash := sha256.New()
	err := files.Create(to, 0o600, func(w io.Writer) error {
		return fetch(ctx, url, io.MultiWriter(w, hash), maxArchiveSize)
	})
	if err != nil {
		return err
	}
	if sum := hex.EncodeToString(hash.Sum(nil)); !strings.EqualFold(sum, fields[0]) {
		return fmt.Errorf("%s has the checksum %s, but the release says %s", path.Base(url), sum, fields[0])
	}
	return nil
}

// fetch allows a slow link any time that it needs, but not a silent one.
func fetch(ctx context.Context, url string, w io.Writer, limit int64) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stall := time.AfterFunc(stallTimeout, func() { cancel(fmt.Errorf("no data for %v", stallTimeout)) })
	defer stall.Stop()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("get %s: %s", req.URL.Redacted(), resp.Status)
	}
	n, err := io.Copy(io.MultiWriter(w, postponer{stall}), io.LimitReader(resp.Body, limit+1))
	switch {
	case err != nil:
		return fmt.Errorf("get %s: %w", req.URL.Redacted(), err)
	case n > limit:
		return fmt.Errorf("get %s: more than %d bytes", req.URL.Redacted(), limit)
	}
	return nil
}

// postponer puts off a stall timer with every write.
type postponer struct{ timer *time.Timer }

func (p postponer) Write(data []byte) (int, error) {
	p.timer.Reset(stallTimeout)
	return len(data), nil
}

// unpackRelease writes the release's programs to dir. No name in the archive
// becomes a path.
func unpackRelease(archive, dir string) error {
	f, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer f.Close()
	unzipped, err := gzip.NewReader(f)
	if err != nil {
		return err
	}
	for r := tar.NewReader(unzipped); ; {
		entry, err := r.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		for _, program := range releasePrograms {
			if entry.Typeflag != tar.TypeReg || path.Base(entry.Name) != program+releaseSuffix {
				continue
			}
			if err := files.Create(filepath.Join(dir, program), 0o755, files.From(r)); err != nil {
				return err
			}
		}
	}
	for _, program := range releasePrograms {
		if !files.Exists(filepath.Join(dir, program)) {
			return fmt.Errorf("it holds no %s%s", program, releaseSuffix)
		}
	}
	return os.Chmod(dir, 0o755)
}
