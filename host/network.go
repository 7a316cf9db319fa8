package host

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"
)

func (m *machine) checkEBPF(context.Context, Options) Finding {
	err := m.ebpf()
	switch {
	case err == nil:
		return fine("the network programs load")
	case m.uid != 0:
		return problem(Fail, beRoot, "%v", err)
	}
	return problem(Fail, "use the distribution's kernel; run a container privileged", "%v", err)
}

func (m *machine) checkForwarding(context.Context, Options) Finding {
	const name = "net/ipv4/ip_forward"
	if m.sysctl(name) == "1" {
		return fine("IPv4 is forwarded")
	}
	if errors.Is(unix.Access(m.path("proc/sys/"+name), unix.W_OK), unix.EROFS) {
		return problem(Fail, "run the container privileged, or with `--sysctl net.ipv4.ip_forward=1`", "it is off, and /proc/sys is read-only")
	}
	return fine("the server will turn it on")
}

func (m *machine) checkRange(_ context.Context, o Options) Finding {
	if o.Serving {
		return fine("the running server has its range")
	}
	if err := m.freeRange(o.Network); err != nil {
		return problem(Fail, "set network to a private range, from /16 to /30, that this host does not use", "%s: %v", o.Network, err)
	}
	return fine("%s is free", o.Network)
}

func (m *machine) checkFirewall(_ context.Context, o Options) Finding {
	if err := m.firewall(o.Network); err != nil {
		return problem(Warn, "let the firewall pass the traffic of "+o.Network.String(), "%v", err)
	}
	return fine("no rule is known to stop %s", o.Network)
}
