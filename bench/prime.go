package bench

import (
	"golang.org/x/sys/unix"

	"agentenv/internal/hostmem"
)

// forkBytes is about what a new guest and its VMM take of the host's memory.
const forkBytes = 48 << 20

// prime touches and frees the memory that a timed step is about to take. A host that is itself
// a VM may have given its free pages back, and then takes several times as long to fill one.
// Without this the server's turn would pay for the pages, and the floor's would find them ready.
func prime(bytes int64) error {
	meter, err := hostmem.Open()
	if err != nil {
		return err
	}
	now, err := meter.Read()
	if err != nil {
		return err
	}
	pages, err := unix.Mmap(-1, 0, int(max(1, min(bytes, now.Available/3))), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		return err
	}
	return unix.Munmap(pages)
}
