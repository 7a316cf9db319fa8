package repo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"
)

// findCredentials looks in AWS's variables, then its files, and only if it may asks for a role's key.
func findCredentials(ctx context.Context, o *OSS) (*credentials.Credentials, error) {
	cc := &credentials.CredContext{Context: ctx, Client: &http.Client{
		Timeout: 10 * time.Second,
		Transport: &http.Transport{Proxy: func(req *http.Request) (*url.URL, error) {
			if req.URL.Scheme == "http" { // a metadata service, which answers only this host
				return nil, nil
			}
			return http.ProxyFromEnvironment(req)
		}},
	}}
	try := func(provider credentials.Provider) (*credentials.Credentials, error) {
		creds := credentials.New(withClient{provider, cc.Client})
		if value, err := creds.GetWithContext(cc); err != nil || value.AccessKeyID == "" || value.SecretAccessKey == "" {
			return nil, err
		}
		return creds, nil
	}
	if creds, _ := try(&credentials.EnvAWS{}); creds != nil {
		return creds, nil
	}
	creds, fileErr := try(&credentials.FileAWSCredentials{})
	if creds != nil {
		return creds, nil
	}
	if o.Role {
		creds, err := try(&credentials.IAM{Region: o.Region, Endpoint: strings.TrimSuffix(os.Getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT"), "/")})
		if creds == nil {
			return nil, fmt.Errorf("oss-role is set, but no role gave a key: %w", cmp.Or(err, errors.New("the answer was empty")))
		}
		return creds, nil
	}
	if fileErr != nil && !errors.Is(fileErr, fs.ErrNotExist) {
		return nil, fileErr
	}
	return nil, errors.New("an oss repository needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, an AWS credentials file, or oss-role")
}

// withClient renews a key through a client with a time limit, which the store's has not.
type withClient struct {
	credentials.Provider
	client *http.Client
}

func (w withClient) RetrieveWithCredContext(cc *credentials.CredContext) (credentials.Value, error) {
	ours := *cc
	ours.Client = w.client
	value, err := w.Provider.RetrieveWithCredContext(&ours)
	if _, file := w.Provider.(*credentials.FileAWSCredentials); file && err != nil && !errors.Is(err, fs.ErrNotExist) {
		err = errors.New("the AWS credentials file gives no key for the profile") // the parser's error may quote a secret
	}
	return value, err
}
