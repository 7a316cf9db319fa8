package deploy

import (
	"cmp"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"agentenv/cluster/etcdtest"
	"agentenv/internal/testenv"
)

type (
	reference struct{ Name string }
	httpProbe struct{ HTTPGet struct{ Path, Port string } }

	podSpec struct {
		TerminationGracePeriodSeconds int
		SecurityContext               struct{ RunAsUser, RunAsGroup int }
		Volumes                       []struct {
			Name     string
			HostPath struct{ Path string }
			Secret   struct{ SecretName string }
		}
		Containers []struct {
			Image         string
			Command, Args []string
			EnvFrom       []struct{ ConfigMapRef, SecretRef reference }
			Env           []struct {
				Name      string
				ValueFrom struct{ FieldRef struct{ FieldPath string } }
			}
			Ports []struct {
				Name          string
				ContainerPort int
			}
			StartupProbe, LivenessProbe, ReadinessProbe *httpProbe
			SecurityContext                             struct{ Privileged, ReadOnlyRootFilesystem bool }
			VolumeMounts                                []struct {
				Name, MountPath string
				ReadOnly        bool
			}
		}
	}
)

// container takes the data of config maps and secrets by their names.
func (p podSpec) container(t *testing.T, name, address string, data map[string]map[string]string) container {
	expect(t, "the containers of "+name, len(p.Containers), 1)
	spec := p.Containers[0]
	c := container{name: name, image: spec.Image, entrypoint: spec.Command, args: spec.Args, env: map[string]string{}}
	for _, from := range spec.EnvFrom {
		maps.Copy(c.env, data[from.ConfigMapRef.Name+from.SecretRef.Name])
	}
	for _, v := range spec.Env {
		expect(t, "the source of "+v.Name, v.ValueFrom.FieldRef.FieldPath, "status.podIP")
		c.env[v.Name] = address
	}
	ports := map[string]int{}
	for _, port := range spec.Ports {
		ports[port.Name] = port.ContainerPort
	}
	for _, probe := range []*httpProbe{spec.StartupProbe, spec.LivenessProbe, spec.ReadinessProbe} {
		if probe != nil {
			c.probes = append(c.probes, fmt.Sprintf("http://127.0.0.1:%d%s", ports[probe.HTTPGet.Port], probe.HTTPGet.Path))
		}
	}
	return c
}

// controlPlane is a real API server and its controllers. There is no kubelet.
type controlPlane struct {
	t      *testing.T
	config string
}

func newControlPlane(t *testing.T) controlPlane {
	dir := t.TempDir()
	etcd, err := etcdtest.Start(dir)
	must(t, err)
	t.Cleanup(etcd.Kill)
	file := func(name, text string) string {
		write(t, filepath.Join(dir, name), text)
		return filepath.Join(dir, name)
	}
	cert := testenv.NewCertificate(t, 24*time.Hour, "localhost")
	key, signer := file("key", string(cert.Key)), file("signer", run(t, "openssl", "genrsa", "2048"))
	k := controlPlane{t, file("config", `{apiVersion: v1, kind: Config, current-context: test,
  clusters: [{name: test, cluster: {server: "https://localhost:6443", certificate-authority: "`+file("ca", string(cert.CA))+`"}}],
  users: [{name: test, user: {token: test}}], contexts: [{name: test, context: {cluster: test, user: test, namespace: aenv}}]}`)}
	exited := background(t, command(nil, "kube-apiserver", "--etcd-servers", etcd.Endpoint, "--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1",
		"--endpoint-reconciler-type", "none", "--tls-cert-file", file("cert", string(cert.Cert)), "--tls-private-key-file", key,
		"--token-auth-file", file("tokens", "test,test,test,system:masters\n"), "--authorization-mode", "RBAC", "--allow-privileged",
		"--service-account-issuer", "https://localhost", "--service-account-key-file", signer, "--service-account-signing-key-file", signer,
		"--service-cluster-ip-range", "10.96.0.0/24"))
	awaitServer(t, exited, func() error { _, err := try(k.command("get", "--raw", "/readyz")); return err })
	background(t, command(nil, "kube-controller-manager", "--kubeconfig", k.config, "--leader-elect=false", "--secure-port=0",
		"--controllers", "serviceaccount,deployment,replicaset,daemonset,statefulset,disruption,endpointslice"))
	return k
}

