package repo_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"agentenv/internal/fsutil"
	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/repo/faulty"
	"agentenv/repo/repotest"
	"agentenv/repo/seaweed"
)

// openStore gives a test that runs beside the others a store that holds layers/a.
func openStore(t *testing.T, data []byte) (*repotest.Store, *repo.Repo) {
	t.Parallel()
	s := repotest.New(t)
	r := s.Open(t)
	put(t, r, repo.Layers, "a", data)
	s.Reset()
	return s, r
}

// impatient opens the store again, for calls that are meant to time out.
func impatient(t *testing.T, s *repotest.Store, timeout time.Duration) (r *repo.Repo) {
	cfg := s.Config()
	cfg.Timeout = timeout
	testenv.Eventually(t, func() (err error) { r, err = repo.Open(t.Context(), cfg); return err })
	return r
}

func readsAt(t *testing.T, r *repo.Repo, data []byte, off, n int) {
	t.Helper()
	p := make([]byte, n)
	if must(t, r.ReadAt(t.Context(), repo.Layers, "a", p, int64(off))); !bytes.Equal(p, data[off:][:n]) {
		t.Fatalf("%d bytes at %d are wrong", n, off)
	}
}

func unfinished(t *testing.T, s *repotest.Store) int {
	uploads, err := minio.Core{Client: s.Server.Client}.ListMultipartUploads(t.Context(), seaweed.Bucket, s.Prefix, "", "", "", 100)
	must(t, err)
	return len(uploads.Uploads)
}

func TestOSSContract(t *testing.T) {
	contract(t, func(t *testing.T) repo.Config { return repotest.New(t).Config() })
}

func TestOSSRequestsWhenAllGoesWell(t *testing.T) {
	data := random(1 << 20)
	s, r := openStore(t, data)
	put(t, r, repo.States, "a", data)
	holds(t, r, repo.States, "a", data)
	readsAt(t, r, data, 777, 5000)
	if got := s.Counts(); len(got) != 2 || got["layers"] != (faulty.Count{Requests: 1, Down: 5000}) || got["states"] != (faulty.Count{Requests: 2, Down: 1 << 20, Up: 1 << 20}) {
		t.Fatal(got)
	}
}

func TestOSSCutRepliesAreResumed(t *testing.T) {
	data := random(1 << 20)
	s, r := openStore(t, data)
	s.SetRule(faulty.First(4, faulty.Cut, "GET", ""))
	readsAt(t, r, data, 100, 900000)
	s.SetRule(faulty.First(4, faulty.Cut, "GET", ""))
	holds(t, r, repo.Layers, "a", data)
	if got := s.Total(); got.Faults != 8 || got.Down != 900000+1<<20 {
		t.Fatalf("%+v: something was fetched twice", got)
	}
}

func TestOSSReplacedBetweenReplies(t *testing.T) {
	s, r := openStore(t, random(50000))
	for _, next := range [][]byte{bytes.Repeat([]byte{1}, 50000), {2}} {
		var requests atomic.Int32
		s.SetRule(func(req *http.Request) faulty.Fault {
			if req.Method == "GET" && requests.Add(1) == 1 {
				return faulty.Cut
			} else if req.Method == "GET" && requests.Load() == 2 {
				_, _ = r.Put(t.Context(), repo.Layers, "a", fsutil.Bytes(next)) // the read shows a failure
			}
			return faulty.None
		})
		if len(next) > 1 {
			readsAt(t, r, next, 0, len(next))
		} else {
			holds(t, r, repo.Layers, "a", next)
		}
	}
}

func TestOSSDamageIsNeverReturned(t *testing.T) {
	data := random(5000)
	s, r := openStore(t, data)
	s.SetRule(faulty.First(4, faulty.Flip, "GET", ""))
	holds(t, r, repo.Layers, "a", data)
	s.SetRule(faulty.First(2, faulty.FlipUpload, "PUT", ""))
	put(t, r, repo.States, "a", data)
	holds(t, r, repo.States, "a", data)

	// It rots in the store, under the checksum that it had.
	object := s.Prefix + "/layers/a"
	info, err := s.Server.Client.StatObject(t.Context(), seaweed.Bucket, object, minio.StatObjectOptions{})
	must(t, err)
	_, err = s.Server.Client.PutObject(t.Context(), seaweed.Bucket, object, bytes.NewReader(data[1:]), 4999, minio.PutObjectOptions{UserMetadata: info.UserMetadata})
	must(t, err)
	_, err = r.Read(t.Context(), repo.Layers, "a")
	is(t, err, repo.ErrDamaged)
}

