package dockerfile

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

var plain = regexp.MustCompile(`^[\w@%+:,./-]+$`)

func quote(arg string) string {
	if plain.MatchString(arg) {
		return arg
	}
	return "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
}

// script has the server's bash do nothing but become argv.
func script(argv []string) string {
	words := []string{"exec"}
	for _, arg := range argv {
		words = append(words, quote(arg))
	}
	return strings.Join(words, " ")
}

func (s *stage) inShell(command string) []string { return slices.Concat(s.shell, []string{command}) }

func (s *stage) argv(c instructions.ShellDependantCmdLine) []string {
	if c.PrependShell && len(c.CmdLine) > 0 {
		return s.inShell(strings.Join(c.CmdLine, " "))
	}
	return c.CmdLine
}

func (s *stage) run(c *instructions.RunCommand) error {
	if err := s.checkRunFlags(c); err != nil {
		return err
	}
	switch {
	case len(c.CmdLine) == 0:
		return errors.New("RUN has no command")
	case len(c.Files) > 0:
		s.step("RUN", s.heredocScript(c.CmdLine[0], c.Files))
	default:
		s.step("RUN", script(s.argv(c.ShellDependantCmdLine)))
	}
	return nil
}

func (s *stage) checkRunFlags(c *instructions.RunCommand) error {
	if err := c.Expand(s.vars.guess); err != nil { // mounts are parsed only now
		return err
	}
	for _, mount := range instructions.GetMounts(c) {
		if mount.Type != instructions.MountTypeCache || mount.From != "" {
			return fmt.Errorf("RUN --mount=type=%s is not supported: of mounts, only a cache with no from= is", mount.Type)
		}
		s.plan.Warnings = append(s.plan.Warnings,
			fmt.Sprintf("%s: there are no cache mounts, so what goes to %s stays in the template", s.at.Place, mount.Target))
	}
	if instructions.GetNetwork(c) == instructions.NetworkNone {
		return errors.New("RUN --network=none is not supported")
	}
	if len(instructions.GetDevices(c)) > 0 {
		return errors.New("RUN --device is not supported")
	}
	return nil
}

// heredocScript runs a lone heredoc as a script, and otherwise leaves heredocs to the shell.
func (s *stage) heredocScript(line string, files []instructions.ShellInlineFile) string {
	if parser.MustParseHeredoc(line) == nil {
		for _, file := range files {
			line += "\n" + file.Data + file.Name
		}
		return script(s.inShell(line))
	}
	body := files[0].Data
	if files[0].Chomp {
		body = parser.ChompHeredocContent(body)
	}
	if !strings.HasPrefix(body, "#!") {
		return script(s.inShell(body))
	}
	return `f=/tmp/.heredoc.$$ && trap 'rm -f "$f"' EXIT && printf %s ` + quote(body) + ` >"$f" && chmod 755 "$f" && "$f"`
}

func (s *stage) setEntrypoint(c *instructions.EntrypointCommand) {
	s.entrypoint, s.startAt = s.argv(c.ShellDependantCmdLine), s.at
	if slices.Equal(s.entrypoint, []string{""}) { // a common way to write none
		s.entrypoint = nil
	}
	if !s.ownCmd { // an inherited CMD was meant for another program
		s.cmd = nil
	}
}

func (s *stage) startCommand() Command {
	if argv := slices.Concat(s.entrypoint, s.cmd); len(argv) > 0 {
		return Command{s.startAt, script(argv)}
	}
	return Command{}
}

func (s *stage) setHealthcheck(test []string) {
	switch test[0] {
	case "CMD":
		s.healthcheck = Command{s.at, script(test[1:])}
	case "CMD-SHELL":
		s.healthcheck = Command{s.at, script(s.inShell(test[1]))}
	default:
		s.healthcheck = Command{}
	}
}
