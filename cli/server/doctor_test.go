package server

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"agentenv/host"
	"agentenv/internal/fsutil"
)

func TestDoctorTriesWhatTheSettingsName(t *testing.T) {
	store := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			t.Errorf("doctor sent the store a %s", r.Method)
		}
		if strings.HasPrefix(r.URL.Path, "/present") {
			fmt.Fprint(w, "<ListBucketResult></ListBucketResult>")
			return
		}
		http.Error(w, "<Error><Code>NoSuchBucket</Code></Error>", http.StatusNotFound)
	}))
	defer store.Close()
	t.Setenv("AWS_ACCESS_KEY_ID", "id")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "secret")
	gone, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, gone.Close())
	secret := filepath.Join(t.TempDir(), "secret")
	must(t, os.WriteFile(secret, []byte(strings.Repeat("s", 32)), 0o600))
	oss, nowhere := "--repo oss --oss-region r --oss-endpoint "+store.URL, "http://"+gone.Addr().String()

	for args, want := range map[string]string{
		"":                            "",
		"--memory-reserve-mb 1048576": "memory: the node has",
		"--listen " + store.Listener.Addr().String():                                                 "port: listen tcp",
		"--domain a.test --tls-cert nosuch --tls-key k":                                              "certificate: tls-cert: open nosuch",
		oss + " --oss-bucket present":                                                                "",
		oss + " --oss-bucket absent":                                                                 `repository: the store has no bucket "absent"`,
		"--cluster-secret-file " + secret + " --etcd " + store.URL:                                   "shared repository: a cluster's nodes share",
		"--repo-dir shared --cluster-secret-file nosuch --etcd " + store.URL:                         "cluster secret: read the cluster secret",
		"--repo-dir shared --cluster-secret-file " + secret + " --etcd " + nowhere:                   "etcd: dial tcp",
		"--repo-dir shared --cluster-secret-file " + secret + " --etcd " + nowhere + "," + store.URL: "",
	} {
		s, err := load(t, "listen = '127.0.0.1:0'", nil, strings.Fields(args)...)
		must(t, err)
		var got string
		for _, f := range s.examine(t.Context(), false) {
			if f.Level != host.OK {
				got += f.Name + ": " + f.Detail
			}
		}
		if !strings.HasPrefix(got, want) || (got == "") != (want == "") {
			t.Errorf("with %q it found %q, want %q", args, got, want)
		}
	}
}

func TestAnAddressLeftByACrashIsNoServer(t *testing.T) {
	s := &settings{home: t.TempDir()}
	must(t, os.MkdirAll(filepath.Dir(addressPath(s.home)), 0o700))
	must(t, os.WriteFile(addressPath(s.home), nil, 0o600))
	if s.serving() {
		t.Error("nothing holds the lock")
	}
	lock, err := fsutil.Lock(filepath.Join(s.home, "lock"))
	must(t, err)
	defer lock.Close()
	if !s.serving() {
		t.Error("the lock is held")
	}
}
