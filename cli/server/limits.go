package server

import (
	"fmt"
	"math"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"agentenv/httpapi"
)

const (
	// maxUnfinished bounds one team's builds that have not ended, and likewise its conversions.
	maxUnfinished = 10_000
	// usualConnections take about 4 GiB of buffers.
	usualConnections = 100_000
)

type limitSettings struct {
	httpapi.Limits
	connections int
}

func (s *limitSettings) define(f *pflag.FlagSet) {
	f.IntVar(&s.RequestRate, "request-rate", 10_000, "most API requests a second from one team, which may make 10 seconds' worth at once; 0 is no limit")
	f.IntVar(&s.UploadMB, "max-upload-mb", 64<<10, "largest build context or image archive, in MiB; 0 leaves only the limit of half the free disk")
	s.defineConnections(f)
}

func (s *limitSettings) defineConnections(f *pflag.FlagSet) {
	f.IntVar(&s.connections, "max-connections", 0, "most connections to the API and the proxy together (default a third of the limit on open files, up to 100000)")
}

func (s *limitSettings) check() error {
	for name, value := range map[string]int{"request-rate": s.RequestRate, "max-upload-mb": s.UploadMB, "max-connections": s.connections} {
		if value < 0 || value > math.MaxInt32 {
			return fmt.Errorf("%s must be from 0 to %d, not %d", name, math.MaxInt32, value)
		}
	}
	return nil
}

// maxConnections leaves descriptors for sandboxes, even if every client has a connection to a guest.
func (s *limitSettings) maxConnections() int {
	if s.connections > 0 {
		return s.connections
	}
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) != nil {
		return usualConnections
	}
	return int(min(files.Cur/3, usualConnections))
}
