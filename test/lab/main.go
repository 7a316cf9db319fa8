// Command lab runs a command where KVM and ublk work, on a host that has neither:
//
//	lab [-cpus N] [-memory MiB] [-timeout D] [-silence D] [-again] [-emulate] [-disk FILE] [COMMAND ARGS...]
//	go test -exec /path/to/lab ./ublk
//
// The command runs as root in an emulated machine with AMD's virtualization
// extensions and no network device, on the guest kernel in $AENV_GUEST_DIR. It has
// the caller's directory, environment and standard streams, and AENV_LAB=1. It
// sees the host's files at the same paths, except under /run, /dev, /proc and /sys.
// What it writes, there or in its own TMPDIR, goes to a disk that is thrown away.
// With no command, lab runs a shell. Where the host has KVM and ublk itself, lab
// becomes the command instead, and then isolates nothing and has no timeout.
//
// The exit status is the command's, or 124 after the timeout, 125 if the lab failed,
// 126 if the command cannot start and 127 if there is none by that name. A timeout
// or a failure of the machine prints the end of the console.
//
// The lab has no named files or sockets, and the kernel kills its processes when
// it ends, so even SIGKILL leaves nothing behind. The binary is its own init.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"agentenv/host"
	"agentenv/test/lab/internal/inside"
	"agentenv/test/lab/internal/wire"
)

const (
	statusTimeout  = 124
	statusFailed   = 125
	statusNotFound = 127

	minMemory = 512
)

type options struct {
	cpus, memory     int
	timeout, silence time.Duration
	emulate, again   bool
	disk             string
}

func main() {
	if inside.IsInit() {
		inside.Main()
	}
	status, err := run(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
	}
	os.Exit(status)
}

func run(args []string) (int, error) {
	opts, args, err := parseFlags(args)
	if errors.Is(err, flag.ErrHelp) {
		return 0, nil
	} else if err != nil {
		return statusFailed, err
	}
	job, err := newJob(args)
	if err != nil {
		return statusNotFound, err
	}
	if !opts.emulate && opts.disk == "" && hostSuffices() {
		return statusFailed, syscall.Exec(job.Path, job.Args, job.Env)
	}
	if len(args) == 0 {
		job.Terminal = terminalSize()
	}
	status, err := emulate(opts, job)
	if opts.again && errors.Is(err, errFrozen) {
		fmt.Fprintf(os.Stderr, "lab: %v\nlab: RUNNING THE COMMAND AGAIN, in a new machine\n", err)
		return emulate(opts, job)
	}
	return status, err
}

func parseFlags(args []string) (opts options, command []string, err error) {
	flags := flag.NewFlagSet("lab", flag.ContinueOnError)
	flags.IntVar(&opts.cpus, "cpus", 1, "processors; they take turns on one of the host's, so more are slower")
	flags.IntVar(&opts.memory, "memory", 6144, "memory in `MiB`, taken from the host only as it is used")
	flags.DurationVar(&opts.timeout, "timeout", time.Hour, "fail after this long; 0 or a terminal's shell has no limit")
	flags.DurationVar(&opts.silence, "silence", 2*time.Minute, "take a machine to have frozen when its init has not run for this long")
	flags.BoolVar(&opts.again, "again", false, "run the command once more if the machine freezes, which is the emulator's fault")
	flags.BoolVar(&opts.emulate, "emulate", false, "use the machine even if the host has KVM and ublk")
	flags.StringVar(&opts.disk, "disk", "", "`file` to give the machine as /dev/vdb, which keeps what is written to it")
	flags.Usage = func() {
		fmt.Fprintln(flags.Output(), "usage: lab [flags] [COMMAND ARGS...]")
		flags.PrintDefaults()
	}
	switch err = flags.Parse(args); {
	case err != nil:
	case opts.cpus < 1:
		err = errors.New("-cpus must be at least 1")
	case opts.memory < minMemory:
		err = fmt.Errorf("-memory must be at least %d", minMemory)
	case opts.silence <= wire.BeatEvery:
		err = fmt.Errorf("-silence must be over %v", wire.BeatEvery)
	case opts.timeout < 0:
		err = errors.New("-timeout must not be negative")
	}
	return opts, flags.Args(), err
}

func newJob(args []string) (*wire.Job, error) {
	if len(args) == 0 {
		args = []string{"bash"}
	}
	path, err := exec.LookPath(args[0])
	if err != nil {
		return nil, err
	}
	dir, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	if err := os.Setenv("AENV_LAB", "1"); err != nil {
		return nil, err
	}
	return &wire.Job{Path: path, Args: args, Env: os.Environ(), Dir: dir}, nil
}

func hostSuffices() bool {
	_, err := os.Stat("/dev/ublk-control")
	return err == nil && host.KVM() == nil
}
