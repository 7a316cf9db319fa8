package image

import (
	"context"
	"encoding/json"
	"regexp"

	"github.com/google/go-containerregistry/pkg/authn"

	"agentenv/internal/text"
)

// Credentials is E2B's fromImageRegistry. Type is "registry", "aws" or "gcp",
// and selects one group of fields.
type Credentials struct {
	Type string `json:"type"`

	Username string `json:"username,omitempty"`
	Password string `json:"password,omitempty"`

	AWSAccessKeyID     string `json:"awsAccessKeyId,omitempty"`
	AWSSecretAccessKey string `json:"awsSecretAccessKey,omitempty"`
	AWSRegion          string `json:"awsRegion,omitempty"`

	ServiceAccountJSON string `json:"serviceAccountJson,omitempty"`
}

// Anonymous is no credentials at all, where nil stands for those in Docker's files.
var Anonymous = &Credentials{}

// tokenUser is the user name by which Docker marks a password as an identity token.
const tokenUser = "<token>"

// A region becomes part of a host's name.
var awsRegion = regexp.MustCompile(`^[a-z]+(-[a-z]+)+-[0-9]+$`)

// String keeps the secrets out of logs.
func (c Credentials) String() string { return c.Type + " credentials" }

// Check reports what c lacks, without asking anyone. nil is valid.
func (c *Credentials) Check() error {
	if c == nil || c == Anonymous {
		return nil
	}
	switch c.Type {
	case "registry":
		if c.Username == "" || c.Password == "" {
			return fail(ErrInvalid, "registry credentials need username and password")
		}
	case "aws":
		if c.AWSAccessKeyID == "" || c.AWSSecretAccessKey == "" || !awsRegion.MatchString(c.AWSRegion) {
			return fail(ErrInvalid, "aws credentials need awsAccessKeyId, awsSecretAccessKey and an awsRegion such as us-east-1")
		}
	case "gcp":
		var key map[string]any
		if json.Unmarshal([]byte(c.serviceAccount()), &key) != nil || len(key) == 0 {
			return fail(ErrInvalid, "gcp credentials need serviceAccountJson, the text of a service account's key file")
		}
	default:
		return fail(ErrInvalid, "the type of registry credentials must be registry, aws or gcp")
	}
	return nil
}

// serviceAccount is a file's text, which an SDK sends as it was saved.
func (c *Credentials) serviceAccount() string { return text.Decode([]byte(c.ServiceAccountJSON)) }

func (c *Credentials) authenticator(ctx context.Context) (authn.Authenticator, error) {
	switch {
	case c == nil, c == Anonymous:
		return authn.Anonymous, nil
	case c.Type == "aws":
		return c.ecrLogin(ctx)
	case c.Type == "gcp":
		return &authn.Basic{Username: "_json_key", Password: c.serviceAccount()}, nil
	case c.Username == tokenUser:
		return authn.FromConfig(authn.AuthConfig{IdentityToken: c.Password}), nil
	}
	return &authn.Basic{Username: c.Username, Password: c.Password}, nil
}
