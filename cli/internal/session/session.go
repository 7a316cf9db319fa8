// Package session is what every command that calls a server shares: finding
// the server, and printing for people or for programs.
//
// A key goes only to the server that it was given with, and there is no default
// server: E2B's tools fall back on public hosts, and this one never does.
package session

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"agentenv/internal/e2b"
	"agentenv/internal/text"
)

// AddFlags gives cmd and its subcommands --api-url, --api-key and --output (-o).
// Package cli calls it for every command that calls a server.
func AddFlags(cmd *cobra.Command) {
	flags := cmd.PersistentFlags()
	flags.String("api-url", "", "`URL` of the server (default $E2B_API_URL, then what aenv auth stored, then this machine's)")
	flags.String("api-key", "", "the server's API `key` (default $E2B_API_KEY, then the one that goes with the URL)")
	flags.VarP(new(format), "output", "o", "`format` of results: table or json (default table on a terminal, json otherwise)")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{table, asJSON}, cobra.ShellCompDirectiveNoFileComp))
}

// Flag returns the value of one of those flags, which is empty if it was not given.
func Flag(cmd *cobra.Command, name string) string {
	if f := cmd.Flag(name); f != nil {
		return strings.TrimSpace(f.Value.String())
	}
	return ""
}

// Server is where a server is, and how to get in.
type Server struct {
	URL, Key string
	// SandboxURL is the proxy to sandboxes, if that is not at URL.
	SandboxURL string
	// URLFrom and KeyFrom say who gave each, for errors.
	URLFrom, KeyFrom string
}

// Client returns a client of the server that Find finds.
func Client(cmd *cobra.Command) (*e2b.Client, error) {
	server, err := Find(cmd)
	if err != nil {
		return nil, err
	}
	return server.Client(), nil
}

// Find looks at the flags, the variables, the stored file and a local server's
// home, in that order, and no further than it must.
func Find(cmd *cobra.Command) (found Server, err error) {
	fromFlags := func() (Server, error) {
		return Server{URL: Flag(cmd, "api-url"), Key: Flag(cmd, "api-key"), URLFrom: "--api-url", KeyFrom: "--api-key"}, nil
	}
	for _, source := range []func() (Server, error){fromFlags, fromVariables, fromFile, fromHome} {
		next, err := source()
		if err == nil {
			err = found.fill(next)
		}
		if err != nil {
			return Server{}, err
		}
		if found.URL != "" && found.Key != "" {
			return found, nil
		}
	}
	if found.URL == "" {
		return Server{}, errors.New("no server is known: run `aenv auth URL`, set E2B_API_URL and E2B_API_KEY, or start one here with `aenv serve`")
	}
	return Server{}, fmt.Errorf("no key is known for %s (from %s): run `aenv auth %[1]s`, or set E2B_API_KEY", found.URL, found.URLFrom)
}

// fill takes from next what s lacks, unless next is about another server.
func (s *Server) fill(next Server) (err error) {
	for _, address := range []*string{&next.URL, &next.SandboxURL} {
		if *address == "" {
			continue
		}
		if *address, err = ParseURL(*address); err != nil {
			return fmt.Errorf("%s: %w", next.URLFrom, err)
		}
	}
	if s.URL == "" {
		s.URL, s.URLFrom = next.URL, next.URLFrom
	}
	if next.URL != "" && next.URL != s.URL {
		return nil
	}
	if next.URL != "" {
		s.SandboxURL = cmp.Or(s.SandboxURL, next.SandboxURL)
	}
	if s.Key == "" && next.Key != "" {
		s.Key, s.KeyFrom = next.Key, next.KeyFrom
		if err := CheckKey(s.Key); err != nil {
			return fmt.Errorf("%s: %w", s.KeyFrom, err)
		}
	}
	return nil
}

// ParseURL returns a server's URL in the form that routes are appended to.
func ParseURL(address string) (string, error) {
	if strings.Contains(address, "@") || strings.HasPrefix(strings.TrimSpace(address), "e2b_") && !strings.Contains(address, ":") {
		return "", errors.New("the URL must be like http://127.0.0.1:8000, with no user, password or key") // it is not repeated
	}
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.RawQuery != "" || u.Fragment != "" {
		return "", fmt.Errorf("%q is not a URL like http://127.0.0.1:8000", address)
	}
	return strings.TrimRight(u.String(), "/"), nil
}

// CheckKey refuses what cannot be a key, without repeating it.
func CheckKey(key string) error {
	if key == "" || strings.ContainsFunc(key, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return errors.New("an API key is one word of ASCII, such as e2b_ and hex digits")
	}
	return nil
}

func fromVariables() (Server, error) {
	get := func(name string) string { return strings.TrimSpace(os.Getenv(name)) }
	s := Server{URL: get("E2B_API_URL"), Key: get("E2B_API_KEY"), SandboxURL: get("E2B_SANDBOX_URL"), URLFrom: "E2B_API_URL", KeyFrom: "E2B_API_KEY"}
	if _, err := ParseURL(s.SandboxURL); s.SandboxURL != "" && err != nil {
		return Server{}, fmt.Errorf("E2B_SANDBOX_URL: %w", err)
	}
	return s, nil
}

// fromHome finds the server that is running on this machine.
func fromHome() (Server, error) {
	home := cmp.Or(os.Getenv("AENV_HOME"), "/var/lib/aenv")
	s := Server{URLFrom: filepath.Join(home, "run", "address"), KeyFrom: filepath.Join(home, "api-key")}
	address, addressErr := os.ReadFile(s.URLFrom)
	key, keyErr := os.ReadFile(s.KeyFrom)
	switch err := cmp.Or(addressErr, keyErr); {
	case errors.Is(err, fs.ErrNotExist):
		return Server{}, nil
	case errors.Is(err, fs.ErrPermission):
		return Server{}, fmt.Errorf("%w: for this machine's server run `eval \"$(sudo aenv env)\"`, and for another `aenv auth URL`", err)
	case err != nil:
		return Server{}, err
	}
	s.URL, s.Key = string(address), strings.TrimSpace(text.Decode(key))
	return s, nil
}