func (k controlPlane) command(args ...string) *exec.Cmd {
	return command([]string{"KUBECONFIG=" + k.config, "HOME=" + filepath.Dir(k.config)}, "kubectl", args...)
}

func (k controlPlane) kubectl(args ...string) string {
	k.t.Helper()
	return output(k.t, k.command(args...))
}

func (k controlPlane) send(body string, args ...string) error {
	cmd := k.command(append(args, "-f", "-")...)
	cmd.Stdin = strings.NewReader(body)
	_, err := try(cmd)
	return err
}

func (k controlPlane) awaitOutput(want string, args ...string) {
	k.t.Helper()
	await(k.t, func() error {
		if got := k.kubectl(args...); got != want {
			return fmt.Errorf("kubectl %q: got %q, want %q", args, got, want)
		}
		return nil
	})
}

// overlay is the one in the manual, with this test's image and store.
func overlay(t *testing.T) string {
	block := regexp.MustCompile("(?s)```yaml\n(# deploy/mine/kustomization.yaml.*?)```").FindStringSubmatch(read(t, root, "docs/deployment.md"))
	if block == nil {
		t.Fatal("docs/deployment.md has no overlay")
	}
	dir := t.TempDir()
	run(t, "cp", "-r", "deploy/kubernetes", dir)
	write(t, filepath.Join(dir, "mine/kustomization.yaml"),
		strings.NewReplacer("ghcr.io/OWNER/REPOSITORY, newTag: v1.2.3", image, "https://s3.example.com", "http://s3:8333").Replace(block[1]))
	return filepath.Join(dir, "mine")
}

type pod struct {
	Metadata struct {
		Name   string
		Labels map[string]string
	}
	Spec podSpec
}

func (p pod) component() string { return p.Metadata.Labels["app.kubernetes.io/component"] }

func TestKubernetes(t *testing.T) {
	slow(t)
	var pods struct{ Items []pod }
	data := map[string]map[string]string{}
	applied := t.Run("API server", func(t *testing.T) {
		k := newControlPlane(t)
		for name, labels := range map[string]string{"one": `aenv/node: "true"`, "two": `aenv/node: "true"`, "other": ""} {
			must(t, k.send(fmt.Sprintf("apiVersion: v1\nkind: Node\nmetadata: {name: %s, labels: {%s}}", name, labels), "create"))
			k.kubectl("taint", "node", name, "node.kubernetes.io/not-ready-")
		}
		k.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", overlay(t))
		k.awaitOutput("etcd gateway gateway node node scheduler scheduler", "get", "pods", "-o", `jsonpath={.items[*].metadata.labels.app\.kubernetes\.io/component}`)
		decode(t, k.kubectl("get", "pods", "-o", "json"), &pods)
		var configs struct {
			Items []struct {
				Metadata reference
				Data     map[string]string
			}
		}
		decode(t, k.kubectl("get", "configmaps", "-o", "json"), &configs)
		for _, c := range configs.Items {
			data[c.Metadata.Name] = c.Data
		}
		checkServicesAndBudgets(t, k, pods.Items)
	})
	if applied {
		t.Run("pods", func(t *testing.T) { runPods(t, pods.Items, data) })
	}
}

