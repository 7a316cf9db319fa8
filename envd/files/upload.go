package files

import (
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"connectrpc.com/connect"

	"agentenv/envd/identity"
	"agentenv/envd/wire"
)

// written describes a stored file. The SDKs allow no other keys.
type written struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

// upload is one POST /files.
type upload struct {
	caller   *identity.Caller
	metadata map[string]string
	seen     map[string]bool
	stored   []written
}

// Upload serves POST /files.
func (s *Service) Upload(w http.ResponseWriter, r *http.Request) {
	caller, err := s.authorize(r, "write")
	if err != nil {
		wire.Fail(w, err)
		return
	}
	u := &upload{caller: caller, seen: map[string]bool{}, stored: []written{}}
	if err := u.receive(r); err != nil {
		failAndDrain(w, r, err)
		return
	}
	wire.Reply(w, http.StatusOK, u.stored)
}

// failAndDrain answers at once and then reads the rest of the body. Most clients
// look for an answer only when they have sent it all, and would otherwise
// report a broken connection instead of, say, a full disk.
func failAndDrain(w http.ResponseWriter, r *http.Request, err error) {
	controller := http.NewResponseController(w)
	duplexErr := controller.EnableFullDuplex()
	wire.Fail(w, err)
	if duplexErr == nil && controller.Flush() == nil {
		_, _ = io.Copy(io.Discard, r.Body) // a client that has read the answer hangs up
	}
}

func badUpload(format string, args ...any) error {
	return wire.Errorf(connect.CodeInvalidArgument, format, args...)
}

func (u *upload) receive(r *http.Request) (err error) {
	if u.metadata, err = parseMetadata(r.Header); err != nil {
		return err
	}
	body, err := decodeBody(r)
	if err != nil {
		return err
	}
	path := r.URL.Query().Get("path")
	switch kind, params, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); {
	case kind == "multipart/form-data":
		return u.receiveParts(multipart.NewReader(body, params["boundary"]), path)
	case kind != "application/octet-stream":
		return badUpload("content type %q is neither multipart/form-data nor application/octet-stream", kind)
	case path == "":
		return badUpload("application/octet-stream needs the path parameter")
	}
	return u.store(path, body)
}

func decodeBody(r *http.Request) (io.Reader, error) {
	switch coding := strings.ToLower(r.Header.Get("Content-Encoding")); coding {
	case "", "identity":
		return r.Body, nil
	case "gzip":
		body, err := gzip.NewReader(r.Body)
		if err != nil {
			return nil, badUpload("read the gzip body: %w", err)
		}
		return body, nil
	default:
		return nil, badUpload("content encoding %q is not supported", coding)
	}
}

// unescapeFilename undoes what form encoders do to a quoted string.
var unescapeFilename = strings.NewReplacer("%22", `"`, "%0A", "\n", "%0D", "\r")

func (u *upload) receiveParts(parts *multipart.Reader, path string) error {
	for {
		part, err := parts.NextRawPart()
		if err == io.EOF { //nolint:errorlint // a body that was cut short gives a wrapped io.EOF
			return nil
		} else if err != nil {
			return badUpload("read the multipart body: %w", err)
		}
		// Part.FileName would strip the directories.
		_, params, err := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		if err != nil {
			return badUpload("read a part's Content-Disposition: %w", err)
		}
		if params["name"] != "file" {
			continue
		}
		name := cmp.Or(path, unescapeFilename.Replace(params["filename"]))
		if name == "" {
			return badUpload("a file needs a filename or the path parameter")
		}
		if err := u.store(name, part); err != nil {
			return err
		}
	}
}

// store writes in place, so that links, modes and open descriptors survive.
func (u *upload) store(name string, content io.Reader) error {
	path, err := u.caller.Resolve(name)
	if err != nil {
		return err
	}
	if u.seen[path] {
		return badUpload("path '%s' is written twice in one request", path)
	}
	u.seen[path] = true
	if err := makeDirs(filepath.Dir(path), &u.caller.User); err != nil {
		return err
	}
	f, err := openRegular(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	err = ownerless(f.Chown(int(u.caller.UID), int(u.caller.GID)))
	if err == nil {
		err = replaceMetadata(f, u.metadata)
	}
	if err == nil {
		err = copyBody(f, content)
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	u.stored = append(u.stored, written{Name: filepath.Base(path), Path: path, Type: "file", Metadata: u.metadata})
	return nil
}

var copyBuffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

// copyBody blames the request for a failed read. It gathers the 4 KiB reads of
// a multipart body into large writes, but writes a raw body as it arrives.
func copyBody(f *os.File, body io.Reader) error {
	buf := copyBuffers.Get().(*[128 << 10]byte)
	defer copyBuffers.Put(buf)
	_, gather := body.(*multipart.Part)
	for filled := 0; ; {
		n, readErr := body.Read(buf[filled:])
		filled += n
		if filled > 0 && (!gather || filled == len(buf) || readErr != nil) {
			if _, err := f.Write(buf[:filled]); err != nil {
				return err
			}
			filled = 0
		}
		if errors.Is(readErr, io.EOF) {
			return nil
		} else if readErr != nil {
			return badUpload("read the contents of %s: %w", f.Name(), readErr)
		}
	}
}
