package deploy

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
)

const composeFile = "deploy/compose/compose.yaml"

// service has the fields that are alike in the file and in what `docker-compose config` makes of it.
type service struct {
	Image               string
	Entrypoint, Command []string
	Environment         map[string]string
	Healthcheck         struct{ Test []string }
}

func (s service) container(name string) container {
	c := container{name: name, image: s.Image, entrypoint: s.Entrypoint, env: s.Environment}
	for _, arg := range s.Command {
		c.args = append(c.args, strings.ReplaceAll(arg, "$$", "$"))
	}
	if check := s.Healthcheck.Test; check != nil {
		c.probes = check[len(check)-1:]
	}
	return c
}

// stack is the output of `docker-compose config`.
type stack struct {
	Services map[string]struct {
		service
		Hostname, User string
		Privileged     bool
		DependsOn      map[string]struct{ Condition string } `json:"depends_on"`
		Ports          []struct{ Target int }
		Volumes        []struct {
			Source, Target string
			ReadOnly       bool `json:"read_only"`
		}
	}
}

// order has each service after those that it depends on.
func (s stack) order() (names []string) {
	var add func(name string)
	add = func(name string) {
		for other := range s.Services[name].DependsOn {
			add(other)
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.Services)) {
		add(name)
	}
	return names
}

// up is `docker compose up --wait`.
func (s stack) up(t *testing.T, e *engine) {
	for _, name := range s.order() {
		spec := s.Services[name]
		for other, need := range spec.DependsOn {
			if need.Condition != "service_started" {
				expect(t, "what "+name+" waits for", need.Condition, "service_completed_successfully")
				expect(t, "the status of "+other, e.podman("wait", other), "0")
			}
		}
		c := spec.container(name)
		c.options = []string{"--hostname=" + spec.Hostname, "--user=" + spec.User, fmt.Sprint("--privileged=", spec.Privileged)}
		for _, v := range spec.Volumes {
			c.options = append(c.options, e.volume(v.Source, v.Target, v.ReadOnly))
		}
		e.start(c)
	}
	for name, spec := range s.Services {
		e.awaitProbes(spec.container(name))
		if check := spec.Healthcheck.Test; check != nil {
			e.podman(append([]string{"exec", name}, check[1:]...)...)
		}
	}
}

func TestCompose(t *testing.T) {
	slow(t)
	var s stack
	decode(t, run(t, "docker-compose", "--file", composeFile, "config", "--format", "json"), &s)
	e := newEngine(t, s.order()...)
	s.up(t, e)
	c := newClient(t, fmt.Sprintf("http://%s:%d", e.addresses["gateway"], s.Services["gateway"].Ports[0].Target), e.podman("exec", "gateway", "aenv", "env", "--listen", "127.0.0.1:8080"))
	c.awaitNodes(t, 2)
	c.doMainJob(t)

	id, survives := c.witness(t)
	host := c.hostOfTheSandbox(t)
	c.aenv(t, "node", "drain", "--wait", host)
	survives()
	c.aenv(t, "node", "undrain", host)

	for _, name := range slices.Backward(s.order()) {
		if name == "etcd" || name == "s3" {
			e.podman("stop", name) // with the default grace, and whatever status
		} else {
			e.stop(name)
		}
	}
	s.up(t, e)
	await(t, func() error { _, err := try(command(c, aenv, "exec", id, "true")); return err })
	survives()
}

type node struct {
	Host, Status string
	Running      int
}

// awaitNodes waits until so many nodes are ready, and none is otherwise.
func (c client) awaitNodes(t *testing.T, count int) {
	t.Helper()
	await(t, func() error {
		var nodes []node
		decode(t, c.aenv(t, "node", "ls", "--json"), &nodes)
		if len(nodes) != count || slices.ContainsFunc(nodes, func(n node) bool { return n.Status != "ready" }) {
			return fmt.Errorf("the nodes are %+v", nodes)
		}
		return nil
	})
}

// hostOfTheSandbox is for a cluster that runs just one.
func (c client) hostOfTheSandbox(t *testing.T) (host string) {
	t.Helper()
	await(t, func() error {
		var nodes []node
		decode(t, c.aenv(t, "node", "ls", "--json"), &nodes)
		if nodes = slices.DeleteFunc(nodes, func(n node) bool { return n.Running == 0 }); len(nodes) != 1 || nodes[0].Running != 1 {
			return fmt.Errorf("the nodes with sandboxes are %+v", nodes)
		}
		host = nodes[0].Host
		return nil
	})
	return host
}
