package server

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/BurntSushi/toml"
	"github.com/spf13/pflag"

	"agentenv/ebpf"
	"agentenv/host"
	"agentenv/image"
	"agentenv/internal/text"
	"agentenv/repo/cache"
	"agentenv/sandbox/machine"
	"agentenv/storage"
	"agentenv/vmm"
)

// settings are every option. Each is defined once, as a flag, and its variable
// and its key in the file are named after that.
type settings struct {
	home, config, guestDir string
	listen, domain         string
	tlsCert, tlsKey        string
	vmm, disk              string
	firecrackerURL         string
	mirrors                map[string]string
	registryMirror         string
	autoPause              bool
	base                   vmm.Shape
	gcInterval, retention  time.Duration
	stagingMB, cacheMB     int
	cacheDir               string
	network                netip.Prefix
	dns                    []string
	log                    logSettings
	pools                  machine.Pools
	repository             repoSettings
	reclaim                reclaimSettings
	admission              admissionSettings
	egress                 egressSettings
	proxy                  proxySettings
	limits                 limitSettings
	cluster                clusterSettings
	member                 memberSettings
	peers                  peerSettings

	resolvers []netip.AddrPort // dns, parsed
}

func (s *settings) define(f *pflag.FlagSet) {
	f.StringVar(&s.home, "home", "/var/lib/aenv", "`directory` that holds all state")
	f.StringVar(&s.config, "config", "", "TOML `file` of settings (default HOME/aenv.toml, if it exists)")
	f.StringVar(&s.guestDir, "guest-dir", "", "`directory` of the guest's kernel and images, which servers may share (default HOME/guest)")
	f.StringVar(&s.listen, "listen", "127.0.0.1:8000", "`address` of the API and the proxy")
	s.defineNames(f)
	f.StringVar(&s.vmm, "vmm", host.VMMAuto, "`VMM` of new sandboxes: auto, firecracker or qemu")
	f.StringVar(&s.disk, "disk", storage.FrontendAuto, "`way` to serve disks: auto, ublk or fuse")
	f.StringVar(&s.firecrackerURL, "firecracker-url", host.DefaultFirecrackerURL, "base `URL` of Firecracker's releases")
	f.StringVar(&s.registryMirror, "registry-mirror", "", "where to pull a registry's images from instead, as comma-separated `registry=mirror` pairs")
	f.BoolVar(&s.autoPause, "auto-pause", true, "pause, rather than delete, an expired sandbox whose create did not say which")
	f.DurationVar(&s.retention, "paused-retention", 0, "`time` after which a paused sandbox whose create did not say is deleted (default never)")
	f.IntVar(&s.base.CPUs, "base-cpus", 2, "CPUs of the base template")
	f.IntVar(&s.base.MemoryMB, "base-memory-mb", 1024, "memory of the base template, in MiB")
	f.IntVar(&s.pools.Warm, "pool-warm", 32, "most guests to keep restored for templates and images in demand")
	f.IntVar(&s.pools.Spare, "pool-spare", 32, "most sets of a network, a device and a VMM to keep ready for any start")
	f.DurationVar(&s.pools.Idle, "pool-idle", 2*time.Minute, "`time` after which what waits unused in a pool is given up")
	f.IntVar(&s.stagingMB, "staging-mb", 0, "most memory, in MiB, for captures that are not yet durable (default half of the host's)")
	f.StringVar(&s.cacheDir, "cache-dir", "", "`directory` of this server's cache of layers, which may be deleted at any time (default HOME/cache)")
	f.IntVar(&s.cacheMB, "cache-mb", 0, "most disk, in MiB, for that cache (default a tenth of its filesystem, up to 64 GiB)")
	s.repository.define(f)
	s.reclaim.define(f)
	s.admission.define(f)
	f.DurationVar(&s.gcInterval, "gc-interval", time.Hour, "longest `time` that the repository goes without a collection of garbage; 0 leaves it to deletions and aenv gc")
	f.TextVar(&s.network, "network", ebpf.DefaultCIDR, "private `range` that sandboxes' addresses come from")
	f.StringSliceVar(&s.dns, "dns", nil, "`addresses` of the resolvers that answer guests (default the host's)")
	s.egress.define(f)
	s.proxy.define(f)
	s.limits.define(f)
	s.cluster.define(f)
	s.member.define(f)
	s.log.define(f)
	s.peers.define(f)
}

