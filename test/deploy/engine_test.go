package deploy

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const (
	image     = "localhost/aenv"
	baseImage = "localhost/debian"
)

// container is what `docker run`, a Compose service or a pod asks for.
type container struct {
	name, image      string
	entrypoint, args []string
	env              map[string]string
	// options are those of `docker run`.
	options []string
	// probes are URLs on its own loopback.
	probes []string
}

// engine builds the image with buildah, and runs containers with podman. Each has a
// network namespace on one bridge, and can reach the others by name.
type engine struct {
	t       *testing.T
	storage []string
	dir     string
	// cgroup is a new one beside or below this process's. runc sets limits on what it is given, and then removes it.
	cgroup    string
	addresses map[string]string
}

func newEngine(t *testing.T, hosts ...string) *engine {
	must(t, unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=755"))
	t.Cleanup(func() { must(t, unix.Unmount("/run", unix.MNT_DETACH)) })
	e := &engine{t: t, dir: scratch(t), addresses: map[string]string{}, storage: []string{
		"--root", filepath.Join(prepared(t, "."), "containers"), "--runroot", "/run/containers", "--storage-driver", "overlay",
	}}
	e.cgroup = "aenv-deploy-" + filepath.Base(e.dir)
	t.Cleanup(func() {
		run(t, "find", "/sys/fs/cgroup", "-ignore_readdir_race", "-type", "d", "-name", e.cgroup, "-delete")
	})
	e.build()
	run(t, "sh", "-ec", "ip link add stack up type bridge; ip address add 172.30.0.1/24 dev stack")
	t.Cleanup(func() { run(t, "ip", "link", "delete", "stack") })
	for i, name := range hosts {
		e.addresses[name] = fmt.Sprint("172.30.0.", i+2)
	}
	t.Cleanup(func() {
		for name := range strings.FieldsSeq(e.podman("ps", "--all", "--format", "{{.Names}}")) {
			if t.Failed() {
				log, _ := e.command("logs", "--tail", "40", name).CombinedOutput() // which says what went wrong
				t.Logf("%s said:\n%s", name, log)
			}
		}
		for _, name := range slices.Backward(hosts) {
			e.podman("rm", "--force", "--ignore", "--time", "60", name)
		}
	})
	return e
}

// build keeps its layers for the next run, so it takes minutes only when the programs have changed.
func (e *engine) build() {
	t := e.t
	buildah := func(args ...string) *exec.Cmd { return command(nil, "buildah", slices.Concat(e.storage, args)...) }
	if _, err := try(buildah("inspect", "--type", "image", baseImage)); err != nil {
		working := output(t, buildah("from", "scratch"))
		output(t, buildah("add", working, prepared(t, "base.tar"), "/"))
		output(t, buildah("config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", working))
		output(t, buildah("commit", "--rm", working, baseImage))
	}
	// A proxy is asked for whole URLs, whose paths are those of the mirror's files.
	const proxy = "127.0.0.1:3142"
	l, err := net.Listen("tcp", proxy)
	must(t, err)
	mirror := &http.Server{Handler: http.FileServer(http.Dir(prepared(t, "mirror")))}
	go func() { _ = mirror.Serve(l) }() // until it is closed
	defer mirror.Close()
	// The guest's stage is given a name, or it would be pruned.
	for _, stage := range [][]string{{"--target", "guest", "-t", image + "-guest"}, {"-t", image}} {
		build := buildah(slices.Concat([]string{
			"build", "--layers", "--pull-never", "--network", "host", "--runtime", "runc", "--cgroup-manager", "cgroupfs",
			"--cgroup-parent", e.cgroup + "-build", "--build-arg", "BASE=" + baseImage, "-f", "deploy/docker/Dockerfile",
		}, stage, []string{"."})...)
		build.Env = append(build.Env, "http_proxy=http://"+proxy)
		output(t, build)
	}
	e.podman("rm", "--all", "--force", "--time", "0") // those of a run that was cut short
	e.podman("image", "prune", "--force")
}

func (e *engine) command(args ...string) *exec.Cmd {
	options := []string{"--runtime", "runc", "--cgroup-manager", "cgroupfs", "--events-backend", "none"}
	return command(nil, "podman", slices.Concat(e.storage, options, args)...)
}

func (e *engine) podman(args ...string) string {
	e.t.Helper()
	return output(e.t, e.command(args...))
}

// volume is the option that mounts a directory, which lasts as long as the test.
func (e *engine) volume(name, target string, readOnly bool) string {
	dir := filepath.Join(e.dir, name)
	run(e.t, "mkdir", "-p", dir)
	return fmt.Sprintf("--volume=%s:%s:%s", dir, target, map[bool]string{true: "ro", false: "rw"}[readOnly])
}

// start replaces any container of that name with a new one, on a new network namespace.
func (e *engine) start(c container) {
	t := e.t
	t.Helper()
	e.podman("rm", "--ignore", c.name)
	port := fmt.Sprint("port", slices.Index(slices.Sorted(maps.Keys(e.addresses)), c.name))
	output(t, command([]string{"name=" + c.name, "port=" + port, "address=" + e.addresses[c.name]}, "sh", "-ec", `
		ip link delete $port || true; ip netns delete $name || true
		ip netns add $name
		ip link add $port up master stack type veth peer eth0 netns $name
		ip -n $name address add $address/24 dev eth0
		ip -n $name link set eth0 up; ip -n $name link set lo up`))
	t.Cleanup(func() { _, _ = try(command(nil, "ip", "netns", "delete", c.name)) }) // it may have been started twice

	args := []string{
		"run", "--detach", "--name", c.name, "--pull", "never", "--log-driver", "k8s-file", "--network", "ns:/run/netns/" + c.name, "--dns", "none",
		"--pids-limit", "-1", "--cgroups", "no-conmon", "--cgroup-parent", e.cgroup,
	}
	// Podman's own may be more than this process can give.
	for name, resource := range map[string]int{"nofile": unix.RLIMIT_NOFILE, "nproc": unix.RLIMIT_NPROC} {
		var limit unix.Rlimit
		must(t, unix.Getrlimit(resource, &limit))
		args = append(args, fmt.Sprintf("--ulimit=%s=%d", name, min(limit.Max, 1<<15)))
	}
	for name, address := range e.addresses {
		args = append(args, "--add-host", name+":"+address)
	}
	for key, value := range c.env {
		args = append(args, "--env", key+"="+value)
	}
	if c.entrypoint != nil {
		entrypoint, err := json.Marshal(c.entrypoint)
		must(t, err)
		args = append(args, "--entrypoint", string(entrypoint))
	}
	// Others' images cannot be pulled, so the base stands in for them, with this machine's copy of their program.
	if c.image != image {
		program, err := exec.LookPath(filepath.Base(c.entrypoint[0]))
		must(t, err)
		args, c.image = append(args, "--volume", program+":"+c.entrypoint[0]+":ro"), baseImage
	}
	e.podman(slices.Concat(args, c.options, []string{c.image}, c.args)...)
}

// awaitProbes fails at once if the container exits.
func (e *engine) awaitProbes(c container) {
	e.t.Helper()
	for _, url := range c.probes {
		await(e.t, func() error {
			expect(e.t, "the state of "+c.name, e.podman("inspect", "--format", "{{.State.Status}}", c.name), "running")
			return probe(strings.Replace(url, "127.0.0.1", e.addresses[c.name], 1))
		})
	}
}

// stop is as `docker stop` and the kubelet do it, and the container must end well.
func (e *engine) stop(name string) {
	e.t.Helper()
	e.podman("stop", "--time", "600", name)
	expect(e.t, "the status of "+name, e.podman("wait", name), "0")
}
