package deploy

import (
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"agentenv/cluster/etcdtest"
	"agentenv/internal/testenv"
)

func composeContainers(t *testing.T) (all []container) {
	var file struct{ Services map[string]service }
	decode(t, read(t, root, composeFile), &file)
	for name, s := range file.Services {
		all = append(all, s.container(name))
	}
	return all
}

// kubernetesContainers reads the base and the manual's overlay as far as it can with no Kustomize.
func kubernetesContainers(t *testing.T) (all []container) {
	data := map[string]map[string]string{"cluster": {}, "gateway": {}, "node": {}}
	for _, dir := range []string{filepath.Join(root, "deploy/kubernetes"), overlay(t)} {
		var k struct {
			ConfigMapGenerator []struct {
				Name     string
				Literals []string
			}
		}
		decode(t, read(t, dir, "kustomization.yaml"), &k)
		for _, config := range k.ConfigMapGenerator {
			for _, literal := range config.Literals {
				key, value, _ := strings.Cut(literal, "=")
				data[config.Name][key] = value
			}
		}
	}
	for _, name := range []string{"etcd", "gateway", "scheduler", "node"} {
		var workload struct {
			Spec struct{ Template struct{ Spec podSpec } }
		}
		decode(t, read(t, root, "deploy/kubernetes", name+".yaml"), &workload) // the first in its file
		pod := workload.Spec.Template.Spec
		all = append(all, pod.container(t, name, "127.0.0.1", data))
		if drain, err := time.ParseDuration(data["node"]["AENV_DRAIN_ON_STOP"]); name == "node" && (err != nil || drain.Seconds() >= float64(pod.TerminationGracePeriodSeconds)) {
			t.Errorf("a drain of %v (%v) leaves no time to pause within %d s", drain, err, pod.TerminationGracePeriodSeconds)
		}
	}
	return all
}

// TestManifestsFitTheCommands runs the gateway and the scheduler. A node takes too long, so it only reads its settings.
func TestManifestsFitTheCommands(t *testing.T) {
	dir := t.TempDir()
	secret := filepath.Join(dir, "secret")
	write(t, secret, strings.Repeat("s", 32))
	etcd, err := etcdtest.Start(dir)
	must(t, err)
	defer etcd.Kill()

	for kind, list := range map[string]func(*testing.T) []container{"compose": composeContainers, "kubernetes": kubernetesContainers} {
		t.Run(kind, func(t *testing.T) {
			var roles, probes []string
			for _, c := range list(t) {
				if c.image != image || c.entrypoint != nil {
					continue
				}
				roles = append(roles, c.args[0])
				help := run(t, aenv, c.args[0], "--help")
				env := []string{"AENV_HOME=" + dir}
				for key, value := range c.env {
					if name, ours := strings.CutPrefix(key, "AENV_"); ours && !strings.Contains(help, "  --"+strings.ToLower(strings.ReplaceAll(name, "_", "-"))+" ") {
						t.Errorf("%s has %s, which is no setting of aenv %s", c.name, key, c.args[0])
					}
					env = append(env, key+"="+strings.NewReplacer("http://etcd:2379", etcd.Endpoint, "/etc/aenv/secret", secret).Replace(value))
				}
				if len(c.probes) == 0 {
					t.Errorf("%s has no probe", c.name)
				}
				if c.args[0] == "serve" {
					checkNode(t, c, env)
				} else {
					background(t, command(env, aenv, c.args...))
					probes = append(probes, c.probes...)
					newClient(t, "", output(t, command(env, aenv, "env", "--listen", "127.0.0.1:8080")))
				}
			}
			slices.Sort(roles)
			expect(t, "the roles", strings.Join(slices.Compact(roles), " "), "gateway scheduler serve")
			for _, url := range probes {
				testenv.Eventually(t, func() error { return probe(url) })
			}
		})
	}
}

func checkNode(t *testing.T, c container, env []string) {
	listen := regexp.MustCompile(`AENV_LISTEN:-([^}]+)`).FindStringSubmatch(read(t, root, "deploy/docker/entrypoint.sh"))[1]
	exports := output(t, command(append([]string{"AENV_LISTEN=" + listen}, env...), aenv, append([]string{"env"}, c.args[1:]...)...))
	expect(t, "the repository of "+c.name, c.env["AENV_REPO"], "oss")
	var api struct{ Paths map[string]any }
	decode(t, read(t, root, "docs/openapi.yaml"), &api)
	for _, probe := range c.probes {
		u, err := url.Parse(probe)
		must(t, err)
		if !strings.Contains(exports, "E2B_API_URL=http://"+u.Host+"\n") || api.Paths[u.Path] == nil {
			t.Errorf("%s is probed at %s, which it does not serve", c.name, probe)
		}
	}
}
