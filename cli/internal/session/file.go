package session

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/BurntSushi/toml"

	versions "agentenv/internal/format"
	"agentenv/internal/fsutil"
	"agentenv/internal/text"
)

// fileVersion is that of the file. One that was written by hand need not give it.
const fileVersion = 1

func filePath() (string, error) {
	dir, err := os.UserConfigDir()
	return filepath.Join(dir, "aenv", "credentials.toml"), err
}

// Store keeps s for later commands, where only this user can read it, and returns the path.
func Store(s Server) (string, error) {
	path, err := filePath()
	if err != nil {
		return "", err
	}
	if _, err := fromFile(); errors.Is(err, versions.ErrNewer) {
		return "", err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return "", err
	}
	return path, fsutil.Replace(path, filepath.Dir(path), 0o600, func(w io.Writer) error {
		return toml.NewEncoder(w).Encode(map[string]any{"version": fileVersion, "url": s.URL, "api_key": s.Key})
	})
}

func fromFile() (Server, error) {
	path, err := filePath()
	if err != nil {
		return Server{}, nil //nolint:nilerr // one with no home has stored nothing
	}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Server{}, nil
	}
	if err != nil {
		return Server{}, err
	}
	s := Server{URLFrom: path, KeyFrom: path}
	err = s.parse(text.Decode(data))
	if mistake, ok := errors.AsType[toml.ParseError](err); ok {
		return Server{}, fmt.Errorf("%s:%d: %s", path, mistake.Position.Line, mistake.Message)
	}
	if err != nil {
		return Server{}, fmt.Errorf("%s: %w", path, err)
	}
	return s, nil
}

func (s *Server) parse(document string) error {
	var values map[string]toml.Primitive
	meta, err := toml.Decode(document, &values)
	if err != nil {
		return err
	}
	var version int
	if given, ok := values["version"]; ok && meta.PrimitiveDecode(given, &version) != nil {
		return errors.New("version must be a whole number")
	}
	if err := versions.Check(version, fileVersion); err != nil {
		return err
	}
	for _, key := range meta.Keys() {
		// The parser adds the line to an error that it gets while decoding.
		set := setter(func(value any) error { return s.set(key[0], value) })
		if err := meta.PrimitiveDecode(values[key[0]], &set); err != nil {
			return err
		}
	}
	if s.Key != "" && s.URL == "" {
		return errors.New("it has an api_key but no url to send that to")
	}
	return nil
}

type setter func(value any) error

func (set *setter) UnmarshalTOML(value any) error { return (*set)(value) }

func (s *Server) set(key string, value any) (err error) {
	word, quoted := value.(string)
	switch {
	case key == "version":
		return nil
	case key != "url" && key != "api_key":
		return fmt.Errorf("the file holds url and api_key, not %q", key)
	case !quoted:
		return fmt.Errorf("%s must be in quotes", key)
	case key == "url":
		s.URL, err = ParseURL(word)
		return err
	}
	s.Key = strings.TrimSpace(word)
	return CheckKey(s.Key)
}
