// Package build is the commands that make what sandboxes start from: templates
// out of Dockerfiles, and images out of registries and archives.
//
// Each checks all that it can before it sends anything. Progress goes to
// standard error, and standard output has the result alone.
package build

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
)

// Commands returns the commands.
func Commands() []*cobra.Command {
	return []*cobra.Command{buildCommand(), pullCommand(), imageCommand()}
}

// remote is a server, and where to tell of what it is doing.
type remote struct {
	*e2b.Client
	*display
}

// connect returns a remote whose display must be closed before a result is printed.
func connect(cmd *cobra.Command) (remote, error) {
	client, err := session.Client(cmd)
	if err != nil {
		return remote{}, err
	}
	return remote{client, newDisplay(cmd.ErrOrStderr())}, nil
}

// shape is the size of a template's sandboxes. Zero leaves it to the server.
type shape struct {
	CPUs     int `json:"cpuCount,omitempty"`
	MemoryMB int `json:"memoryMB,omitempty"`
}

func (s *shape) define(flags *pflag.FlagSet) {
	flags.IntVar(&s.CPUs, "cpu", 0, "the template's number of `CPUs` (default: the server's choice)")
	flags.IntVar(&s.MemoryMB, "memory", 0, "the template's memory in `MiB` (default: the server's choice)")
}

// positive refuses any of these integer flags that was given as zero or less.
func positive(flags *pflag.FlagSet, names ...string) error {
	for _, name := range names {
		if value, _ := flags.GetInt(name); flags.Changed(name) && value < 1 {
			return fmt.Errorf("--%s must be at least 1, not %d", name, value)
		}
	}
	return nil
}

// readInput reads a file, or standard input if it is called -. It returns a name for messages.
func readInput(cmd *cobra.Command, file string) (name string, data []byte, err error) {
	const limit = 16 << 20
	name, in := "<stdin>", cmd.InOrStdin()
	if file != "-" {
		f, err := os.Open(file)
		if err != nil {
			return "", nil, err
		}
		defer f.Close()
		name, in = file, f
	}
	// Nothing ends a read of a terminal, so Ctrl-C leaves it behind.
	type content struct {
		data []byte
		err  error
	}
	read := make(chan content, 1)
	go func() {
		data, err := io.ReadAll(io.LimitReader(in, limit+1))
		read <- content{data, err}
	}()
	select {
	case <-cmd.Context().Done():
		return "", nil, cmd.Context().Err()
	case c := <-read:
		if len(c.data) > limit {
			c.err = fmt.Errorf("%s is over %s, so it is not the text that was meant", name, session.Size(limit))
		}
		return name, c.data, c.err
	}
}

// interrupted words the error of a command that a signal ended.
func interrupted(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return session.Exit{Status: 128 + int(syscall.SIGINT),
			Err: errors.New("interrupted: what the server has begun goes on, and running this again makes use of it")}
	}
	return err
}
