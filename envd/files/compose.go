package files

import (
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"

	"agentenv/envd/identity"
	"agentenv/envd/wire"
)

type composeRequest struct {
	Sources     []string `json:"source_paths"`
	Destination string   `json:"destination"`
	Username    string   `json:"username"`
}

// Compose serves POST /files/compose, whose token its caller has checked. It
// joins files into one and deletes them. If it fails, they are untouched.
func (s *Service) Compose(w http.ResponseWriter, r *http.Request) {
	var req composeRequest
	if err := wire.Decode(w, r, &req); err != nil {
		wire.Fail(w, err)
		return
	}
	path, err := s.compose(req)
	if err != nil {
		wire.Fail(w, err)
		return
	}
	wire.Reply(w, http.StatusOK, written{Name: filepath.Base(path), Path: path, Type: "file"})
}

func (s *Service) compose(req composeRequest) (string, error) {
	if len(req.Sources) == 0 || req.Destination == "" {
		return "", badUpload("source_paths and destination must not be empty")
	}
	caller, err := s.identity.Caller(req.Username)
	if err != nil {
		return "", err
	}
	destination, err := caller.Resolve(req.Destination)
	if err != nil {
		return "", err
	}
	sources, err := resolveSources(caller, req.Sources, destination)
	if err != nil {
		return "", err
	}
	if err := concatenate(destination, sources, &caller.User); err != nil {
		return "", err
	}
	for _, source := range sources {
		_ = os.Remove(source) // the result is in place, and a source may be listed twice
	}
	return destination, nil
}

func resolveSources(caller *identity.Caller, names []string, destination string) ([]string, error) {
	existing, _ := os.Stat(destination) // it need not exist
	var sources []string
	for _, name := range names {
		source, err := caller.Resolve(name)
		if err != nil {
			return nil, err
		}
		info, err := os.Stat(source)
		if err != nil {
			return nil, lookupError(source, err)
		}
		if os.SameFile(info, existing) {
			return nil, badUpload("source '%s' is the destination", source)
		}
		sources = append(sources, source)
	}
	return sources, nil
}

// concatenate replaces destination only when the whole of it is written.
func concatenate(destination string, sources []string, user *identity.User) error {
	dir := filepath.Dir(destination)
	if err := makeDirs(dir, user); err != nil {
		return err
	}
	f, err := os.CreateTemp(dir, ".compose-")
	if err != nil {
		return err
	}
	err = errors.Join(f.Chmod(0o644), ownerless(f.Chown(int(user.UID), int(user.GID))))
	for _, source := range sources {
		if err == nil {
			err = appendFile(f, source)
		}
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(f.Name(), destination)
	}
	if err != nil {
		return errors.Join(err, os.Remove(f.Name()))
	}
	return nil
}

func appendFile(to *os.File, source string) error {
	from, err := openRegular(source, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer from.Close()
	_, err = io.Copy(to, from)
	return err
}
