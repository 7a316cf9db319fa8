package deploy

import (
	"strings"
	"testing"
)

func TestImage(t *testing.T) {
	slow(t)
	e := newEngine(t, "aenv")
	t.Log("the image has", e.podman("image", "inspect", "--format", "{{.Size}}", image), "bytes")

	for why, options := range map[string][]string{"with --privileged": nil, "is not a volume": {"--privileged"}} {
		e.start(container{name: "aenv", image: image, options: options})
		status := e.podman("wait", "aenv")
		if said, err := e.command("logs", "aenv").CombinedOutput(); err != nil || status == "0" || !strings.Contains(string(said), why) {
			t.Errorf("with %q: want a failure with %q, got status %s and %s (%v)", options, why, status, said, err)
		}
	}

	server := container{
		name: "aenv", image: image, probes: []string{"http://127.0.0.1:8000/ready"},
		options: []string{"--privileged", "--volume=/dev:/dev", e.volume("home", "/var/lib/aenv", false)},
		env:     map[string]string{"AENV_VMM": "qemu"}, // or a host with KVM would download Firecracker
	}
	e.start(server)
	e.awaitProbes(server)
	expect(t, "Firecrackers in the image", e.podman("exec", "aenv", "find", "/", "-xdev", "-name", "firecracker*", "-o", "-name", "jailer*"), "")
	t.Log(e.podman("exec", "aenv", "aenv", "doctor"))
	c := newClient(t, "http://"+e.addresses["aenv"]+":8000", e.podman("exec", "aenv", "aenv", "env"))
	c.doMainJob(t)

	_, survives := c.witness(t)
	e.stop("aenv")
	e.start(server)
	e.awaitProbes(server)
	survives()

	// A container that is killed loses only what was running.
	id, survives := c.witness(t)
	c.aenv(t, "pause", id)
	e.stop("aenv")
	e.start(server)
	e.awaitProbes(server)
	e.podman("kill", "aenv")
	e.podman("wait", "aenv")
	e.start(server)
	e.awaitProbes(server)
	c.aenv(t, "resume", id)
	survives()
}

func TestWorkflow(t *testing.T) {
	slow(t)
	run(t, "actionlint", ".github/workflows/release.yml")
}
