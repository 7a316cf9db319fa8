package server

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/spf13/pflag"

	"agentenv/repo"
	"agentenv/storage"
)

const (
	repoPosix = "posix_fs"
	repoOSS   = "oss"
)

// repoSettings say where the repository is. The zero value is a directory in the home.
type repoSettings struct {
	backend, dir string
	timeout      time.Duration
	oss          repo.OSS
}

func (r *repoSettings) define(f *pflag.FlagSet) {
	f.StringVar(&r.backend, "repo", repoPosix, "`kind` of repository: posix_fs, a directory, or oss, an S3-compatible store")
	f.StringVar(&r.dir, "repo-dir", "", "`directory` of a posix_fs repository, which servers may share (default HOME/repo)")
	f.DurationVar(&r.timeout, "repo-timeout", repo.DefaultTimeout, "how long a read or write of the repository may go without progress")
	f.StringVar(&r.oss.Endpoint, "oss-endpoint", "", "`URL` of the store (default AWS)")
	f.StringVar(&r.oss.Region, "oss-region", "", "`region` of the bucket, which oss requires")
	f.StringVar(&r.oss.Bucket, "oss-bucket", "", "`name` of the bucket, which oss requires")
	f.StringVar(&r.oss.Prefix, "oss-prefix", "", "`path` of the repository within the bucket")
	f.BoolVar(&r.oss.Role, "oss-role", false, "use the instance's, container's or pod's IAM role where there is no access key")
}

func (r *repoSettings) check() (err error) {
	switch {
	case r.backend != repoPosix && r.backend != repoOSS:
		return fmt.Errorf("repo must be posix_fs or oss, not %q", r.backend)
	case r.timeout < time.Second:
		return fmt.Errorf("repo-timeout must be a second or more, not %s", r.timeout)
	case r.backend == repoOSS && r.dir != "":
		return errors.New("repo-dir is for a posix_fs repository, but repo is oss")
	case r.backend == repoOSS:
		return repo.Config{OSS: &r.oss}.Check()
	case r.oss != repo.OSS{}: // or snapshots would go to the local disk unnoticed
		return errors.New("the oss settings have no effect unless repo is oss")
	case r.dir != "":
		r.dir, err = filepath.Abs(r.dir)
	}
	return err
}

func (r repoSettings) config(home, node string) repo.Config {
	if r.backend == repoOSS {
		return repo.Config{OSS: &r.oss, Owner: node, Timeout: r.timeout}
	}
	return repo.Config{Dir: cmp.Or(r.dir, storage.Dirs(home).Repo()), Owner: node, Timeout: r.timeout}
}
