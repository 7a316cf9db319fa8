package files

import (
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"mime"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"agentenv/envd/identity"
	"agentenv/envd/wire"
)

// generatedFilesystems make up a file as it is read, so its size means nothing.
var generatedFilesystems = []uint32{unix.PROC_SUPER_MAGIC, unix.SYSFS_MAGIC, unix.CGROUP2_SUPER_MAGIC}

// authorize admits a /files request for op and returns its user.
func (s *Service) authorize(r *http.Request, op string) (*identity.Caller, error) {
	if err := s.identity.CheckSigned(r, op); err != nil {
		return nil, err
	}
	return s.identity.Caller(r.URL.Query().Get("username"))
}

// openRegular opens path if it is a regular file, or is missing and flags create it.
func openRegular(path string, flags int) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, wire.Errorf(connect.CodeInvalidArgument, "path '%s' is a directory", path)
	} else if err == nil && !info.Mode().IsRegular() {
		return nil, wire.Errorf(connect.CodeInvalidArgument, "path '%s' is not a regular file", path)
	}
	f, err := os.OpenFile(path, flags|unix.O_NOCTTY, 0o644)
	if err != nil {
		return nil, lookupError(path, err)
	}
	return f, nil
}

// Download serves GET /files.
func (s *Service) Download(w http.ResponseWriter, r *http.Request) {
	if err := s.download(w, r); err != nil {
		wire.Fail(w, err)
	}
}

func (s *Service) download(w http.ResponseWriter, r *http.Request) error {
	caller, err := s.authorize(r, "read")
	if err != nil {
		return err
	}
	path, err := caller.Resolve(r.URL.Query().Get("path"))
	if err != nil {
		return err
	}
	f, err := openRegular(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	serveFile(w, r, f, info)
	return nil
}

func serveFile(w http.ResponseWriter, r *http.Request, f *os.File, info fs.FileInfo) {
	plainOK, wantsGzip := negotiate(r.Header)
	compress := wantsGzip && !isPartialOrConditional(r.Header)
	if !plainOK && !compress {
		wire.Refuse(w, http.StatusNotAcceptable, "no acceptable encoding: there are identity and, for a whole file, gzip")
		return
	}
	h := w.Header()
	h.Set("Content-Disposition", mime.FormatMediaType("inline", map[string]string{"filename": info.Name()}))
	h.Set("Vary", "Accept-Encoding")
	if !compress && !onFilesystem(f.Name(), generatedFilesystems) {
		http.ServeContent(w, r, info.Name(), info.ModTime(), f)
		return
	}
	h.Set("Content-Type", cmp.Or(mime.TypeByExtension(filepath.Ext(info.Name())), "application/octet-stream"))
	h.Set("Last-Modified", info.ModTime().UTC().Format(http.TimeFormat))
	var err error
	if compress {
		h.Set("Content-Encoding", "gzip")
		err = gzipTo(w, f)
	} else {
		_, err = io.Copy(w, f)
	}
	if err != nil {
		panic(http.ErrAbortHandler) // with no length to go by, a part would pass for the whole
	}
}

func gzipTo(w io.Writer, f io.Reader) error {
	zw, err := gzip.NewWriterLevel(w, gzip.BestSpeed)
	if err != nil {
		return err
	}
	_, err = io.Copy(zw, f)
	return errors.Join(err, zw.Close())
}

func isPartialOrConditional(h http.Header) bool {
	return slices.ContainsFunc([]string{"Range", "If-Modified-Since", "If-Unmodified-Since", "If-Match", "If-None-Match"},
		func(name string) bool { return h.Get(name) != "" })
}

// negotiate reads Accept-Encoding. Clients list gzip among others by default,
// and compressing costs a guest more than it saves, so gzip is used only when
// it is asked for alone, as the SDKs' gzip option does, or identity is refused.
func negotiate(h http.Header) (plainOK, wantsGzip bool) {
	accepted := map[string]bool{}
	for item := range strings.SplitSeq(strings.ToLower(strings.Join(h.Values("Accept-Encoding"), ",")), ",") {
		coding, params, _ := strings.Cut(item, ";")
		weight, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(params), "q="), 64)
		accepted[strings.TrimSpace(coding)] = err != nil || weight > 0
	}
	accepts := func(coding string, unlisted bool) bool {
		for _, name := range []string{coding, "*"} {
			if ok, listed := accepted[name]; listed {
				return ok
			}
		}
		return unlisted
	}
	plainOK = accepts("identity", true)
	return plainOK, accepted["gzip"] && len(accepted) == 1 || !plainOK && accepts("gzip", false)
}
