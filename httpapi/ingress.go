package httpapi

import (
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"agentenv/envd/api"
)

const maxHTTPSPorts = 256

// hostHeader is a name or an address, with or without a port. Nothing that it
// matches can end a header's line.
var hostHeader = regexp.MustCompile(`^(?:[\w.-]{1,253}|\[[[:xdigit:]:.]{2,45}\])(?::(\d{1,5}))?$`)

// ingress is the part of a sandbox's network that says how the proxy speaks to its ports.
type ingress struct {
	MaskRequestHost string `json:"maskRequestHost"`
	HTTPSPorts      []int  `json:"httpsPorts"`
}

func (r ingress) check() error {
	if r.MaskRequestHost != "" && !isHost(strings.ReplaceAll(r.MaskRequestHost, "${PORT}", "65535")) {
		return invalid("network.maskRequestHost must be an ASCII host or host:port, in which ${PORT} may stand, not %.100q", r.MaskRequestHost)
	}
	if len(r.HTTPSPorts) > maxHTTPSPorts {
		return invalid("network.httpsPorts has %d ports, and the limit is %d", len(r.HTTPSPorts), maxHTTPSPorts)
	}
	for _, port := range r.HTTPSPorts {
		switch {
		case port < 1 || port > math.MaxUint16:
			return invalid("network.httpsPorts must be from 1 to %d, not %d", math.MaxUint16, port)
		case port == api.Port:
			return invalid("network.httpsPorts cannot have %d, which is envd's port", port)
		}
	}
	return nil
}

func isHost(text string) bool {
	match := hostHeader.FindStringSubmatch(text)
	if match == nil || match[1] == "" {
		return match != nil
	}
	port, err := strconv.ParseUint(match[1], 10, 16)
	return err == nil && port != 0
}

// ports are HTTPSPorts, once checked, without repeats.
func (r ingress) ports() (ports []uint16) {
	for _, port := range r.HTTPSPorts {
		if !slices.Contains(ports, uint16(port)) {
			ports = append(ports, uint16(port))
		}
	}
	return ports
}
