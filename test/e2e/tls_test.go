package e2e

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"agentenv/internal/e2b"
	"agentenv/internal/testenv"
)

const tlsDomain = "sandbox.test"

// resolveToLoopback has every name under tlsDomain resolve, in the suite's own
// network and mount namespaces, until the test ends.
func resolveToLoopback(t *testing.T) {
	udp, err := net.ListenPacket("udp", "127.0.0.1:53")
	must(t, err)
	t.Cleanup(func() { udp.Close() })
	zone := dns.NewServeMux()
	zone.HandleFunc(tlsDomain, func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		reply.Authoritative = true
		if q := query.Question[0]; q.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.IPv4(127, 0, 0, 1)}}
		}
		_ = w.WriteMsg(reply)
	})
	go func() { _ = dns.ActivateAndServe(nil, udp, zone) }()
	for path, text := range map[string]string{"/etc/resolv.conf": "nameserver 127.0.0.1\n", "/etc/nsswitch.conf": "hosts: files dns\n"} {
		ours := filepath.Join(t.TempDir(), "conf")
		must(t, os.WriteFile(ours, []byte(text), 0o644))
		must(t, unix.Mount(ours, path, "", unix.MS_BIND, ""))
		t.Cleanup(func() { must(t, unix.Unmount(path, unix.MNT_DETACH)) })
	}
}

// issue saves a new wildcard certificate in dir, and returns a client, of loopback, that trusts only its issuer.
func issue(t *testing.T, dir string) *http.Client {
	cert := testenv.NewCertificate(t, 24*time.Hour, "*."+tlsDomain)
	for name, data := range map[string][]byte{"cert": cert.Cert, "key": cert.Key, "ca": cert.CA} {
		must(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	return &http.Client{Transport: &http.Transport{DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		name, port, _ := net.SplitHostPort(address)
		dialer := tls.Dialer{Config: &tls.Config{RootCAs: cert.Roots(), ServerName: name}}
		return dialer.DialContext(ctx, network, "127.0.0.1:"+port)
	}}}
}

// bareProgram has only the API's URL, the key and the authority to trust.
func (s *server) bareProgram(ca, dir string, args ...string) *exec.Cmd {
	cmd := s.sdkProgram(dir, args...)
	cmd.Env = slices.DeleteFunc(cmd.Env, func(v string) bool { return strings.HasPrefix(v, "E2B_") })
	cmd.Env = append(cmd.Env, "E2B_API_URL="+s.URL, "E2B_API_KEY="+s.Key, "SSL_CERT_FILE="+ca, "NODE_EXTRA_CA_CERTS="+ca)
	return cmd
}

func TestTLS(t *testing.T) {
	slowInLab(t)
	files := t.TempDir()
	issue(t, files)
	s := newServer(t, "--prove", "--listen", "127.0.0.1:0", "--domain", tlsDomain, "--tls-cert", files+"/cert", "--tls-key", files+"/key")
	exports, err := s.command("env").Output()
	must(t, err)
	equal(t, strings.HasPrefix(s.URL, "https://api."+tlsDomain+":"), true)
	equal(t, strings.HasPrefix(string(exports), "export E2B_API_URL="+s.URL+"\n"), true)
	eventually(t, func() error { // though the name does not resolve yet
		if log := s.read("server.log"); !strings.Contains(log, "hello from user") || !strings.Contains(log, string(exports)) {
			return errors.New("the server has not printed its proof and its exports")
		}
		return nil
	})
	plain := e2b.NewClient(strings.Replace(s.URL, "https://api."+tlsDomain, "http://127.0.0.1", 1), s.Key)
	refused(t, plain.Call(t.Context(), "GET", "/health", nil, nil), 400, "use https://")

	// The rest trusts only the renewed certificate. The guest's is expired and for another name.
	resolveToLoopback(t)
	s.HTTP = issue(t, files)
	own := testenv.NewCertificate(t, -time.Hour, "other.test")
	b := s.createService(object{"httpsPorts": []int{8080, 8081}}, string(own.Key)+string(own.Cert))

	script, err := os.ReadFile("../sdk/tls.mjs") // evaluated, so that it finds each folder's SDK
	must(t, err)
	ca := files + "/ca"
	programs := []*exec.Cmd{
		s.bareProgram(ca, "test/sdk", python, "tls.py", b.ID),
		s.bareProgram(ca, "examples", nodeNewest, "--input-type=module", "-e", string(script), b.ID),
	}
	if !testing.Short() {
		programs = append(programs, s.bareProgram(ca, "test/sdk/node20", node20, "--input-type=module", "-e", string(script), b.ID))
	}
	var all errgroup.Group
	if testenv.InLab() {
		all.SetLimit(1)
	}
	for _, cmd := range programs {
		all.Go(func() error { return runProgram(cmd) })
	}
	must(t, all.Wait())

	b.checkRequests()
	b.checkTunnels()
	b.checkEndings()
}
