package image

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"reflect"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"

	"agentenv/image/imagetest"
)

func fileOf(data []byte) LayerFile {
	return LayerFile{Name: "mine", SHA256: digest.FromBytes(data).Encoded(), Size: int64(len(data)), Fetch: func(_ context.Context, p []byte, off int64) error {
		copy(p, data[off:])
		return nil
	}}
}

func push(t *testing.T, ref string, creds *Credentials, layers ...LayerFile) (Pushed, error) {
	return Registries{}.Push(t.Context(), ref, creds, Config{}, layers)
}

func wantReused(t *testing.T, pushed Pushed, want ...bool) {
	t.Helper()
	for i, l := range pushed.Layers {
		if l.Reused != want[i] {
			t.Errorf("layer %d: reused is %v", i, l.Reused)
		}
	}
}

func TestPush(t *testing.T) {
	r, own := imagetest.StartPrivateRegistry(t, "me", secret), noise(2, pushChunk+1001)
	r.Push(t, "base", imagetest.Disk(imagetest.Overlaybd(disk)))
	base := fileOf(disk)
	base.Repository = r.Host + "/base"
	config := Config{Env: map[string]string{"A": "b=c", "EMPTY": ""}, User: "7:8", Workdir: "/srv"}
	elsewhere := Registries{Mirrors: map[string]string{r.Host: diskRegistry(t).Host}}
	pushed, err := elsewhere.Push(t.Context(), r.Host+"/app:v1", login, config, []LayerFile{base, fileOf(own)})
	must(t, err)
	wantReused(t, pushed, true, false)

	img, err := pull(t, pushed.Image+"@"+pushed.Digest, login)
	must(t, err)
	if !img.Overlaybd || !reflect.DeepEqual(img.Config, config) || img.Layers[0].Digest != diskDigest {
		t.Fatalf("pulled %+v", img)
	}
	blob, err := readLayer(t, img.Layers[1], 1<<30)
	must(t, err)
	members := tar.NewReader(bytes.NewReader(blob))
	header, err := members.Next()
	must(t, err)
	if _, end := members.Next(); header.Name != "overlaybd.commit" || header.Size != int64(len(own)) || !bytes.HasPrefix(blob[tarBlock:], own) || !errors.Is(end, io.EOF) {
		t.Errorf("the tar has %+v, and then %v", header, end)
	}

	unread := fileOf(own)
	unread.Fetch = func(context.Context, []byte, int64) error { return errors.New("it was read again") }
	pushed, err = push(t, r.Host+"/app:v2", login, base, unread)
	must(t, err)
	wantReused(t, pushed, true, true)
	pushed, err = push(t, imagetest.StartRegistry(t).Host+"/app", nil, base)
	must(t, err)
	wantReused(t, pushed, false)

	_, err = push(t, r.Host+"/app", nil, base)
	fails(t, err, ErrDenied, "wants credentials")
	_, err = push(t, r.Host+"/app@"+diskDigest, login, base)
	fails(t, err, ErrInvalid, "tag")
}

func TestALargeLayerIsWhereOverlaybdLooks(t *testing.T) {
	header, _, err := tarAround(9 << 30)
	must(t, err)
	if len(header) != 3*tarBlock || !bytes.Contains(header[tarBlock:2*tarBlock], []byte(" size=9663676416\n")) {
		t.Errorf("its header is %q", header)
	}
}

func TestAFailedPushMovesNoTag(t *testing.T) {
	r := imagetest.StartRegistry(t)
	damaged := fileOf(noise(3, 5000))
	damaged.Fetch = fileOf(noise(4, 5000)).Fetch
	for _, damaged.Repository = range []string{"", r.Host + "/gone"} {
		_, err := push(t, r.Host+"/app", nil, fileOf(disk), damaged)
		fails(t, err, nil, "layer mine is damaged")
	}
	_, err := pull(t, r.Host+"/app", nil)
	fails(t, err, ErrNotFound)
}

func TestPushTimesOnlyTheRegistry(t *testing.T) {
	defer func(was time.Duration) { patience.stall = was }(patience.stall)
	patience.stall = 500 * time.Millisecond
	var patches atomic.Int32
	host := front(t, imagetest.StartRegistry(t), func(w http.ResponseWriter, req *http.Request, next http.Handler) {
		if req.Method == http.MethodPatch && patches.Add(1) == 1 {
			_, _ = io.Copy(io.Discard, req.Body)
			<-req.Context().Done()
			return
		}
		next.ServeHTTP(w, req)
	})
	slow, fetch := fileOf(disk), fileOf(disk).Fetch
	slow.Fetch = func(ctx context.Context, p []byte, off int64) error {
		if patches.Load() > 0 {
			time.Sleep(2 * patience.stall)
		}
		return fetch(ctx, p, off)
	}
	_, err := push(t, host+"/app", nil, slow)
	must(t, err)
}
