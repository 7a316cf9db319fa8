package host

import (
	"context"
	"fmt"
)

// Level says how much a Finding matters.
type Level int

const (
	// OK needs no action.
	OK Level = iota
	// Warn means that the server runs, but slower or with less.
	Warn
	// Fail means that the server cannot run sandboxes.
	Fail
)

func (l Level) String() string {
	switch l {
	case OK:
		return "ok"
	case Warn:
		return "warn"
	}
	return "fail"
}

// MarshalText makes a Level a word in JSON.
func (l Level) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// Finding is the result of one check.
type Finding struct {
	Name   string `json:"name"`
	Level  Level  `json:"level"`
	Detail string `json:"detail"`
	// Fix says what to do. It is empty when Level is OK.
	Fix string `json:"fix,omitempty"`
}

// check returns a Finding without its Name.
type check func(context.Context, Options) Finding

// Doctor runs every check, whatever the others find. It needs no root.
func Doctor(ctx context.Context, o Options) []Finding { return thisMachine().doctor(ctx, o) }

func (m *machine) doctor(ctx context.Context, o Options) []Finding {
	var findings []Finding
	if err := o.checkVMM(); err != nil {
		findings = append(findings, Finding{Name: "VMM", Level: Fail, Detail: err.Error(), Fix: "correct the setting"})
	}
	device := func(d device) check {
		return func(ctx context.Context, _ Options) Finding { return m.checkDevice(ctx, d) }
	}
	type named struct {
		name string
		run  check
	}
	checks := []named{
		{"root", m.checkRoot},
		{"architecture", m.checkArchitecture},
		{"kernel", m.checkKernel},
		{"KVM", m.checkKVM},
		{"Firecracker", m.checkFirecracker},
		{"QEMU", m.checkQEMU},
		{"ublk", m.checkUblk},
		{"FUSE", device(fuseDevice)},
		{"tun", device(tunDevice)},
		{"eBPF", m.checkEBPF},
		{"forwarding", m.checkForwarding},
		{"cgroups", m.checkCgroups},
		{"guest assets", m.checkGuest},
		{"mke2fs", m.checkMke2fs},
		{"home", m.checkHome},
		{"free disk", checkDisk},
		{"open files", checkOpenFiles},
		{"swap", m.checkSwap},
		{"KSM", m.checkKSM},
		{"PSI", m.checkPressure},
	}
	if o.Network.IsValid() && m.uid == 0 { // only root may read the rules
		checks = append(checks, named{"network", m.checkRange}, named{"firewall", m.checkFirewall})
	}
	for _, c := range checks {
		f := c.run(ctx, o)
		f.Name = c.name
		findings = append(findings, f)
	}
	return findings
}

func fine(format string, args ...any) Finding {
	return Finding{Level: OK, Detail: fmt.Sprintf(format, args...)}
}

func problem(level Level, fix, format string, args ...any) Finding {
	return Finding{Level: level, Detail: fmt.Sprintf(format, args...), Fix: fix}
}
