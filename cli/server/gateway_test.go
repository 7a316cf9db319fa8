package server

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"agentenv/cluster/etcdtest"
	"agentenv/internal/e2b"
	"agentenv/internal/testenv"
	"agentenv/internal/trust"
)

func TestAGatewayNamesItsMistakes(t *testing.T) {
	for args, want := range map[string]string{
		"":                          "set etcd and cluster-secret-file",
		"--domain http://a.example": "no scheme",
		"--tls-cert c --tls-key k":  "needs domain",
		"--stop-timeout -1s":        "stop-timeout must",
		"--max-connections -1":      "max-connections must",
	} {
		cmd := gatewayCommand()
		cmd.SetArgs(append([]string{}, strings.Fields(args)...))
		cmd.SetOut(io.Discard)
		cmd.SetErr(io.Discard)
		if err := cmd.ExecuteContext(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want %q", args, err, want)
		}
	}
}

func TestAGatewayServesTLSAndStops(t *testing.T) {
	etcd, err := etcdtest.Start(t.TempDir())
	must(t, err)
	defer etcd.Kill()
	free, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	free.Close()
	cert := wildcard(t)
	files, secretFile := withTLS(t, cert.Cert, cert.Key), filepath.Join(t.TempDir(), "secret")
	save(t, secretFile, []byte(strings.Repeat("s", trust.MinLength)))
	captureLog(t) // which puts the logger back

	cmd := gatewayCommand()
	cmd.SetArgs([]string{
		"--listen", free.Addr().String(), "--etcd", etcd.Endpoint, "--cluster-secret-file", secretFile, "--log-level", "error",
		"--domain", files.domain, "--tls-cert", files.tlsCert, "--tls-key", files.tlsKey,
	})
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	ended := make(chan error, 1)
	go func() { ended <- cmd.ExecuteContext(ctx) }()
	client := e2b.NewClient("https://"+free.Addr().String(), "")
	client.HTTP.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: cert.Roots(), ServerName: "api.a.test"}}
	testenv.Eventually(t, func() error { return client.Call(ctx, http.MethodGet, "/ready", nil, nil) })
	stop()
	must(t, <-ended)
}

func TestAGatewaysSettingsAreDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/configuration.md")
	must(t, err)
	gatewayCommand().Flags().VisitAll(func(f *pflag.Flag) {
		if !strings.Contains(string(page), "| `"+f.Name+"` |") {
			t.Errorf("%s is not in a table", f.Name)
		}
	})
}
