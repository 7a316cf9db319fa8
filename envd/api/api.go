// Package api is the contract between the host and envd, the guest's init and
// daemon. It is the only part of envd that the host imports.
//
// A snapshot keeps the envd that it was taken with, so a host must go on
// speaking every released form of this contract: add, never change.
package api

import (
	"crypto/sha256"
	"encoding/base64"
	"net"
	"net/netip"
	"strings"
)

const (
	// Port is where envd listens.
	Port = 49983
	// Version is the E2B envd version whose features envd has. The SDKs gate on it.
	Version = "0.6.13"
)

// Every guest has the same link, so that a snapshot restores anywhere. The
// gateway is also the guest's DNS server and the source of the host's connections.
var (
	GuestAddr   = netip.MustParsePrefix("169.254.0.21/30")
	GatewayAddr = netip.MustParseAddr("169.254.0.22")
	GuestMAC    = net.HardwareAddr{0x02, 0xae, 0, 0, 0, 0x21}
	GatewayMAC  = net.HardwareAddr{0x02, 0xae, 0, 0, 0, 0x22}
)

// The layout of the initramfs and of the tools drive, the guest's only
// read-only disk, which holds ext4.
const (
	// InitramfsModules holds uncompressed kernel modules, loaded in name order.
	InitramfsModules = "modules"
	// ToolsBin holds static bash and busybox, and modprobe as a link to busybox.
	ToolsBin = "bin"
	// ToolsModules holds <release>/ with modules.dep and the modules it lists.
	ToolsModules = "lib/modules"
)

// ControlHeader marks a request as the host's own. envd serves the control
// routes only to requests that carry it and come from GatewayAddr, and the
// proxy removes it from every request that it forwards.
const ControlHeader = "Aenv-Control"

// The control routes. All take POST. They answer 204, or an Error.
const (
	// RouteRoot mounts the writable disk and makes it the root, adding the default
	// user and directory of an earlier Init if it lacks them. Until then envd runs
	// from the initramfs and serves only /health and the control routes.
	RouteRoot = "/aenv/root"
	// RouteInit takes an Init. The host calls it after every restore.
	RouteInit = "/aenv/init"
	// RouteClock takes a Clock.
	RouteClock = "/aenv/clock"
	// RouteSync writes the guest's dirty file data to its disk.
	RouteSync = "/aenv/sync"
	// RouteDial connects to ?port= on the guest's loopback, IPv4 or IPv6. It
	// answers 101 and then relays bytes both ways, or 502 if nothing listens.
	RouteDial = "/aenv/dial"
)

// Clock sets the guest's wall clock.
type Clock struct {
	UnixNano int64 `json:"unixNano"`
}

// Init gives a restored guest its identity. envd also aborts every other
// connection from the host, since their peers stayed with the captured VM.
type Init struct {
	Clock
	// Entropy reseeds the kernel's random generator.
	Entropy []byte `json:"entropy"`
	// SandboxID and TemplateID reach new processes as E2B_SANDBOX_ID and E2B_TEMPLATE_ID.
	// A build and a warm guest have no SandboxID. The first Init that has one makes envd forget
	// the output and the exits of the commands so far, which were a build's.
	SandboxID  string `json:"sandboxID"`
	TemplateID string `json:"templateID"`
	// AccessToken replaces the previous one. With none set, envd refuses every
	// route that needs a token.
	AccessToken string `json:"accessToken"`
	// EnvVars are laid over those that the guest already has.
	EnvVars map[string]string `json:"envVars,omitempty"`
	// DefaultUser and DefaultWorkdir keep their values when empty. At boot they
	// are root and the user's home.
	DefaultUser    string `json:"defaultUser,omitempty"`
	DefaultWorkdir string `json:"defaultWorkdir,omitempty"`
}

// Error is the body of a failed plain HTTP request.
type Error struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

// Signature is what a signed /files URL must carry. op is "read" or "write";
// user and expiry are empty when the URL has none.
func Signature(path, op, user, token, expiry string) string {
	parts := []string{path, op, user, token}
	if expiry != "" {
		parts = append(parts, expiry)
	}
	sum := sha256.Sum256([]byte(strings.Join(parts, ":")))
	return "v1_" + base64.RawStdEncoding.EncodeToString(sum[:])
}
