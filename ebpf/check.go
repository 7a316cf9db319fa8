package ebpf

import (
	"errors"
	"net/netip"
	"os"

	"agentenv/ebpf/internal/namespace"
)

// Check reports whether this kernel, and this process's privileges, can run
// sandbox networks. It builds one in a namespace that it then throws away.
func Check() error {
	scratch, err := namespace.New()
	if err != nil {
		return err
	}
	defer scratch.Close()
	return namespace.Do(scratch, func() error {
		if err := setUp("lo"); err != nil {
			return err
		}
		n, err := Open(Config{})
		if err != nil {
			return err
		}
		_, err = n.Attach(os.Geteuid())
		return errors.Join(err, n.Close())
	})
}

// CheckRange says why Open would refuse cidr in the caller's namespace, and changes nothing.
func CheckRange(cidr netip.Prefix) error {
	if err := validate(cidr, nil); err != nil {
		return err
	}
	claim, err := claimRange(cidr)
	if err != nil {
		return err
	}
	defer claim.Close()
	if left, err := ownRoute(cidr); left != nil || err != nil { // Open clears away what a crash left
		return err
	}
	return checkOverlap(cidr)
}
