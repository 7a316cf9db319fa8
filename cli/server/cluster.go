package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strings"

	"github.com/spf13/pflag"
	"go.etcd.io/etcd/client/pkg/v3/transport"

	"agentenv/cluster/directory"
	"agentenv/internal/trust"
)

// clusterSettings are those that nodes, gateways and schedulers have in common. With no etcd there is no cluster.
type clusterSettings struct {
	etcd       []string
	prefix     string
	etcdTLS    transport.TLSInfo
	secretFile string
	advertise  string
}

func (c *clusterSettings) define(f *pflag.FlagSet) {
	f.StringSliceVar(&c.etcd, "etcd", nil, "`URLs` of the cluster's etcd (default no cluster)")
	f.StringVar(&c.prefix, "etcd-prefix", "/aenv", "`path` that begins the cluster's keys in etcd")
	f.StringVar(&c.etcdTLS.TrustedCAFile, "etcd-ca", "", "PEM `file` of the authority behind an https etcd (default the system's)")
	f.StringVar(&c.etcdTLS.CertFile, "etcd-cert", "", "PEM `file` of the certificate to show to etcd")
	f.StringVar(&c.etcdTLS.KeyFile, "etcd-key", "", "PEM `file` of that certificate's key")
	f.StringVar(&c.secretFile, "cluster-secret-file", "", "`file` of the secret that all of a cluster's processes share")
	f.StringVar(&c.advertise, "advertise", "", "`host` at which the rest of the cluster reaches this process (default its address on the way to etcd)")
}

func (c *clusterSettings) enabled() bool { return len(c.etcd) > 0 }

func (c *clusterSettings) check() error {
	for i, endpoint := range c.etcd {
		c.etcd[i] = strings.TrimSpace(endpoint)
		if u, err := url.Parse(c.etcd[i]); err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Port() == "" {
			return fmt.Errorf("etcd must hold URLs such as http://HOST:2379, not %q", endpoint)
		}
	}
	switch {
	case c.enabled() && c.secretFile == "":
		return errors.New("etcd needs cluster-secret-file; `openssl rand -hex 32` makes a secret")
	case (c.etcdTLS.CertFile == "") != (c.etcdTLS.KeyFile == ""):
		return errors.New("etcd-cert and etcd-key must be set together")
	case c.etcdTLS.CertFile+c.etcdTLS.TrustedCAFile != "" && !c.secure():
		return errors.New("etcd-ca and etcd-cert have no effect unless etcd's URLs begin with https")
	case strings.ContainsAny(c.advertise, ":/ ") && net.ParseIP(c.advertise) == nil:
		return fmt.Errorf("advertise must be a host name or an address, with no port, not %q", c.advertise)
	}
	return nil
}

func (c *clusterSettings) secure() bool { return c.enabled() && strings.HasPrefix(c.etcd[0], "https:") }

// open is for a process that needs a cluster. The directory may have yet to reach etcd.
func (c *clusterSettings) open(ctx context.Context) (*trust.Secret, *directory.Directory, error) {
	if !c.enabled() {
		return nil, nil, errors.New("this is part of a cluster: set etcd and cluster-secret-file")
	}
	secret, err := trust.Load(c.secretFile)
	if err != nil {
		return nil, nil, err
	}
	cfg := directory.Config{Endpoints: c.etcd, Prefix: c.prefix, Secret: secret}
	if c.secure() {
		if cfg.TLS, err = c.etcdTLS.ClientConfig(); err != nil {
			return nil, nil, fmt.Errorf("etcd's certificates: %w", err)
		}
	}
	d, err := directory.Open(ctx, cfg)
	return secret, d, err
}

// advertised is the address at which the rest of the cluster reaches one that this process listens on.
func (c *clusterSettings) advertised(listening string) (string, error) {
	host, port, _ := net.SplitHostPort(listening) // a listener vouches for it
	if c.advertise != "" {
		return net.JoinHostPort(c.advertise, port), nil
	}
	if host != "" && !net.ParseIP(host).IsUnspecified() {
		return listening, nil
	}
	etcd, _ := url.Parse(c.etcd[0])         // check vouches for it
	conn, err := net.Dial("udp", etcd.Host) // which sends nothing
	if err != nil {
		return "", fmt.Errorf("cannot tell this machine's address, so set advertise: %w", err)
	}
	defer conn.Close()
	return net.JoinHostPort(conn.LocalAddr().(*net.UDPAddr).IP.String(), port), nil
}
