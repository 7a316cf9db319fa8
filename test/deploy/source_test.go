package deploy

import (
	"debug/buildinfo"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"agentenv/internal/testenv"
)

// dist builds archives in a new directory.
func dist(t *testing.T, version string, env ...string) string {
	dir := t.TempDir()
	output(t, command(append(env, "VERSION="+version, "GOPROXY=off"), "scripts/dist.sh", dir))
	return dir
}

func unpack(t *testing.T, dir, name string) string {
	into := t.TempDir()
	run(t, "tar", "-xzf", filepath.Join(dir, name+".tar.gz"), "-C", into)
	return filepath.Join(into, name)
}

// newHome returns the settings of a server that has only the guest's files, which take a mirror to make.
func newHome(t *testing.T) []string {
	home := scratch(t)
	run(t, "cp", "-al", testenv.GuestDir(t), filepath.Join(home, "guest"))
	return []string{"AENV_HOME=" + home, "AENV_VMM=qemu", "AENV_DISK=fuse", "AENV_POOL_WARM=0"}
}

// serve runs a server on the default port, and asks program for its key.
func serve(t *testing.T, server *exec.Cmd, program string) client {
	const url = "http://127.0.0.1:8000"
	awaitServer(t, background(t, server), func() error { return probe(url + "/ready") })
	return newClient(t, url, output(t, command(server.Env, program, "env")))
}

func TestArchives(t *testing.T) {
	slow(t)
	dir := dist(t, "v1.2.3")
	check := command(nil, "sha256sum", "--check", "--strict", "SHA256SUMS")
	check.Dir = dir
	expect(t, "archives that match their sums", strings.Count(output(t, check), ": OK"), 5)

	for _, name := range []string{"server linux amd64", "cli linux amd64", "cli linux arm64", "cli darwin amd64", "cli darwin arm64"} {
		parts := strings.Fields(name)
		top := unpack(t, dir, strings.Join([]string{"aenv", parts[0], "v1.2.3", parts[1], parts[2]}, "-"))
		programs, err := filepath.Glob(filepath.Join(top, "bin/*"))
		must(t, err)
		expect(t, "the programs of "+name, len(programs), map[string]int{"server": 2, "cli": 1}[parts[0]])
		for _, program := range programs {
			info, err := buildinfo.ReadFile(program)
			must(t, err)
			for _, want := range []string{"GOOS=" + parts[1], "GOARCH=" + parts[2], "CGO_ENABLED=0"} {
				if !slices.Contains(strings.Fields(info.String()), want) {
					t.Errorf("%s was not built with %s", program, want)
				}
			}
			for _, module := range info.Deps {
				if _, err := os.Stat(filepath.Join(top, "licenses", module.Path)); err != nil {
					t.Errorf("%s has no licence for %s", name, module.Path)
				}
			}
		}
	}

	program, settings := filepath.Join(unpack(t, dir, "aenv-server-v1.2.3-linux-amd64"), "bin/aenv"), newHome(t)
	if said := run(t, program, "version"); !strings.Contains(said, "v1.2.3 ") {
		t.Errorf("the version is %q", said)
	}
	output(t, command(settings, program, "setup"))
	server := command(settings, program, "serve")
	server.Dir = "/"
	c := serve(t, server, program)
	c.doMainJob(t)
	cli := filepath.Join(unpack(t, dir, "aenv-cli-v1.2.3-linux-amd64"), "bin/aenv")
	id := output(t, command(c, cli, "start", "-d"))
	expect(t, "a command's output", output(t, command(c, cli, "exec", id, "whoami")), "user")
}

// TestClone has what is committed, and not what is only in the checkout.
func TestClone(t *testing.T) {
	slow(t)
	clone := filepath.Join(t.TempDir(), "a clone")
	run(t, "git", "-c", "safe.directory=*", "clone", "--quiet", "file://"+root, clone)
	server := command(append(newHome(t), "GOPROXY=off"), "make", "-C", clone, "run")
	serve(t, server, filepath.Join(clone, "bin/aenv")).doMainJob(t)
}
