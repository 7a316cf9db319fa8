package main

import (
	"os"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
)

// terminalSize returns nil unless the standard input is a terminal.
func terminalSize() *pty.Winsize {
	size, err := pty.GetsizeFull(os.Stdin)
	if err != nil {
		return nil
	}
	return size
}

// makeRaw leaves all handling of keys and output to the terminal in the machine.
func makeRaw() (restore func() error, err error) {
	saved, err := unix.IoctlGetTermios(unix.Stdin, unix.TCGETS)
	if err != nil {
		return nil, err
	}
	raw := *saved
	raw.Iflag &^= unix.BRKINT | unix.ICRNL | unix.IGNCR | unix.INLCR | unix.ISTRIP | unix.IXON
	raw.Oflag &^= unix.OPOST
	raw.Lflag &^= unix.ECHO | unix.ECHONL | unix.ICANON | unix.IEXTEN | unix.ISIG
	raw.Cc[unix.VMIN], raw.Cc[unix.VTIME] = 1, 0
	restore = func() error { return unix.IoctlSetTermios(unix.Stdin, unix.TCSETS, saved) }
	return restore, unix.IoctlSetTermios(unix.Stdin, unix.TCSETS, &raw)
}