// defineNames defines what a port is known by, for a node or a gateway.
func (s *settings) defineNames(f *pflag.FlagSet) {
	f.StringVar(&s.domain, "domain", "", "`host[:port]` that sandboxes' host names end in (default localhost and the listening port)")
	f.StringVar(&s.tlsCert, "tls-cert", "", "PEM `file` of a certificate for *.DOMAIN and its chain, which makes the port speak TLS")
	f.StringVar(&s.tlsKey, "tls-key", "", "PEM `file` of that certificate's key")
}

// load fills in, from variables and then the file, the flags that were not given.
func (s *settings) load(flags *pflag.FlagSet, lookup func(string) (string, bool)) (err error) {
	if err := setFromVariables(flags, lookup); err != nil {
		return err
	}
	if s.home, err = filepath.Abs(s.home); err != nil {
		return err
	}
	if err := checkHome(s.home); err != nil {
		return err
	}
	if err := s.loadFile(flags); err != nil {
		return err
	}
	if s.guestDir, err = filepath.Abs(cmp.Or(s.guestDir, filepath.Join(s.home, "guest"))); err != nil {
		return err
	}
	if s.cacheDir, err = filepath.Abs(cmp.Or(s.cacheDir, storage.Dirs(s.home).Cache())); err != nil {
		return err
	}
	return s.check()
}

func setFromVariables(flags *pflag.FlagSet, lookup func(string) (string, bool)) (err error) {
	flags.VisitAll(func(f *pflag.Flag) {
		variable := "AENV_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value, _ := lookup(variable); value != "" && !f.Changed {
			err = errors.Join(err, set(f, strings.TrimSpace(value), variable))
		}
	})
	return err
}

func set(f *pflag.Flag, value, source string) error {
	f.Changed = true
	if err := f.Value.Set(value); err != nil {
		return fmt.Errorf("%s: %q will not do for %s: %w", source, value, f.Name, err)
	}
	return nil
}

func (s *settings) loadFile(flags *pflag.FlagSet) error {
	path := cmp.Or(s.config, filepath.Join(s.home, "aenv.toml"))
	data, err := os.ReadFile(path)
	// One who may not look in the home can still run doctor.
	if s.config == "" && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission)) {
		return nil
	}
	if err != nil {
		return err
	}
	return setFromFile(flags, path, data, "serve")
}

func setFromFile(flags *pflag.FlagSet, path string, data []byte, command string) error {
	var values map[string]any
	if _, err := toml.Decode(text.Decode(data), &values); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		f := flags.Lookup(strings.ReplaceAll(key, "_", "-"))
		if f == nil || f.Name == "home" || f.Name == "config" {
			return fmt.Errorf("%s: %q is not a setting that the file can hold; `aenv %s --help` lists them", path, key, command)
		}
		if !f.Changed {
			if err := set(f, flagText(values[key]), path); err != nil {
				return err
			}
		}
	}
	return nil
}

// flagText writes a TOML value as it would be typed after a flag.
func flagText(value any) string {
	list, ok := value.([]any)
	if !ok {
		return fmt.Sprint(value)
	}
	items := make([]string, len(list))
	for i, item := range list {
		items[i] = fmt.Sprint(item)
	}
	return strings.Join(items, ",")
}

const maxPool = 4096

