package client

import (
	"errors"
	"maps"
	"os"

	"github.com/spf13/cobra"

	"agentenv/cli/internal/session"
	"agentenv/internal/e2b"
)

// notRun is the status when the failure is aenv's and not the command's, as with env and timeout.
const notRun = 125

// process is what to run in a sandbox, and how.
type process struct {
	argv          []string
	user, workdir string
	env           pairs
	stdin, tty    bool
}

func (p *process) define(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&p.user, "user", "u", "", "run as this `user` (default the template's)")
	cmd.Flags().StringVarP(&p.workdir, "workdir", "w", "", "start in this `directory` (default the template's)")
	p.env = envFlag(cmd)
}

func connectCommand() *cobra.Command {
	var p process
	cmd := &cobra.Command{
		Use:     "connect SANDBOX",
		Aliases: []string{"cn"},
		Short:   "Open a shell in a sandbox",
		Long: "Open a shell in a sandbox, which is resumed if it is paused and does not expire meanwhile.\n" +
			"To leave a shell that is stuck, type Enter, ~ and a full stop.",
		Args:              takes(1, 1),
		ValidArgsFunction: completeFirst(sandboxes(awake)),
		RunE:              passingStatus(func(c caller, args []string) error { return c.shell(args[0], p) }),
	}
	p.define(cmd)
	return cmd
}

// shell reads its commands from a pipe if there is no terminal.
func (c caller) shell(id string, p process) error {
	p.argv, p.stdin, p.tty = []string{"/bin/bash", "-l"}, true, terminalOf(c.cmd.InOrStdin()) != nil
	return c.run(id, p)
}

func execCommand() *cobra.Command {
	var p process
	cmd := &cobra.Command{
		Use:   "exec SANDBOX COMMAND [ARG...]",
		Short: "Run a command in a sandbox",
		Long: "Run a command in a sandbox, which is resumed if it is paused and does not expire meanwhile.\n\n" +
			"A COMMAND with no ARG is a line for bash. Otherwise each word arrives as it is.\n" +
			"The exit status is the command's, or 125 if aenv failed. Signals are passed on, and a second one kills.",
		Example:           "  aenv exec $id ls -l /tmp\n  aenv exec $id 'make 2>&1 | tail'\n  aenv exec -u root $id tee /etc/motd <motd",
		Args:              takes(2, -1),
		ValidArgsFunction: completeFirst(sandboxes(awake)),
	}
	p.define(cmd)
	flags := cmd.Flags()
	flags.BoolVarP(&p.tty, "tty", "t", false, "give it a terminal (default if nothing is redirected)")
	flags.BoolVarP(&p.stdin, "stdin", "i", false, "pass standard input on (default unless that is a terminal and there is no --tty)")
	flags.SetInterspersed(false) // the command's flags are its own
	run := passingStatus(func(c caller, args []string) error {
		if !flags.Changed("tty") {
			p.tty = inForeground(cmd.InOrStdin()) && session.IsTerminal(cmd.OutOrStdout()) && session.IsTerminal(cmd.ErrOrStderr())
		}
		if !flags.Changed("stdin") {
			p.stdin = p.tty || terminalOf(cmd.InOrStdin()) == nil
		}
		p.argv = commandLine(flags.Args())
		return c.run(args[0], p)
	})
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		// Flags, and --, may also stand between the sandbox and the command.
		if err := flags.Parse(args[1:]); err != nil {
			return err
		}
		if help, _ := flags.GetBool("help"); help {
			return cmd.Help()
		}
		if err := takes(1, -1)(cmd, flags.Args()); err != nil {
			return err
		}
		return run(cmd, args)
	}
	return cmd
}

// commandLine goes through bash even for separate words, which gives a missing
// program the usual message and status. A login shell might replace the image's PATH.
func commandLine(words []string) []string {
	if len(words) == 1 {
		return []string{"/bin/bash", "-c", "--", words[0]}
	}
	return append([]string{"/bin/bash", "-c", `exec -- "$@"`, "bash"}, words...)
}

// passingStatus is calling, for a command whose exit status is the guest's.
func passingStatus(run func(caller, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		err := calling(run)(cmd, args)
		if err == nil || errors.As(err, new(session.Exit)) {
			return err
		}
		return session.Exit{Status: notRun, Err: err}
	}
}

func (p process) program(size e2b.Size) e2b.Program {
	program := e2b.Program{Argv: p.argv, Dir: p.workdir, Stdin: p.stdin, Env: map[string]string{}}
	if p.tty {
		program.Terminal = &size
		// An image is unlikely to know this terminal's own name, and most can pass for this one.
		program.Env["TERM"] = "xterm-256color"
		if os.Getenv("TERM") == "dumb" {
			program.Env["TERM"] = "dumb"
		}
	}
	maps.Copy(program.Env, p.env)
	return program
}