func TestOSSAnotherRangeIsRefused(t *testing.T) {
	data, ranges := random(5000), make(chan string, 3)
	for _, wrong := range []string{"bytes=0-99", "bytes=100-150", ""} {
		ranges <- wrong
	}
	r := mocked(t, repotest.New(t), func(w http.ResponseWriter, req *http.Request) {
		select {
		case wrong := <-ranges:
			req.Header.Set("Range", wrong)
		default:
		}
		http.ServeContent(w, req, "", time.Now(), bytes.NewReader(data))
	})
	if readsAt(t, r, data, 100, 100); len(ranges) > 0 {
		t.Fatal("a wrong range was accepted")
	}
}

func TestOSSListingGoesOn(t *testing.T) {
	s, r := openStore(t, nil)
	want := []string{"a", "b", "c", "d", "e", "f", "g", "h", "i"}
	for _, name := range want[1:] {
		put(t, r, repo.Layers, name, nil)
	}
	for _, stranger := range []string{"/layers/README", "/layers/bb/c", "/layers2/z", "2/layers/z"} {
		_, err := s.Server.Client.PutObject(t.Context(), seaweed.Bucket, s.Prefix+stranger, strings.NewReader("x"), 1, minio.PutObjectOptions{})
		must(t, err)
	}
	for _, fault := range []faulty.Fault{faulty.None, faulty.Cut, faulty.Fail, faulty.Lose} {
		if s.SetRule(faulty.Every(3, fault, "GET", "")); !slices.Equal(names(t, r, repo.Layers, ""), want) {
			t.Errorf("with fault %d the objects are %v", fault, names(t, r, repo.Layers, ""))
		}
	}
}

func TestOSSUploadInParts(t *testing.T) {
	s, r := openStore(t, nil)
	data, fills := random(2*repo.PartSize+5), 0
	rules := []faulty.Rule{
		faulty.First(1, faulty.Fail, "PUT", "partNumber=1"), faulty.First(1, faulty.FlipUpload, "PUT", "partNumber=2"),
		faulty.First(1, faulty.Lose, "PUT", "partNumber=3"), faulty.First(1, faulty.Lose, "POST", "uploadId"),
	}
	s.SetRule(func(req *http.Request) (fault faulty.Fault) {
		for _, rule := range rules {
			fault = max(fault, rule(req))
		}
		return fault
	})
	info, err := r.Put(t.Context(), repo.Layers, "a", func(w io.Writer) error { fills++; return fsutil.Bytes(data)(w) })
	must(t, err)
	if got, err := r.Digest(t.Context(), repo.Layers, "a"); err != nil || got != info || fills != 1 || s.Total().Faults != 4 || names(t, r, "tmp", "") != nil {
		t.Fatalf("stored %v with %d fills and %d faults; read %v, %v", info, fills, s.Total().Faults, got, err)
	}
}

func TestOSSUploadIsBoundedAndAborted(t *testing.T) {
	s, r := openStore(t, []byte("old"))
	s.SetRule(faulty.Always(faulty.Stall, "PUT", "partNumber"))
	var written atomic.Int64
	failed, enough := make(chan error), errors.New("enough")
	go func() {
		_, err := r.Put(t.Context(), repo.Layers, "a", func(w io.Writer) error {
			for piece := make([]byte, repo.PartSize); written.Load() < 6; written.Add(1) {
				if _, err := w.Write(piece); err != nil {
					return err
				}
			}
			return enough
		})
		failed <- err
	}()
	testenv.Eventually(t, func() error {
		if sent, held := s.Total().Faults, written.Load(); sent < 4 || held != 5 || unfinished(t, s) != 1 {
			return fmt.Errorf("%d parts are being sent, and %d are held", sent, held)
		}
		return nil
	})
	s.SetRule(nil)
	is(t, <-failed, enough)
	if holds(t, r, repo.Layers, "a", []byte("old")); unfinished(t, s) > 0 {
		t.Fatal("the upload was not aborted")
	}
}

