package repo

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// DefaultTimeout stands in for a Config.Timeout of zero.
const DefaultTimeout = time.Minute

// Config says where a repository is. It holds no secret.
type Config struct {
	// Dir is the directory of a posix_fs repository. It is not used if OSS is set.
	Dir string
	OSS *OSS `json:",omitempty"`
	// Owner sets this node's unfinished writes apart from others'.
	Owner string
	// Timeout is how long a call may go without progress.
	Timeout time.Duration
}

// OSS is a place in an S3-compatible store. The key comes from AWS's variables or credentials file.
type OSS struct {
	// Endpoint is a URL, or a host that speaks HTTPS. Empty means AWS.
	Endpoint               string
	Region, Bucket, Prefix string
	// Role lets the host's or container's IAM role stand in where there is no key.
	Role bool
}

var (
	validRegion = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$`)
	validPrefix = regexp.MustCompile(`^([A-Za-z0-9_][A-Za-z0-9_.=-]*/)*$`)
)

// Check finds the mistakes that show without asking the store. It names them as the settings do.
func (c Config) Check() error {
	switch o := c.OSS; {
	case c.Timeout < 0:
		return errors.New("repo-timeout must not be negative")
	case o == nil && c.Dir == "":
		return errors.New("a posix_fs repository needs repo-dir")
	case o == nil:
		return nil
	case o.Region == "":
		return errors.New("an oss repository needs oss-region; for a store that has no regions, use us-east-1")
	case !validRegion.MatchString(o.Region):
		return fmt.Errorf("oss-region must be a name such as us-east-1, not %q", o.Region)
	case o.Bucket == "":
		return errors.New("an oss repository needs oss-bucket")
	case s3utils.CheckValidBucketName(o.Bucket) != nil:
		return fmt.Errorf("oss-bucket must be a bucket's name alone, not %q", o.Bucket)
	case len(o.Prefix) > 512 || !validPrefix.MatchString(o.prefix()):
		return fmt.Errorf("oss-prefix must be a path of letters, digits and _.=- such as team/aenv, not %q", o.Prefix)
	}
	_, err := c.OSS.url()
	return err
}

func (c Config) String() string {
	if c.OSS == nil {
		return c.Dir
	}
	where := "s3://" + c.OSS.Bucket + "/" + c.OSS.prefix()
	if u, err := c.OSS.url(); err == nil {
		where += " at " + u.Host
	}
	return where
}

// prefix is empty or ends in a slash.
func (o *OSS) prefix() string { return strings.TrimLeft(strings.TrimRight(o.Prefix, "/")+"/", "/") }

func (o *OSS) url() (*url.URL, error) {
	text := o.Endpoint
	if text == "" {
		if text = "s3." + o.Region + ".amazonaws.com"; strings.HasPrefix(o.Region, "cn-") {
			text += ".cn"
		}
	}
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	u, err := url.Parse(strings.TrimSuffix(text, "/"))
	if err != nil || u.Hostname() == "" || u.User != nil || u.Path+u.RawQuery+u.Fragment != "" || u.Scheme != "http" && u.Scheme != "https" {
		// It is not repeated, since it may hold a password.
		return nil, errors.New("oss-endpoint must be http://HOST[:PORT] or https://HOST[:PORT], with no user, bucket or path")
	}
	return u, nil
}

// ownerPrefix has one length, so that no owner's begins another's.
func (c Config) ownerPrefix() string {
	sum := sha256.Sum256([]byte(c.Owner))
	return fmt.Sprintf("%x.", sum[:8])
}

// unique returns a valid name that nothing else has.
func unique() string { return strings.ToLower(rand.Text()) }
