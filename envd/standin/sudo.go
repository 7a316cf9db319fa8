package standin

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"agentenv/envd/api"
	"agentenv/envd/identity"
)

// SudoersDir holds the rules that sudo reads besides its own file.
const SudoersDir = "/etc/sudoers.d"

// SudoersRule lets user run anything with no password. It is the only rule that Sudo knows.
func SudoersRule(user string) string { return user + " ALL=(ALL:ALL) NOPASSWD: ALL\n" }

// sudoCall is a command line of sudo.
type sudoCall struct {
	user, group                     string
	keepEnv, login, shell, validate bool
	env, command                    []string
}

// Sudo becomes the command in args, in a process that is setuid root. It returns
// only if that fails or there is nothing to run.
func Sudo(args []string) error {
	call, err := parseSudo(args)
	if err != nil {
		return err
	}
	accounts, err := identity.ReadAccounts("/etc")
	if err != nil {
		return err
	}
	caller := accounts.UserName(uint32(os.Getuid()))
	if os.Getuid() != 0 && !hasRule(caller) {
		return fmt.Errorf("%s has no rule in %s", caller, SudoersDir)
	}
	spec := strings.TrimSuffix(call.user+":"+call.group, ":")
	target, ok := accounts.Find(strings.ReplaceAll(spec, "#", ""))
	switch {
	case !ok:
		return fmt.Errorf("unknown user or group %s", spec)
	case call.validate && len(call.command) == 0:
		return nil
	}
	env := call.environment(caller, &target)
	if err := become(&target); err != nil {
		return err
	}
	return call.exec(&target, env)
}

// hasRule skips the files that sudo skips.
func hasRule(user string) bool {
	entries, _ := os.ReadDir(SudoersDir) // with no directory there is no rule
	return slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		name := entry.Name()
		rules, _ := os.ReadFile(filepath.Join(SudoersDir, name))
		return !strings.Contains(name, ".") && !strings.HasSuffix(name, "~") && strings.Contains("\n"+string(rules), "\n"+SudoersRule(user))
	})
}

var longOptions = map[string]string{
	"--user": "-u", "--group": "-g", "--preserve-env": "-E", "--login": "-i", "--shell": "-s",
	"--validate": "-v", "--set-home": "-H", "--non-interactive": "-n", "--stdin": "-S",
}

func parseSudo(args []string) (*sudoCall, error) {
	call := &sudoCall{user: "root"}
	for len(args) > 0 && strings.HasPrefix(args[0], "-") {
		option := args[0]
		if args = args[1:]; option == "--" {
			break
		}
		if long, value, _ := strings.Cut(option, "="); long == "--preserve-env" {
			option = "-E"
		} else if short, ok := longOptions[long]; ok {
			option = short + value
		}
		var err error
		if args, err = call.takeOption(option, args); err != nil {
			return nil, err
		}
	}
	for len(args) > 0 && strings.Index(args[0], "=") > 0 && args[0][0] != '/' {
		call.env, args = append(call.env, args[0]), args[1:]
	}
	if call.command = args; len(args) == 0 && !call.login && !call.shell && !call.validate {
		return nil, errors.New("usage: sudo [-EHins] [-u user] [-g group] [NAME=value] command")
	}
	return call, nil
}

// takeOption reads a group of short options, and returns the arguments that it did not use.
func (c *sudoCall) takeOption(option string, args []string) ([]string, error) {
	switches := map[rune]*bool{'E': &c.keepEnv, 'i': &c.login, 's': &c.shell, 'v': &c.validate, 'k': &c.validate}
	values := map[rune]*string{'u': &c.user, 'g': &c.group}
	for i, letter := range option[1:] {
		switch rest := option[i+2:]; {
		case switches[letter] != nil:
			*switches[letter] = true
		case values[letter] != nil && rest != "":
			*values[letter] = rest
			return args, nil
		case values[letter] != nil && len(args) > 0:
			*values[letter] = args[0]
			return args[1:], nil
		case !strings.ContainsRune("HnS", letter): // these ask for what happens anyway
			return nil, fmt.Errorf("this stand-in cannot do '%s': install sudo", option)
		}
	}
	return args, nil
}

func become(user *identity.User) error {
	var groups []int
	for _, gid := range user.Groups {
		groups = append(groups, int(gid))
	}
	if err := cmp.Or(syscall.Setgroups(groups), syscall.Setgid(int(user.GID)), syscall.Setuid(int(user.UID))); err != nil {
		return fmt.Errorf("become %s: %w", user.Name, err)
	}
	return nil
}

// environment is what Debian's sudo gives, but the caller's PATH follows the
// standard one, since an image may have its only commands there.
func (c *sudoCall) environment(caller string, target *identity.User) map[string]string {
	env := map[string]string{}
	set := func(pairs []string, keep func(name string) bool) {
		for _, pair := range pairs {
			if name, value, _ := strings.Cut(pair, "="); keep(name) {
				env[name] = value
			}
		}
	}
	set(os.Environ(), func(name string) bool {
		return c.keepEnv || strings.HasPrefix(name, "LC_") || slices.Contains([]string{"TERM", "LANG", "LANGUAGE", "TZ", "DISPLAY"}, name)
	})
	dirs := filepath.SplitList(api.DefaultPath)
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if filepath.IsAbs(dir) && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	env["PATH"] = strings.Join(dirs, ":")
	env["HOME"], env["USER"], env["LOGNAME"], env["SHELL"] = target.Home, target.Name, target.Name, "/bin/bash"
	env["SUDO_USER"], env["SUDO_UID"], env["SUDO_GID"] = caller, strconv.Itoa(os.Getuid()), strconv.Itoa(os.Getgid())
	set(c.env, func(string) bool { return true })
	return env
}

func (c *sudoCall) exec(target *identity.User, env map[string]string) error {
	argv := c.command
	if c.login || c.shell {
		argv = []string{"/bin/bash"}
		if c.login {
			argv = append(argv, "-l")
			_ = os.Chdir(target.Home) // sudo carries on without one
		}
		if len(c.command) > 0 {
			argv = append(append(argv, "-c", `"$@"`, "bash"), c.command...)
		}
	}
	program, found := argv[0], true
	if !strings.Contains(program, "/") {
		program, found = Search(filepath.SplitList(env["PATH"]), program)
	}
	if !found {
		return fmt.Errorf("%s: command not found", argv[0])
	}
	var pairs []string
	for name, value := range env {
		pairs = append(pairs, name+"="+value)
	}
	err := syscall.Exec(program, argv, pairs)
	if errors.Is(err, syscall.ENOEXEC) { // a script with no #! line
		err = syscall.Exec("/bin/sh", append([]string{"sh", program}, argv[1:]...), pairs)
	}
	return fmt.Errorf("%s: %w", argv[0], err)
}
