// Package identity knows who the sandbox is (its token, environment and
// defaults) and who a request acts as.
//
// Invariants:
//   - Until the host sets a token, no token and no signature is accepted.
//   - Secrets are compared in constant time.
//   - Accounts are read for each request, so a new user works at once.
//
// Store.state's mutex is the only lock, and is never held across I/O.
package identity

import (
	"cmp"
	"crypto/subtle"
	"maps"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"

	"agentenv/envd/api"
	"agentenv/envd/wire"
)

// TokenHeader carries the access token.
const TokenHeader = "X-Access-Token"

// Store holds the sandbox's identity.
type Store struct {
	etc   string
	state struct {
		sync.RWMutex
		token, user, workdir string
		env                  map[string]string
	}
}

// NewStore returns the identity of a guest that has just booted. etc is the
// directory that holds passwd and group.
func NewStore(etc string) *Store {
	s := &Store{etc: etc}
	s.state.user = "root"
	s.state.env = map[string]string{}
	return s
}

// CheckEnv refuses variables that a process cannot be given.
func CheckEnv(env map[string]string) error {
	for name, value := range env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return wire.Errorf(connect.CodeInvalidArgument, "invalid environment variable %q", api.ShownName(name))
		}
	}
	return nil
}

// Apply takes on the identity in init.
func (s *Store) Apply(init *api.Init) {
	s.state.Lock()
	defer s.state.Unlock()
	s.state.token = init.AccessToken
	s.state.user = cmp.Or(init.DefaultUser, s.state.user)
	s.state.workdir = cmp.Or(init.DefaultWorkdir, s.state.workdir)
	maps.Copy(s.state.env, init.EnvVars)
	s.state.env["E2B_SANDBOX"] = "true"
	s.state.env["E2B_SANDBOX_ID"] = init.SandboxID
	s.state.env["E2B_TEMPLATE_ID"] = init.TemplateID
}

// Env returns a copy of the variables that every new process gets.
func (s *Store) Env() map[string]string {
	s.state.RLock()
	defer s.state.RUnlock()
	return maps.Clone(s.state.env)
}

// DefaultUser is who a request acts as if it names nobody.
func (s *Store) DefaultUser() string {
	s.state.RLock()
	defer s.state.RUnlock()
	return s.state.user
}

func (s *Store) token() string {
	s.state.RLock()
	defer s.state.RUnlock()
	return s.state.token
}

func equal(a, b string) bool { return subtle.ConstantTimeCompare([]byte(a), []byte(b)) == 1 }

// CheckToken accepts a request that carries the access token.
func (s *Store) CheckToken(r *http.Request) error {
	if token := s.token(); token == "" || !equal(token, r.Header.Get(TokenHeader)) {
		return wire.Errorf(connect.CodeUnauthenticated, "missing or invalid access token")
	}
	return nil
}

// CheckSigned accepts a request that carries the access token or, failing any
// token, is signed for op.
func (s *Store) CheckSigned(r *http.Request, op string) error {
	if r.Header.Get(TokenHeader) != "" {
		return s.CheckToken(r)
	}
	query, token := r.URL.Query(), s.token()
	signature, expiry := query.Get("signature"), query.Get("signature_expiration")
	if signature == "" {
		return wire.Errorf(connect.CodeUnauthenticated, "missing signature query parameter")
	}
	if token == "" || !equal(signature, api.Signature(query.Get("path"), op, query.Get("username"), token, expiry)) {
		return wire.Errorf(connect.CodeUnauthenticated, "invalid signature")
	}
	if expiry == "" {
		return nil
	}
	end, err := strconv.ParseInt(expiry, 10, 64)
	if err != nil {
		return wire.Errorf(connect.CodeInvalidArgument, "signature_expiration %q is not a Unix time", expiry)
	}
	if end < time.Now().Unix() {
		return wire.Errorf(connect.CodeUnauthenticated, "signature is already expired")
	}
	return nil
}

// Caller is the user that one request acts as.
type Caller struct {
	User
	// Accounts is what the user was found in.
	Accounts *Accounts
	// Workdir is the sandbox's default directory, or empty if it has none.
	Workdir string
}

// Caller finds the named user, or the default one if name is empty.
func (s *Store) Caller(name string) (*Caller, error) {
	s.state.RLock()
	name, workdir := cmp.Or(name, s.state.user), s.state.workdir
	s.state.RUnlock()
	accounts, err := s.Accounts()
	if err != nil {
		return nil, err
	}
	user, ok := accounts.Find(name)
	if !ok {
		return nil, wire.Errorf(connect.CodeUnauthenticated, "invalid username: '%s'", name)
	}
	return &Caller{User: user, Accounts: accounts, Workdir: workdir}, nil
}

// RPCCaller finds the user that an RPC names by Basic authentication.
func (s *Store) RPCCaller(h http.Header) (*Caller, error) {
	name, _, _ := (&http.Request{Header: h}).BasicAuth()
	return s.Caller(name)
}

// Resolve makes path absolute. An empty one is the workdir, but as on E2B
// a relative one starts from the user's home.
func (c *Caller) Resolve(path string) (string, error) {
	path = cmp.Or(path, c.Workdir)
	switch {
	case filepath.IsAbs(path):
		return filepath.Clean(path), nil
	case path == "~" || strings.HasPrefix(path, "~/"):
		return filepath.Join(c.Home, path[1:]), nil
	case strings.HasPrefix(path, "~"):
		return "", wire.Errorf(connect.CodeInvalidArgument, "path %q names another user's home", path)
	}
	return filepath.Join(c.Home, path), nil
}
