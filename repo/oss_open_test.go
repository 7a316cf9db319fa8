package repo_test

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"agentenv/repo"
	"agentenv/repo/repotest"
)

// mock answers as no real store can be made to.
func mock(t *testing.T, handle http.HandlerFunc) string {
	server := httptest.NewServer(handle)
	t.Cleanup(server.Close)
	return server.URL
}

// mocked opens a repository whose requests, once it is open, go to handle.
func mocked(t *testing.T, s *repotest.Store, handle http.HandlerFunc) *repo.Repo {
	var opened atomic.Bool
	cfg := s.Config()
	cfg.OSS.Endpoint = mock(t, func(w http.ResponseWriter, req *http.Request) {
		switch {
		case opened.Load():
			handle(w, req)
		case strings.HasSuffix(req.URL.Path, "/meta/format"):
			w.Header().Set("ETag", `"1"`)
			http.ServeContent(w, req, "", time.Now(), strings.NewReader(`{"version":1}`))
		default:
			fmt.Fprint(w, "<ListBucketResult/>")
		}
	})
	defer opened.Store(true)
	cfg.Timeout = 2 * time.Second
	return open(t, cfg)
}

func TestOSSGoneIsNotMissing(t *testing.T) {
	for say, body := range map[string]string{
		"NoSuchBucket":         "<Error><Code>NoSuchBucket</Code></Error>",
		"not from an S3 store": "<html>This gateway has no such page</html>",
	} {
		t.Run(say, func(t *testing.T) {
			t.Parallel()
			allFail(t, mocked(t, repotest.New(t), func(w http.ResponseWriter, req *http.Request) {
				if !req.URL.Query().Has("list-type") || say == "NoSuchBucket" {
					w.WriteHeader(http.StatusNotFound)
				}
				fmt.Fprint(w, body)
			}), say)
		})
	}
}

func TestOSSThatIgnoresConditions(t *testing.T) {
	s, log := repotest.New(t), new(strings.Builder)
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(log, nil)))
	must(t, increment(t.Context(), s.Open(t), 1))
	if log.Len() > 0 {
		t.Fatalf("of a store that honours them: %s", log)
	}

	var mu sync.Mutex
	objects := map[string]string{}
	r := mocked(t, s, func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		mu.Lock()
		defer mu.Unlock()
		switch object, ok := objects[req.URL.Path]; {
		case req.Method == "PUT":
			objects[req.URL.Path] = string(body)
		case req.Method == "DELETE":
			delete(objects, req.URL.Path)
			w.WriteHeader(http.StatusNoContent)
		case !ok:
			http.Error(w, "<Error><Code>NoSuchKey</Code></Error>", http.StatusNotFound)
		default:
			w.Header().Set("ETag", `"`+object+`"`)
			http.ServeContent(w, req, "", time.Now(), strings.NewReader(object))
		}
	})
	var racers errgroup.Group
	for range 4 {
		racers.Go(func() error { return increment(t.Context(), r, 10) })
	}
	must(t, racers.Wait())
	if holds(t, r, repo.Claims, "counter", []byte("40")); strings.Count(log.String(), "only one node may use") != 1 {
		t.Fatalf("the log says %q", log)
	}
}

// withoutKey leaves no way to a key but a mock of the metadata service, and counts its requests.
func withoutKey(t *testing.T, s *repotest.Store) *atomic.Int32 {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("HOME", t.TempDir())
	asked := new(atomic.Int32)
	t.Setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", mock(t, func(w http.ResponseWriter, req *http.Request) {
		if asked.Add(1); !strings.HasSuffix(req.URL.Path, "/a-role") {
			fmt.Fprint(w, "a-role")
			return
		}
		fmt.Fprintf(w, `{"Code": "Success", "AccessKeyId": %q, "SecretAccessKey": %q, "Expiration": %q}`,
			s.Server.AccessKey, s.Server.SecretKey, time.Now().Add(time.Hour).Format(time.RFC3339))
	}))
	return asked
}

func refusesToOpen(t *testing.T, cfg repo.Config, say, secret string) {
	t.Helper()
	_, err := repo.Open(t.Context(), cfg)
	if err == nil || !strings.Contains(err.Error(), say) || strings.Contains(err.Error(), secret) || errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v, want %q", err, say)
	}
}

func TestOSSCredentials(t *testing.T) {
	s := repotest.New(t)
	cfg, secret, asked := s.Config(), s.Server.SecretKey, withoutKey(t, s)
	refusesToOpen(t, cfg, "needs AWS_ACCESS_KEY_ID", secret)

	file := filepath.Join(t.TempDir(), "credentials")
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", file)
	t.Setenv("AWS_PROFILE", "ours")
	must(t, os.WriteFile(file, []byte("[ours]\naws_secret_access_key "+secret), 0o600))
	refusesToOpen(t, cfg, "credentials file gives no key", secret)
	must(t, os.WriteFile(file, fmt.Appendf(nil, "[ours]\naws_access_key_id = %s\naws_secret_access_key = %s", s.Server.AccessKey, secret), 0o600))
	put(t, open(t, cfg), repo.Layers, "a", []byte("x"))
	if must(t, os.Remove(file)); asked.Load() > 0 {
		t.Fatal("a role was asked for unbidden")
	}

	cfg.OSS.Role = true
	holds(t, open(t, cfg), repo.Layers, "a", []byte("x"))

	t.Setenv("AWS_ACCESS_KEY_ID", s.Server.AccessKey)
	t.Setenv("AWS_SECRET_ACCESS_KEY", secret+"x")
	refusesToOpen(t, cfg, "refuses the access key", secret)
}

func TestOSSMistakesAreNamed(t *testing.T) {
	t.Parallel()
	s := repotest.New(t)
	elsewhere := mock(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
		http.Error(w, "<Error><Code>PermanentRedirect</Code></Error>", http.StatusMovedPermanently)
	})
	for say, mistake := range map[string]func(*repo.OSS){
		`no bucket "other"`:          func(o *repo.OSS) { o.Bucket = "other" },
		"a bucket's name alone":      func(o *repo.OSS) { o.Bucket = "s3://aenv" },
		"needs oss-region":           func(o *repo.OSS) { o.Region = "" },
		"the bucket is in eu-west-1": func(o *repo.OSS) { o.Endpoint = elsewhere },
		"oss-prefix must be":         func(o *repo.OSS) { o.Prefix = "a/../b" },
		"with no user":               func(o *repo.OSS) { o.Endpoint = strings.Replace(o.Endpoint, "//", "//me:"+s.Server.SecretKey+"@", 1) },
		"bucket or path":             func(o *repo.OSS) { o.Endpoint += "/aenv" },
		"HTTP response to HTTPS":     func(o *repo.OSS) { o.Endpoint = strings.TrimPrefix(o.Endpoint, "http://") },
	} {
		cfg := s.Config()
		mistake(cfg.OSS)
		refusesToOpen(t, cfg, say, s.Server.SecretKey)
	}
}