var validDomain = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?(:[0-9]{1,5})?$`)

func checkListen(address string) error {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return fmt.Errorf("listen must be HOST:PORT, not %q", address)
	}
	return nil
}

func (s *settings) checkNames() error {
	switch {
	case s.domain != "" && !validDomain.MatchString(s.domain):
		return fmt.Errorf("domain must be a host name with no scheme, and perhaps a port, not %q", s.domain)
	case (s.tlsCert == "") != (s.tlsKey == ""):
		return errors.New("tls-cert and tls-key must be set together")
	case s.tlsCert != "" && s.domain == "":
		return errors.New("tls-cert needs domain: for a certificate for *.example.com, set it to example.com")
	}
	return nil
}

func (s *settings) check() error {
	if err := checkListen(s.listen); err != nil {
		return err
	}
	for _, text := range s.dns {
		resolver, err := netip.ParseAddrPort(strings.TrimSpace(text))
		if addr, addrErr := netip.ParseAddr(strings.TrimSpace(text)); addrErr == nil {
			resolver = netip.AddrPortFrom(addr, 53)
		} else if err != nil {
			return fmt.Errorf("dns must hold IP addresses, with or without ports, not %q", text)
		}
		s.resolvers = append(s.resolvers, resolver)
	}
	var err error
	if s.mirrors, err = image.ParseMirrors(s.registryMirror); err != nil {
		return fmt.Errorf("registry-mirror: %w", err)
	}
	if err := errors.Join(s.checkNames(), s.repository.check(), s.reclaim.check(), s.admission.check(), s.egress.check(s.network), s.limits.check(), s.cluster.check(), s.member.check(), s.peers.check(s.cluster)); err != nil {
		return err
	}
	switch {
	case !slices.Contains([]string{host.VMMAuto, host.VMMFirecracker, host.VMMQEMU}, s.vmm):
		return fmt.Errorf("vmm must be auto, firecracker or qemu, not %q", s.vmm)
	case !slices.Contains([]string{storage.FrontendAuto, storage.FrontendUblk, storage.FrontendFUSE}, s.disk):
		return fmt.Errorf("disk must be auto, ublk or fuse, not %q", s.disk)
	case s.base.CPUs < 1 || s.base.CPUs > vmm.MaxCPUs:
		return fmt.Errorf("base-cpus must be from 1 to %d, not %d", vmm.MaxCPUs, s.base.CPUs)
	case s.base.MemoryMB < vmm.MinMemoryMB || s.base.MemoryMB > vmm.MaxMemoryMB:
		return fmt.Errorf("base-memory-mb must be from %d to %d, not %d", vmm.MinMemoryMB, vmm.MaxMemoryMB, s.base.MemoryMB)
	case s.retention < 0 || s.retention%time.Second != 0:
		return fmt.Errorf("paused-retention must be 0 or more whole seconds, not %v", s.retention)
	case s.gcInterval != 0 && s.gcInterval < time.Second:
		return fmt.Errorf("gc-interval must be 0 or at least 1s, not %v", s.gcInterval)
	case min(s.pools.Warm, s.pools.Spare) < 0 || max(s.pools.Warm, s.pools.Spare) > maxPool:
		return fmt.Errorf("pool-warm and pool-spare must be from 0 to %d, not %d and %d", maxPool, s.pools.Warm, s.pools.Spare)
	case s.pools.Idle < 100*time.Millisecond:
		return fmt.Errorf("pool-idle must be at least 100ms, not %v", s.pools.Idle)
	case s.stagingMB != 0 && (s.stagingMB < 256 || s.stagingMB > 1<<30):
		return fmt.Errorf("staging-mb must be from 256 to %d, not %d", 1<<30, s.stagingMB)
	case s.cacheMB < 0 || s.cacheMB > cache.MaxLimit>>20:
		return fmt.Errorf("cache-mb must be from %d to %d, not %d", cache.MinLimit>>20, cache.MaxLimit>>20, s.cacheMB)
	}
	return nil
}

func (s *settings) binDir() string { return filepath.Join(s.home, "bin") }

// keptDir holds the VMM binaries that snapshots need.
func (s *settings) keptDir() string { return filepath.Join(s.home, "vmm") }

// envdPath is the guest's daemon, which is installed beside this program.
func envdPath() (string, error) {
	self, err := os.Executable()
	return filepath.Join(filepath.Dir(self), "aenv-envd"), err
}
