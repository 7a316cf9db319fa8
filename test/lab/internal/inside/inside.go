// Package inside is the lab's init: it makes the machine look like the host, and
// runs one command in it. Its goroutines last until the host ends the machine.
package inside

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/test/lab/internal/wire"
)

// deviceWait is how long a driver may take to show its device.
const deviceWait = time.Minute

// IsInit reports whether this process is the init of a lab.
func IsInit() bool { return os.Getpid() == 1 && os.Getenv(wire.InitVar) != "" }

// Main never returns. If it fails, it says why on the console and stops the
// machine, which the host reports as a missing status.
func Main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "lab init:", err)
		_ = unix.IoctlSetInt(unix.Stderr, unix.TCSBRK, 1) // lets the console drain
		_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
		os.Exit(1)
	}
	for {
		time.Sleep(time.Hour)
	}
}

func run() error {
	if err := startDevices(); err != nil {
		return err
	}
	nudges, err := connect(wire.NudgePort)
	if err != nil {
		return err
	}
	go func() {
		for _, err := nudges.Receive(); err == nil; {
			_, err = nudges.Receive() // only its interrupt is wanted
		}
	}()
	control, err := connect(wire.ControlPort)
	if err != nil {
		return err
	}
	start, err := control.Receive()
	if err != nil {
		return err
	}
	go func() {
		for control.Send(wire.Message{Kind: wire.Beat}) == nil {
			time.Sleep(wire.BeatEvery)
		}
	}()
	job := start.Job
	now := unix.NsecToTimespec(job.Now.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return fmt.Errorf("set the clock: %w", err)
	}
	input, err := connect(wire.InputPort)
	if err != nil {
		return err
	}
	if err := becomeHost(job); err != nil {
		return err
	}
	status, err := runCommand(job, control, input)
	if err != nil {
		return err
	}
	return control.Send(wire.Message{Kind: wire.Status, Status: status})
}

// connect opens a port. It writes first, because a read would end at once if the
// driver had not yet heard that the host is there.
func connect(name string) (*wire.Conn, error) {
	var port *os.File
	err := await(func() (err error) {
		port, err = openPort(name)
		return err
	})
	if err != nil {
		return nil, err
	}
	conn := wire.NewConn(port)
	return conn, conn.Send(wire.Message{Kind: wire.Ready})
}

func openPort(name string) (*os.File, error) {
	const class = "/sys/class/virtio-ports"
	ports, err := os.ReadDir(class)
	if err != nil {
		return nil, err
	}
	for _, port := range ports {
		if text, _ := os.ReadFile(filepath.Join(class, port.Name(), "name")); strings.TrimSpace(string(text)) == name {
			return os.OpenFile("/dev/"+port.Name(), os.O_RDWR, 0)
		}
	}
	return nil, fmt.Errorf("no serial port is named %q", name)
}

func await(try func() error) error {
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		if err := try(); err == nil || time.Since(start) > deviceWait {
			return err
		}
	}
}
