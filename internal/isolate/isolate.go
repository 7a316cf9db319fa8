// Package isolate moves a program into network and mount namespaces of its own.
// The network has only loopback, so nothing that the program or its guests
// send can leave the machine, and its mounts go when it does.
package isolate

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// marker holds the pid of the process that isolated its child.
const marker = "AENV_ISOLATED_BY"

// Entered reports whether this process is isolated.
func Entered() bool { return os.Getenv(marker) == fmt.Sprint(os.Getppid()) }

// Enter runs the program again, isolated, and exits with its status. In that
// second run it returns. It needs root.
func Enter() error {
	if Entered() {
		return LoopbackUp()
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%d", marker, os.Getpid()))
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS,
		Pdeathsig:    unix.SIGTERM,
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("enter private namespaces (this needs root): %w", err)
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // fails only once the child has gone
		}
	}()
	if err := cmd.Wait(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		return err
	}
	os.Exit(cmd.ProcessState.ExitCode())
	return nil
}

// LoopbackUp raises lo in the caller's network namespace.
func LoopbackUp() error {
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	return netlink.LinkSetUp(lo)
}

// Main is the TestMain of a package whose tests make mounts, links or traffic.
func Main(m interface{ Run() int }) {
	if err := Enter(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}
