package image

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	sigv4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/opencontainers/go-digest"
)

// ecrEndpoint is a variable so that tests can stand in for Amazon.
var ecrEndpoint = func(region string) endpoint {
	host := "api.ecr." + region + ".amazonaws.com"
	if strings.HasPrefix(region, "cn-") {
		host += ".cn"
	}
	return endpoint{scheme: "https", host: host}
}

var awsException = regexp.MustCompile(`[A-Za-z]{1,60}Exception`)

// ecrLogin trades an access key for a registry password, which lasts twelve hours.
func (c *Credentials) ecrLogin(ctx context.Context) (authn.Authenticator, error) {
	at := ecrEndpoint(c.AWSRegion)
	var token string
	err := peer{host: at.host}.retry(ctx, func(ctx context.Context) error {
		req, err := c.ecrRequest(ctx, at)
		if err != nil {
			return err
		}
		resp, err := guarded{at}.RoundTrip(req) // follows no redirect
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		token, err = ecrToken(resp)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("log in to ECR: %w", err)
	}
	return authn.FromConfig(authn.AuthConfig{Auth: token}), nil
}

func (c *Credentials) ecrRequest(ctx context.Context, at endpoint) (*http.Request, error) {
	const body = "{}"
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, at.scheme+"://"+at.host+"/", strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/x-amz-json-1.1")
	req.Header.Set("X-Amz-Target", "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken")
	key := aws.Credentials{AccessKeyID: c.AWSAccessKeyID, SecretAccessKey: c.AWSSecretAccessKey}
	return req, sigv4.NewSigner().SignHTTP(ctx, key, req, digest.FromString(body).Encoded(), "ecr", c.AWSRegion, time.Now())
}

// ecrToken returns "AWS:password" in base64.
func ecrToken(resp *http.Response) (string, error) {
	data, err := readAll(resp.Body, 1<<20)
	if err != nil {
		return "", err
	}
	var reply struct {
		Type              string `json:"__type"`
		AuthorizationData []struct{ AuthorizationToken string }
	}
	_ = json.Unmarshal(data, &reply) // what is missing is reported below
	switch exception := awsException.FindString(reply.Type); {
	case exception == "ThrottlingException":
		return "", &statusError{code: http.StatusTooManyRequests}
	case exception != "":
		return "", fail(ErrDenied, "AWS refused the access key: %s", exception)
	case resp.StatusCode != http.StatusOK:
		return "", statusOf(resp)
	case len(reply.AuthorizationData) == 0:
		return "", fail(ErrDenied, "AWS gave no token")
	}
	return reply.AuthorizationData[0].AuthorizationToken, nil
}
