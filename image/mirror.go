package image

import (
	"fmt"
	"net/netip"
	"net/url"
	"strings"
)

// ParseMirrors reads "docker.io=127.0.0.1:5000,ghcr.io=https://cache.example/ghcr".
func ParseMirrors(pairs string) (map[string]string, error) {
	mirrors := map[string]string{}
	for pair := range strings.SplitSeq(pairs, ",") {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		if strings.Contains(pair, "@") {
			return nil, fail(ErrInvalid, "a registry mirror takes no user or password: use docker login")
		}
		registry, mirror, _ := strings.Cut(pair, "=")
		registry, mirror = registryName(strings.TrimSpace(registry)), strings.TrimSpace(mirror)
		if u, err := url.Parse("//" + registry); err != nil || registry == "" || u.Host != registry || mirror == "" {
			return nil, fail(ErrInvalid, "registry mirror %q: want REGISTRY=MIRROR, as in docker.io=127.0.0.1:5000", clip(pair))
		}
		if _, err := parseMirror(mirror); err != nil {
			return nil, fmt.Errorf("registry mirror of %s: %w", registry, err)
		}
		if mirrors[registry] != "" {
			return nil, fail(ErrInvalid, "registry %s has two mirrors", registry)
		}
		mirrors[registry] = mirror
	}
	return mirrors, nil
}

// registryName folds the spellings of a registry into one.
func registryName(host string) string {
	host = strings.ToLower(host)
	if host == "index.docker.io" || host == "registry-1.docker.io" {
		return dockerHub
	}
	return host
}

// endpoint is where a registry's requests go.
type endpoint struct {
	scheme, host string
	prefix       string // of every repository's name
}

func endpointOf(registry string) endpoint {
	if registry == dockerHub {
		return endpoint{scheme: "https", host: "registry-1.docker.io"}
	}
	if isLoopback(registry) {
		return endpoint{scheme: "http", host: registry}
	}
	return endpoint{scheme: "https", host: registry}
}

func parseMirror(mirror string) (endpoint, error) {
	if !strings.Contains(mirror, "://") {
		mirror = "//" + mirror
	}
	u, err := url.Parse(mirror)
	if err != nil || u.Hostname() == "" || u.User != nil || u.RawQuery != "" || u.Fragment != "" ||
		u.Scheme != "" && u.Scheme != "http" && u.Scheme != "https" {
		return endpoint{}, fail(ErrInvalid, "want [http://|https://]HOST[:PORT][/PREFIX]")
	}
	e := endpointOf(registryName(u.Host))
	if u.Scheme != "" {
		e.scheme = u.Scheme
	}
	e.prefix = strings.Trim(strings.TrimPrefix(u.Path+"/", "/v2/"), "/") // containerd's mirrors are written with /v2
	return e, nil
}

// allows keeps redirects and token services from bringing in plain HTTP. A
// remote host speaks it only if the operator asked for that, and is then trusted
// to send us on.
func (e endpoint) allows(u *url.URL) bool {
	return u.Scheme == "https" || e.scheme == "http" && (isLoopback(u.Host) || !isLoopback(e.host))
}

func isLoopback(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	addr, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && addr.IsLoopback()
}
