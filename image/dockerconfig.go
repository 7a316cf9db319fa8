package image

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/distribution/reference"
	"github.com/docker/cli/cli/config/configfile"

	"agentenv/internal/text"
)

// LocalCredentials returns what `docker login` has stored for ref's registry, in
// this user's config file or through the helpers that it names. It is nil if
// there is nothing.
func LocalCredentials(ref string) (*Credentials, error) {
	named, err := parseName(ref)
	if err != nil {
		return nil, err
	}
	return dockerLogin(registryName(reference.Domain(named)))
}

// storedCredentials does not let a helper that waits for a person outlast ctx.
func storedCredentials(ctx context.Context, registry string) (*Credentials, error) {
	var creds *Credentials
	done := make(chan error, 1)
	go func() {
		var err error
		creds, err = dockerLogin(registry)
		done <- err
	}()
	select {
	case err := <-done:
		return creds, err
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(patience.stall):
		return nil, fail(ErrDenied, "Docker's credential helper for %s gave no answer in %s", registry, patience.stall)
	}
}

func dockerLogin(registry string) (*Credentials, error) {
	file, err := loadDockerConfig()
	if file == nil {
		return nil, err
	}
	keys := []string{registry}
	if registry == dockerHub {
		keys = []string{"https://index.docker.io/v1/", dockerHub}
	}
	for _, key := range keys {
		switch auth, err := file.GetAuthConfig(key); {
		case err != nil && strings.Contains(err.Error(), exec.ErrNotFound.Error()):
			return nil, fail(ErrDenied, "%s names a credential helper, %s, that is not on PATH", file.Filename, helperName(file, key))
		case err != nil: // it quotes the helper's output, which may be the secret
			return nil, fail(ErrDenied, "the credential helper %s failed for %s", helperName(file, key), registry)
		case auth.IdentityToken != "":
			return &Credentials{Type: "registry", Username: tokenUser, Password: auth.IdentityToken}, nil
		case auth.Username != "" && auth.Password != "":
			return &Credentials{Type: "registry", Username: auth.Username, Password: auth.Password}, nil
		}
	}
	return nil, nil
}

func helperName(file *configfile.ConfigFile, key string) string {
	return "docker-credential-" + cmp.Or(file.CredentialHelpers[key], file.CredentialsStore)
}

// loadDockerConfig returns nil if there is no file.
func loadDockerConfig() (*configfile.ConfigFile, error) {
	dir := os.Getenv("DOCKER_CONFIG")
	if home, err := os.UserHomeDir(); dir == "" && err == nil {
		dir = filepath.Join(home, ".docker")
	}
	if dir == "" {
		return nil, nil
	}
	path := filepath.Join(dir, "config.json")
	data, err := os.ReadFile(path)
	content := text.Decode(data)
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR):
		return nil, fail(ErrDenied, "%v", err)
	case strings.TrimSpace(content) == "":
		return nil, nil
	}
	if offset, what := findMistake(content); what != "" {
		return nil, fail(ErrInvalid, "%s:%d: %s", path, 1+strings.Count(content[:offset], "\n"), what)
	}
	file := configfile.New(path)
	if file.LoadFromReader(strings.NewReader(content)) != nil {
		return nil, fail(ErrInvalid, "%s is not a Docker config file", path)
	}
	return file, nil
}

// findMistake says where a config file is wrong, which Docker's reader does not,
// and quotes none of it.
func findMistake(content string) (offset int, what string) {
	var file configfile.ConfigFile
	err := json.Unmarshal([]byte(content), &file)
	if bad, ok := errors.AsType[*json.SyntaxError](err); ok {
		return max(int(bad.Offset)-1, 0), "not valid JSON"
	}
	if bad, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return min(int(bad.Offset), len(content)), cmp.Or(bad.Field, "the file") + " has the wrong type"
	}
	for registry, entry := range file.AuthConfigs {
		pair, err := base64.StdEncoding.DecodeString(entry.Auth)
		if entry.Auth != "" && (err != nil || strings.Index(string(pair), ":") < 1) {
			return max(strings.Index(content, strconv.Quote(entry.Auth)), 0), "the auth of " + registry + " is not USER:PASSWORD in base64"
		}
	}
	return 0, ""
}
