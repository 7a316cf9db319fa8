package process

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"connectrpc.com/connect"

	"agentenv/envd/api"
	"agentenv/envd/identity"
	"agentenv/envd/proto/processpb"
	"agentenv/envd/standin"
	"agentenv/envd/wire"
)

// shells are the commands that the tools drive stands in for.
var shells = []string{"/bin/bash", "/bin/sh", "bash", "sh"}

// spawn starts the process that req describes, as caller.
func (s *Service) spawn(req *processpb.StartRequest, caller *identity.Caller) (*process, error) {
	config := req.GetProcess()
	if config.GetCmd() == "" {
		return nil, wire.Errorf(connect.CodeInvalidArgument, "cmd is empty")
	}
	if err := identity.CheckEnv(config.Envs); err != nil {
		return nil, err
	}
	dir, err := workingDir(caller, config.GetCwd())
	if err != nil {
		return nil, err
	}
	env := map[string]string{"PATH": api.DefaultPath, "HOME": caller.Home, "USER": caller.Name, "LOGNAME": caller.Name}
	maps.Copy(env, s.identity.Env())
	maps.Copy(env, config.Envs)
	s.completePath(env)
	path, err := s.findProgram(config.Cmd, env)
	if err != nil {
		return nil, err
	}
	if standin.RestoresPath() {
		env[standin.PathVariable] = env["PATH"]
	}
	stdio, err := openStdio(req, &caller.User)
	if err != nil {
		return nil, wire.Classify(err)
	}
	child, err := s.enclosure.start(s.reaper, path, append([]string{config.Cmd}, config.Args...), &syscall.ProcAttr{
		Dir:   dir,
		Env:   envList(env),
		Files: []uintptr{stdio.theirs[0].Fd(), stdio.theirs[1].Fd(), stdio.theirs[2].Fd()},
		Sys: &syscall.SysProcAttr{
			Credential: &syscall.Credential{Uid: caller.UID, Gid: caller.GID, Groups: caller.Groups},
			// In a session of its own, a command's `kill 0` reaches no other.
			Setsid:  true,
			Setctty: stdio.terminal != nil,
		},
	})
	if err != nil {
		stdio.abandon()
		code := connect.CodeInvalidArgument
		if errors.Is(err, syscall.EAGAIN) || errors.Is(err, syscall.ENOMEM) {
			code = connect.CodeResourceExhausted
		}
		return nil, wire.Errorf(code, "start %s in %s as %s: %w", config.Cmd, dir, caller.Name, err)
	}
	stdio.started()
	return newProcess(&processpb.ProcessInfo{Config: config, Pid: uint32(child.pid), Tag: req.Tag}, child, stdio, s.backlogs.open()), nil
}

func workingDir(caller *identity.Caller, cwd string) (string, error) {
	dir, err := caller.Resolve(cwd)
	if err != nil {
		return "", err
	}
	switch info, err := os.Stat(dir); {
	case err == nil && info.IsDir():
		return dir, nil
	case cwd == "" && caller.Workdir == "":
		return "/", nil // as login does for a user with no home
	case errors.Is(err, fs.ErrNotExist):
		return "", wire.Errorf(connect.CodeInvalidArgument, "cwd '%s' does not exist", dir)
	case err != nil:
		return "", wire.Errorf(connect.CodeInvalidArgument, "cwd: %w", err)
	}
	return "", wire.Errorf(connect.CodeInvalidArgument, "cwd '%s' is not a directory", dir)
}

// findProgram looks cmd up in the PATH of env. If it is a shell that the image
// lacks, the tools drive supplies it, and its other programs join that PATH.
func (s *Service) findProgram(cmd string, env map[string]string) (string, error) {
	path, found := cmd, standin.IsProgram(cmd)
	if !strings.Contains(cmd, "/") {
		path, found = standin.Search(filepath.SplitList(env["PATH"]), cmd)
	}
	if !found && slices.Contains(shells, cmd) {
		if path, found := standin.Search(s.toolsPath, filepath.Base(cmd)); found {
			s.addTools(env)
			return path, nil
		}
	}
	if path == "" {
		return "", wire.Errorf(connect.CodeInvalidArgument, "%s is not in PATH", cmd)
	}
	return path, nil // if it cannot be run, exec says why
}

// completePath gives busybox's commands to an image that has none of its own.
// One that has some gets no more: a script that looks for wget before it
// installs it must not find busybox's.
func (s *Service) completePath(env map[string]string) {
	if _, ok := standin.Search(filepath.SplitList("/bin:/usr/bin:"+env["PATH"]), "cat"); !ok {
		s.addTools(env)
	}
}

func (s *Service) addTools(env map[string]string) {
	if tools := ":" + strings.Join(s.toolsPath, ":"); !strings.HasSuffix(env["PATH"], tools) {
		env["PATH"] += tools
	}
}

func envList(env map[string]string) []string {
	list := make([]string, 0, len(env))
	for name, value := range env {
		list = append(list, name+"="+value)
	}
	slices.Sort(list)
	return list
}
