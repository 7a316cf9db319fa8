package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"

	"agentenv/internal/text"
)

// certificate is the pair of files that the port's TLS comes from.
type certificate struct {
	certPath, keyPath string
	domain            string // with no port
	apiHost           string // a name that the certificate covers, and its renewals must

	mu      sync.Mutex
	current *tls.Certificate
	seen    pemFiles // as last read, whether or not they would do
}

// pemFiles is what the two files hold, or why they could not be read.
type pemFiles struct{ cert, key, failure string }

// openCertificate returns nil if the settings ask for no TLS.
func (s *settings) openCertificate() (_ *certificate, err error) {
	if s.tlsCert == "" {
		return nil, nil
	}
	c := &certificate{certPath: s.tlsCert, keyPath: s.tlsKey, domain: (&url.URL{Host: s.domain}).Hostname()}
	c.seen = c.read()
	if c.current, err = c.parse(c.seen); err != nil {
		return nil, err
	}
	for _, c.apiHost = range []string{"api." + c.domain, c.domain} {
		if covers(c.current.Leaf, c.apiHost) {
			c.warn()
			return c, nil
		}
	}
	return nil, c.misnamed(c.current.Leaf, "*."+c.domain)
}

func (c *certificate) read() pemFiles {
	cert, err := os.ReadFile(c.certPath)
	if err != nil {
		return pemFiles{failure: "tls-cert: " + err.Error()}
	}
	key, err := os.ReadFile(c.keyPath)
	if err != nil {
		return pemFiles{failure: "tls-key: " + err.Error()}
	}
	return pemFiles{cert: text.Decode(cert), key: text.Decode(key)}
}

func (c *certificate) parse(files pemFiles) (*tls.Certificate, error) {
	if files.failure != "" {
		return nil, errors.New(files.failure)
	}
	pair, err := tls.X509KeyPair([]byte(files.cert), []byte(files.key))
	if err != nil && strings.Contains(files.key, "ENCRYPTED") {
		return nil, fmt.Errorf("tls-key %s has a passphrase; `openssl pkey` writes a copy without", c.keyPath)
	}
	if err != nil {
		return nil, fmt.Errorf("tls-cert %s and tls-key %s are not a certificate and its key in PEM: %w", c.certPath, c.keyPath, err)
	}
	return &pair, nil
}

func covers(leaf *x509.Certificate, host string) bool { return leaf.VerifyHostname(host) == nil }

func (c *certificate) misnamed(leaf *x509.Certificate, want string) error {
	return fmt.Errorf("tls-cert %s does not cover %s: its names are %q", c.certPath, want, leaf.DNSNames)
}

// warn reports faults that are no reason to keep sandboxes stopped, since a renewal mends them.
func (c *certificate) warn() {
	leaf := c.current.Leaf
	if !covers(leaf, "80-sandbox."+c.domain) {
		slog.Warn("sandboxes' host names will not be trusted, so the SDKs need E2B_SANDBOX_URL", "why", c.misnamed(leaf, "*."+c.domain))
	}
	if now := time.Now(); now.Before(leaf.NotBefore) || now.After(leaf.NotAfter) {
		slog.Warn("the certificate is out of date, so clients will refuse it", "file", c.certPath, "from", leaf.NotBefore, "until", leaf.NotAfter)
	}
}

// get reads the files at each handshake, which costs far more than that, and
// so misses no way of replacing them.
func (c *certificate) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if files := c.read(); files != c.seen {
		c.seen = files
		if err := c.renew(files); err != nil {
			slog.Warn("keeping the old certificate", "why", err)
		}
	}
	return c.current, nil
}

func (c *certificate) renew(files pemFiles) error {
	pair, err := c.parse(files)
	if err != nil {
		return err
	}
	if !covers(pair.Leaf, c.apiHost) {
		return c.misnamed(pair.Leaf, c.apiHost)
	}
	c.current = pair
	slog.Info("serving a renewed certificate", "until", pair.Leaf.NotAfter)
	c.warn()
	return nil
}

// config is nil for a nil certificate.
func (c *certificate) config() *tls.Config {
	if c == nil {
		return nil
	}
	return &tls.Config{GetCertificate: c.get}
}

// names returns the API's URL and sandboxes' domain, for a server that listens at address.
func (s *settings) names(address string, c *certificate) (apiURL, domain string) {
	_, port, _ := net.SplitHostPort(address) // settings.check or a listener vouches for it
	if c == nil {
		return "http://" + localAddress(address), cmp.Or(s.domain, "localhost:"+port)
	}
	suffix := ":" + cmp.Or((&url.URL{Host: s.domain}).Port(), port)
	if suffix == ":443" {
		suffix = ""
	}
	return "https://" + c.apiHost + suffix, c.domain + suffix
}

// ownTransport reaches this process's own listener, which needs no proof of
// who it is, on a host that may neither resolve the domain nor trust its issuer.
func ownTransport(address string) *http.Transport {
	dialer := tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true}}
	return &http.Transport{
		MaxIdleConnsPerHost: 128,
		DialTLSContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return dialer.DialContext(ctx, network, localAddress(address))
		},
	}
}