func TestOSSGivesUp(t *testing.T) {
	for fault, say := range map[faulty.Fault]string{faulty.Fail: "503", faulty.Stall: "does not answer", faulty.Lose: "no progress in 500ms"} {
		t.Run(say, func(t *testing.T) {
			s, _ := openStore(t, []byte("old"))
			r := impatient(t, s, 500*time.Millisecond)
			s.SetRule(faulty.Always(fault, "", ""))
			allFail(t, r, "no progress in 500ms")
			if _, err := r.Stat(t.Context(), repo.Layers, "a"); !strings.Contains(err.Error(), say) && !strings.Contains(err.Error(), "does not answer") {
				t.Fatal(err)
			}
		})
	}
}

func TestOSSStalledAttemptIsAbandoned(t *testing.T) {
	s, _ := openStore(t, []byte("old"))
	r := impatient(t, s, 12*time.Second)
	s.SetRule(faulty.First(1, faulty.Stall, "", ""))
	holds(t, r, repo.Layers, "a", []byte("old"))
}

func TestOSSStalledReadsStarveNoOthers(t *testing.T) {
	const readers = 80
	s, r := openStore(t, []byte("old"))
	put(t, r, repo.States, "a", []byte("free"))
	for round := range 2 {
		s.Reset()
		s.SetRule(faulty.Always(faulty.Stall, "GET", "/layers/"))
		var stalled errgroup.Group
		for range readers {
			stalled.Go(func() error { return r.ReadAt(t.Context(), repo.Layers, "a", make([]byte, 3), 0) })
		}
		testenv.Eventually(t, func() error {
			if n := s.Total().Faults; n < readers {
				return fmt.Errorf("%d reads have reached the store", n)
			}
			return nil
		})
		holds(t, r, repo.States, "a", []byte("free"))
		s.SetRule(nil)
		if must(t, stalled.Wait()); round == 1 && s.Connections() > readers/2 {
			t.Fatalf("%d connections had to be made again", s.Connections())
		}
	}
}

func TestOSSSwapWithItsReplyLost(t *testing.T) {
	s, r := openStore(t, nil)
	other, ctx := s.Another(t).Open(t), t.Context()
	for _, data := range [][]byte{[]byte("made"), []byte("changed"), nil} {
		_, old, _ := r.Load(ctx, repo.Claims, "c")
		rules := []faulty.Rule{faulty.First(1, faulty.Lose, "PUT", "/claims/"), faulty.First(1, faulty.Lose, "DELETE", "/claims/")}
		s.SetRule(func(req *http.Request) faulty.Fault { return max(rules[0](req), rules[1](req)) })
		must(t, r.Swap(ctx, repo.Claims, "c", old, data))
	}
	if s.Total().Faults != 3 || names(t, r, repo.Claims, "") != nil {
		t.Fatal(s.Counts())
	}

	// Between two attempts another node stores the very same bytes, or changes what is to be deleted.
	meddle := func(method string, data string) {
		var once sync.Once
		s.SetRule(func(req *http.Request) (fault faulty.Fault) {
			if req.Method == method {
				once.Do(func() { _, _ = other.Put(ctx, repo.Claims, "c", fsutil.Bytes([]byte(data))); fault = faulty.Fail })
			}
			return fault
		})
	}
	meddle("PUT", "mine")
	is(t, r.Swap(ctx, repo.Claims, "c", "", []byte("mine")), repo.ErrConflict)
	_, old, err := r.Load(ctx, repo.Claims, "c")
	must(t, err)
	meddle("DELETE", "newer")
	is(t, r.Swap(ctx, repo.Claims, "c", old, nil), repo.ErrConflict)
	holds(t, r, repo.Claims, "c", []byte("newer"))
}
