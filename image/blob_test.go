package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"

	"agentenv/image/imagetest"
)

func noise(seed byte, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

var (
	disk       = noise(1, 300_000)
	diskDigest = digest.FromBytes(disk).String()
)

func diskRegistry(t *testing.T) *imagetest.Registry {
	r := imagetest.StartRegistry(t)
	r.Push(t, "app", imagetest.Disk(imagetest.Overlaybd(disk)))
	return r
}

func streamed(t *testing.T, host string, timeout time.Duration) *Blob {
	b, err := Registries{}.Streamer(timeout).Blob(host+"/app", diskDigest, int64(len(disk)), false)
	must(t, err)
	return b
}

// blobFront is front for the requests for blobs alone, which it numbers from 1.
func blobFront(t *testing.T, r *imagetest.Registry, m func(try int32, w http.ResponseWriter, req *http.Request, next http.Handler)) string {
	var tries atomic.Int32
	return front(t, r, func(w http.ResponseWriter, req *http.Request, next http.Handler) {
		if strings.Contains(req.URL.Path, "/blobs/") {
			m(tries.Add(1), w, req, next)
		} else {
			next.ServeHTTP(w, req)
		}
	})
}

func readsRight(t *testing.T, b *Blob) {
	t.Helper()
	for _, r := range [][2]int{{0, 1}, {1000, 200_000}, {len(disk) - 512, 512}, {0, len(disk)}} {
		got := make([]byte, r[1])
		must(t, b.Fetch(t.Context(), got, int64(r[0])))
		if !bytes.Equal(got, disk[r[0]:][:r[1]]) {
			t.Fatalf("%d bytes at %d are wrong", r[1], r[0])
		}
	}
}

func TestRangesSurviveARegistrysWays(t *testing.T) {
	r := diskRegistry(t)
	for name, m := range map[string]func(int32, http.ResponseWriter, *http.Request, http.Handler){
		"cuts replies short": func(_ int32, w http.ResponseWriter, req *http.Request, next http.Handler) {
			next.ServeHTTP(&cutter{ResponseWriter: w, left: 70_000}, req)
		},
		"ignores ranges": func(_ int32, w http.ResponseWriter, req *http.Request, next http.Handler) {
			req.Header.Del("Range")
			next.ServeHTTP(w, req)
		},
		"rounds ranges": func(_ int32, w http.ResponseWriter, req *http.Request, next http.Handler) {
			var first int
			_, _ = fmt.Sscanf(req.Header.Get("Range"), "bytes=%d-", &first)
			req.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", first&^0xffff, first|0xffff))
			next.ServeHTTP(w, req)
		},
		"is busy, then hangs": func(try int32, w http.ResponseWriter, req *http.Request, next http.Handler) {
			switch try {
			case 1, 2:
				w.WriteHeader(http.StatusServiceUnavailable)
			case 3:
				<-req.Context().Done()
			default:
				next.ServeHTTP(w, req)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := streamed(t, blobFront(t, r, m), 4*time.Second)
			if readsRight(t, b); b.IgnoresRanges() != (name == "ignores ranges") {
				t.Errorf("IgnoresRanges is %v", b.IgnoresRanges())
			}
		})
	}
}

func TestARedirectIsKeptUntilItFails(t *testing.T) {
	var signature, redirects atomic.Int32
	cdn := serve(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Authorization") != "" {
			t.Error("the registry's credentials went elsewhere")
		}
		if req.FormValue("signed") != fmt.Sprint(signature.Load()) {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(disk))
	}))
	host := blobFront(t, diskRegistry(t), func(_ int32, w http.ResponseWriter, req *http.Request, _ http.Handler) {
		redirects.Add(1)
		http.Redirect(w, req, fmt.Sprintf("http://%s/data?signed=%d", cdn, signature.Load()), http.StatusTemporaryRedirect)
	})
	dockerConfig(t, fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, host, basic("me", secret)))
	b := streamed(t, host, 0)
	for want := int32(1); want <= 2; want++ {
		if readsRight(t, b); redirects.Load() != want {
			t.Fatalf("the registry was asked %d times, want %d", redirects.Load(), want)
		}
		signature.Add(1)
	}
}

func TestRangesOutliveTokensAndPasswords(t *testing.T) {
	var serial, era atomic.Int32 // a token is good for one request
	host := front(t, diskRegistry(t), func(w http.ResponseWriter, req *http.Request, next http.Handler) {
		token := fmt.Sprint("token", serial.Load())
		switch _, password, _ := req.BasicAuth(); {
		case req.Header.Get("Authorization") == "Bearer "+token:
			serial.Add(1)
			next.ServeHTTP(w, req)
		case req.URL.Path != "/token":
			w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+req.Host+`/token",service="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		case password == fmt.Sprint(secret, era.Load()):
			fmt.Fprintf(w, `{"token": %q}`, token)
		default:
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	b := streamed(t, host, 0)
	for range 2 {
		dockerConfig(t, fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, host, basic("me", fmt.Sprint(secret, era.Load()))))
		readsRight(t, b)
		era.Add(1)
	}
	fails(t, b.Fetch(t.Context(), make([]byte, 1), 0), ErrDenied, "refused", diskDigest)
}

func TestRangesFromAMirror(t *testing.T) {
	mirrors := map[string]string{"registry.invalid": diskRegistry(t).Host}
	b, err := Registries{Mirrors: mirrors}.Streamer(0).Blob("registry.invalid/app", diskDigest, int64(len(disk)), false)
	must(t, err)
	readsRight(t, b)
}

func TestBadRangesAreErrors(t *testing.T) {
	r, p := diskRegistry(t), make([]byte, 1000)
	through := func(h http.HandlerFunc) *Blob {
		return streamed(t, blobFront(t, r, func(_ int32, w http.ResponseWriter, req *http.Request, _ http.Handler) { h(w, req) }), 400*time.Millisecond)
	}
	stalled := through(func(_ http.ResponseWriter, req *http.Request) { <-req.Context().Done() })
	fails(t, stalled.Fetch(t.Context(), p, 0), nil, "too slow", "400ms")
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(10*time.Millisecond, cancel)
	if err := stalled.Fetch(ctx, p, 0); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled read gave %v", err)
	}
	fails(t, through(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, strings.Repeat("Please sign in. ", 100))
	}).Fetch(t.Context(), p, 0), ErrInvalid, "1600 bytes")
	fails(t, through(func(w http.ResponseWriter, req *http.Request) {
		req.Header.Set("Range", "bytes=1-1000")
		http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(disk))
	}).Fetch(t.Context(), p, 0), ErrInvalid, "another part")

	b := streamed(t, r.Host, 0)
	fails(t, b.Fetch(t.Context(), p, int64(len(disk))-1), nil, "outside")
	edit(t, r.BlobPath(diskDigest), cutInHalf)
	fails(t, b.Fetch(t.Context(), p, 0), ErrInvalid, "150000 bytes")
	fails(t, b.Fetch(t.Context(), p, 200_000), ErrInvalid, "cut off")
	must(t, os.Remove(r.BlobPath(diskDigest)))
	fails(t, b.Fetch(t.Context(), p, 0), ErrNotFound, diskDigest)
}