// checkServicesAndBudgets says, for the kubelet, that each pod is ready.
func checkServicesAndBudgets(t *testing.T, k controlPlane, pods []pod) {
	names := map[string][]string{}
	for i, p := range pods {
		names[p.component()] = append(names[p.component()], p.Metadata.Name)
		k.kubectl("patch", "pod", p.Metadata.Name, "--subresource=status", "-p",
			fmt.Sprintf(`{"status": {"phase": "Running", "podIP": "10.1.0.%d", "conditions": [{"type": "Ready", "status": "True"}]}}`, i+1))
		machine := cmp.Or(k.kubectl("get", "pod", p.Metadata.Name, "-o", "jsonpath={..matchFields[0].values[0]}"), "other") // a DaemonSet's pod names its own
		must(t, k.send(fmt.Sprintf("apiVersion: v1\nkind: Binding\nmetadata: {name: %s}\ntarget: {name: %s}", p.Metadata.Name, machine), "create"))
	}
	for name, want := range map[string]string{"gateway": "8080 true true", "etcd": "2379 true"} {
		k.awaitOutput(want, "get", "endpointslices", "-l", "kubernetes.io/service-name="+name, "-o", "jsonpath={.items[*].ports[*].port} {.items[*].endpoints[*].conditions.ready}")
	}
	k.awaitOutput("1 1 1", "get", "poddisruptionbudgets", "-o", "jsonpath={.items[*].status.disruptionsAllowed}")
	evict := func(name string) error {
		return k.send(`{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "`+name+`"}}`, "create", "--raw", "/api/v1/namespaces/aenv/pods/"+name+"/eviction")
	}
	for _, component := range []string{"gateway", "scheduler", "node"} {
		must(t, evict(names[component][0]))
		if err := evict(names[component][1]); err == nil || !strings.Contains(err.Error(), "disruption budget") {
			t.Errorf("the eviction of the last %s gave %v", component, err)
		}
	}
}

// runPods does the kubelet's work, for the pods as the API server had them. The store is the Compose stack's.
func runPods(t *testing.T, pods []pod, data map[string]map[string]string) {
	hosts := []string{"s3", "init"}
	for _, p := range pods {
		if name := p.component(); slices.Contains(hosts, name) {
			hosts = append(hosts, name+"-2")
		} else {
			hosts = append(hosts, name)
		}
	}
	e := newEngine(t, hosts...)
	var compose struct{ Services map[string]service }
	decode(t, read(t, root, composeFile), &compose)
	for name, volume := range map[string]string{"s3": e.volume("s3", "/data", false), "init": e.volume("cluster-secret", "/etc/aenv", false)} {
		c := compose.Services[name].container(name)
		c.options, data["store-key"] = []string{volume}, c.env
		e.start(c)
	}
	expect(t, "the status of init", e.podman("wait", "init"), "0")

	containers := map[string]container{}
	for i, p := range pods {
		name := hosts[2+i]
		c := p.Spec.container(t, name, e.addresses[name], data)
		c.options = podOptions(t, e, name, p.Spec)
		containers[name] = c
		e.start(c)
	}
	for _, c := range containers {
		e.awaitProbes(c)
	}
	c := newClient(t, "http://"+e.addresses["gateway"]+":8080", e.podman("exec", "gateway", "aenv", "env", "--listen", "127.0.0.1:8080"))
	c.awaitNodes(t, 2)

	// A rolling update, which begins where the sandbox is.
	_, survives := c.witness(t)
	for range 2 {
		host := c.hostOfTheSandbox(t)
		e.stop(host)
		survives()
		e.start(containers[host])
		e.awaitProbes(containers[host])
		c.awaitNodes(t, 2)
	}
}

func podOptions(t *testing.T, e *engine, name string, p podSpec) []string {
	spec, user := p.Containers[0], fmt.Sprint(p.SecurityContext.RunAsUser, ":", p.SecurityContext.RunAsGroup)
	options := []string{"--hostname", name, "--user", user, "--cap-drop=all", "--security-opt=no-new-privileges"}
	if spec.SecurityContext.Privileged {
		options = append(options[:4], "--privileged")
	}
	if spec.SecurityContext.ReadOnlyRootFilesystem {
		options = append(options, "--read-only", "--read-only-tmpfs=false")
	}
	for _, mount := range spec.VolumeMounts {
		for _, v := range p.Volumes {
			switch {
			case v.Name != mount.Name:
			case v.HostPath.Path == "/dev":
				options = append(options, "--volume=/dev:"+mount.MountPath)
			case v.Secret.SecretName != "":
				options = append(options, e.volume(v.Secret.SecretName, mount.MountPath, mount.ReadOnly))
			default:
				options = append(options, e.volume(name+"-"+v.Name, mount.MountPath, mount.ReadOnly))
				run(t, "chown", user, filepath.Join(e.dir, name+"-"+v.Name))
			}
		}
	}
	return options
}
