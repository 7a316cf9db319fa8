package e2e

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"testing"

	"agentenv/envd/api"
	"agentenv/image/imagetest"
	"agentenv/internal/ident"
	"agentenv/repo/faulty"
)

// secrets are those that a test has planted, and the places where none may turn up.
type secrets struct {
	*server
	planted map[string]string // what each is
	seen    []string
}

func (p *secrets) plant(what, secret string) string {
	if len(secret) < 8 {
		p.t.Fatalf("%s is %q", what, secret)
	}
	p.planted[secret] = what
	return secret
}

func (p *secrets) invent(what string) string { return p.plant(what, "s"+ident.New()) }

// hear keeps a reply, with its headers.
func (p *secrets) hear(status int, method, path string, body any, headers ...string) string {
	p.t.Helper()
	data, err := json.Marshal(body)
	must(p.t, err)
	resp, reply := p.send(method, path, string(data), append([]string{"X-API-Key", p.Key}, headers...)...)
	if resp.StatusCode != status {
		p.t.Fatalf("%s %s: got %d %s, want %d", method, path, resp.StatusCode, reply, status)
	}
	p.seen = append(p.seen, fmt.Sprint(resp.Header, reply))
	return reply
}

func (p *secrets) useKeys() {
	p.plant("the operator's key", p.Key)
	teamKey := p.plant("a team's key", p.newTeam("red").Key)
	p.hear(403, "GET", "/storage", nil, "X-API-Key", teamKey)
	p.hear(400, "DELETE", "/keys/"+teamKey, nil)
	p.hear(401, "GET", "/sandboxes", nil, "X-API-Key", p.plant("a wrong key", "e2b_"+ident.Secret()))
	p.hear(200, "GET", "/keys", nil)

	var link struct{ URL string }
	p.call("GET", "/templates/any/files/"+strings.Repeat("a", 64), nil, &link)
	signed, err := url.Parse(link.URL)
	must(p.t, err)
	p.plant("an upload's signature", signed.Query().Get("signature"))
	p.hear(204, "PUT", signed.RequestURI(), "files", "X-API-Key", "")
	p.hear(401, "PUT", "/elsewhere?"+signed.RawQuery, nil, "X-API-Key", "")
	p.hear(404, "GET", "/elsewhere?"+signed.RawQuery, nil)
}

func (p *secrets) useSandbox() {
	value := p.invent("a variable's value")
	for _, env := range []object{{"A=" + value: ""}, {"A": value + "\x00"}, {"A": strings.Repeat(value, 10_000)}, {"A": []string{value}}} {
		p.hear(400, "POST", "/v2/sandboxes", object{"templateID": "base", "envVars": env})
	}
	b := p.create(object{"envVars": object{"A": value}, "network": object{"allowPublicTraffic": false}})
	p.plant("an access token", b.AccessToken)
	p.plant("a traffic token", b.TrafficToken)
	equal(p.t, b.run("echo $A"), value)
	files := "/files?path=/nosuch&signature=" + url.QueryEscape(p.plant("a file's signature", api.Signature("/nosuch", "read", "", b.AccessToken, "")))
	p.hear(404, "GET", files, nil)
	p.hear(401, "GET", files+"&username=root", nil)
	port := []string{"E2b-Sandbox-Id", b.ID, "E2b-Sandbox-Port", "81", "E2b-Traffic-Access-Token"}
	p.hear(502, "GET", "/", nil, append(port, b.TrafficToken)...)
	p.hear(403, "GET", "/", nil, append(port, b.AccessToken)...)
	if log := p.hear(200, "GET", b.Path()+"/logs", nil); !strings.Contains(log, "echo $A") {
		p.t.Fatalf("the guest's part is missing from %s", log)
	}
	b.pause()
	for _, path := range []string{b.Path() + "/logs", "/v2/sandboxes", "/lineage"} {
		p.hear(200, "GET", path, nil)
	}
}

func (p *secrets) failBuild(plan object, want string) {
	p.t.Helper()
	path := p.startBuild("mine", plan)
	status := p.awaitBuild(path, func(buildStatus) bool { return false })
	if status.Status != "error" || !strings.Contains(status.Reason.Message, want) {
		p.t.Fatalf("got %+v, want %q", status, want)
	}
	p.hear(200, "GET", path, nil)
}

func (p *secrets) useBuilds() {
	step := func(kind string, args ...string) object { return object{"type": kind, "args": args} }
	steps := []object{step("ARG", "A", p.invent("a build's argument")), step("ENV", "B", p.invent("a build's variable"), "C", "$A")}
	p.failBuild(object{"fromTemplate": "base", "steps": append(steps, step("ARG", "D", p.invent("a value that cannot be expanded")+"${"))}, `"D"`)
	if !testing.Short() { // a command is in its own build's log, and in no other
		inline := p.invent("a command's text")
		path := p.startBuild("mine", object{"fromTemplate": "base", "steps": append(steps, step("RUN", "echo $A $B "+inline+"; false"))})
		equal(p.t, p.awaitBuild(path, func(buildStatus) bool { return false }).Status, "error")
	}

	registry := imagetest.StartPrivateRegistry(p.t, "reader", p.invent("a registry's password"))
	for _, password := range []string{registry.Password, p.invent("a wrong password")} {
		p.plant("an Authorization header", base64.StdEncoding.EncodeToString([]byte("reader:"+password)))
		login := object{"type": "registry", "username": "reader", "password": password}
		for _, host := range []string{registry.Host, "127.0.0.1:1"} {
			p.failBuild(object{"fromImage": host + "/nosuch", "fromImageRegistry": login}, host)
		}
		p.hear(400, "POST", "/images", object{"image": "reader:" + password + "@" + registry.Host + "/nosuch"})
		p.hear(400, "POST", "/images", object{"image": registry.Host + "/a", "fromImageRegistry": object{"type": "gcp", "serviceAccountJson": password}})
	}
	p.hear(200, "GET", "/images", nil)
}

func (p *secrets) search() {
	p.hear(200, "GET", "/metrics", nil)
	p.hear(200, "GET", "/storage", nil)
	log := p.read("server.log")
	for _, said := range []string{"sandbox created", "a build failed", "an image could not be converted"} {
		if !strings.Contains(log, said) {
			p.t.Errorf("the server's log lacks %q", said)
		}
	}
	for line := range strings.Lines(strings.Join(append(p.seen, log, p.read("storage.log")), "\n")) {
		for secret, what := range p.planted {
			if strings.Contains(line, secret) {
				p.t.Errorf("%s is in %.500s", what, line)
			}
		}
	}
}

func plantSecrets(s *server) *secrets {
	p := &secrets{server: s, planted: map[string]string{}}
	p.useKeys()
	p.useSandbox()
	p.useBuilds()
	return p
}

func TestNoSecretReachesALog(t *testing.T) {
	slowInLab(t)
	plantSecrets(newServer(t, "--log-level", "debug")).search()
}

func TestNoSecretReachesALogWhenTheStoreFails(t *testing.T) {
	slow(t)
	f := newOSSFleet(t)
	n := f.first("--log-level", "debug", "--repo-timeout", "5s")
	p := plantSecrets(n.server)
	p.plant("the store's secret key", f.store.Server.SecretKey)
	b := n.create(nil)
	n.store.SetRule(faulty.Always(faulty.Fail, "", ""))
	b.pause()
	p.hear(500, "GET", "/templates", nil)
	eventually(t, func() error {
		if !strings.Contains(n.read("server.log"), "could not be made durable") {
			return errors.New("no commit has failed")
		}
		return nil
	})
	n.store.SetRule(nil)
	p.search()
}
