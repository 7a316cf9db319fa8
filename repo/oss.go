package repo

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

// oss keeps each object under PREFIX/KIND/NAME in a bucket.
type oss struct {
	client                minio.Core
	creds                 *credentials.Credentials
	bucket, prefix, owner string
	timeout               time.Duration
	swaps                 swaps
}

// openPatience is how long Open tries a store that fails, since a mistake is likelier than an outage.
const openPatience = 3 * time.Second

// The client sleeps after a failure even when it is to try only once. Retrying is ours.
func init() { minio.DefaultRetryUnit = 0 }

func openOSS(ctx context.Context, cfg Config) (*oss, error) {
	endpoint, err := cfg.OSS.url()
	if err != nil {
		return nil, err
	}
	s := &oss{bucket: cfg.OSS.Bucket, prefix: cfg.OSS.prefix(), owner: cfg.ownerPrefix(), timeout: cfg.Timeout}
	if s.creds, err = findCredentials(ctx, cfg.OSS); err != nil {
		return nil, err
	}
	s.client.Client, err = minio.New(endpoint.Host, &minio.Options{
		Creds: s.creds, Secure: endpoint.Scheme == "https", Region: cfg.OSS.Region, MaxRetries: 1,
		// This speaks HTTP/1.1, with as many connections as there are calls, so that none waits behind another.
		Transport: transport{&http.Transport{
			Proxy: http.ProxyFromEnvironment, DialContext: (&net.Dialer{Timeout: cfg.Timeout}).DialContext, TLSHandshakeTimeout: cfg.Timeout,
			MaxIdleConnsPerHost: 256, IdleConnTimeout: time.Minute, DisableCompression: true,
		}},
	})
	if err != nil {
		return nil, err
	}
	began := time.Now()
	err = s.retry(ctx, func(ctx context.Context, _ *pace) error {
		err := s.scan(ctx, s.key(key{kind: Nodes}), "", 1, func(minio.ObjectInfo) bool { return false })
		if err != nil && time.Since(began) > openPatience {
			return final{err}
		}
		return err
	})
	switch reply := replyOf(err); {
	case err == nil:
		return s, nil
	case reply.Code == minio.NoSuchBucket:
		return nil, fmt.Errorf("the store has no bucket %q: make it, or correct oss-bucket", s.bucket)
	case reply.Region != "" && reply.Region != cfg.OSS.Region:
		return nil, fmt.Errorf("oss-region is %s, but the bucket is in %s: %w", cfg.OSS.Region, reply.Region, err)
	case reply.StatusCode == http.StatusForbidden || reply.StatusCode == http.StatusUnauthorized:
		return nil, fmt.Errorf("the store refuses the access key: %w", err)
	}
	return nil, err
}

func (s *oss) key(k key) string { return s.prefix + k.String() }

// scan yields, in order, the objects under prefix that come after a key.
func (s *oss) scan(ctx context.Context, prefix, after string, page int, yield func(minio.ObjectInfo) bool) error {
	opts := minio.ListObjectsOptions{Prefix: prefix, StartAfter: after, MaxKeys: page, Recursive: true, FetchOwner: new(false)}
	for object := range s.client.ListObjectsIter(ctx, s.bucket, opts) {
		if object.Err != nil || !yield(object) {
			return object.Err
		}
	}
	return ctx.Err() // the client ends a cancelled listing as if it were whole
}

// listPage is a variable so that tests need few objects.
var listPage = 1000

func (s *oss) list(ctx context.Context, kind Kind, prefix string) (entries []Entry, err error) {
	dir, last, seen := s.key(key{kind: kind}), "", 0
	err = s.retry(ctx, func(ctx context.Context, p *pace) error {
		var disorder error
		err := s.scan(ctx, dir+prefix, last, listPage, func(object minio.ObjectInfo) bool {
			name, under := strings.CutPrefix(object.Key, dir)
			if under && strings.HasPrefix(name, prefix) && validName.MatchString(name) {
				if object.Key <= last { // going on from the last key would then miss some
					disorder = final{errors.New("the store does not list keys in order")}
					return false
				}
				last, entries = object.Key, append(entries, Entry{name, object.Size, object.LastModified})
				seen = len(entries)
			} else {
				seen++
			}
			p.reach(seen)
			return true
		})
		return errors.Join(err, disorder)
	})
	return entries, err
}

func (s *oss) remove(ctx context.Context, k key) error {
	err := s.retry(ctx, func(ctx context.Context, _ *pace) error {
		return s.client.RemoveObject(ctx, s.bucket, s.key(k), minio.RemoveObjectOptions{})
	})
	if errors.Is(err, errMissing) {
		return nil
	}
	return err
}

// ifMatch is the context key of an ETag that a DELETE must match. The client has no option for it.
type ifMatch struct{}

// transport refuses the replies that the client would take to mean that objects are gone:
// to it any 404 is a missing key, and any XML document an empty listing.
type transport struct{ http.RoundTripper }

func (t transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if etag, ok := req.Context().Value(ifMatch{}).(Version); ok {
		req = req.Clone(req.Context())
		req.Header.Set("If-Match", `"`+string(etag)+`"`)
	}
	resp, err := t.RoundTripper.RoundTrip(req)
	var want string
	switch {
	case err != nil:
		return nil, err
	case resp.StatusCode == http.StatusNotFound && req.Method != http.MethodHead:
		want = "</Error>"
	case resp.StatusCode == http.StatusOK && strings.Contains(req.URL.RawQuery, "list-type="):
		want = "<ListBucketResult"
	default:
		return resp, nil
	}
	body := bufio.NewReader(resp.Body)
	if head, _ := body.Peek(body.Size()); !bytes.Contains(head, []byte(want)) {
		resp.Body.Close()
		return nil, fmt.Errorf("the reply (%s) is cut short, or not from an S3 store", resp.Status)
	}
	resp.Body = struct {
		io.Reader
		io.Closer
	}{body, resp.Body}
	return resp, nil
}
