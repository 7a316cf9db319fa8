package e2e

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"agentenv/envd/api"
	"agentenv/image/imagetest"
)

// author is a user of aenv build and pull, who has logged in to a server and to a private registry.
type author struct {
	cliUser
	s        *server
	registry *imagetest.Registry
}

func newAuthor(t *testing.T) author {
	t.Setenv("DOCKER_CONFIG", "")
	// The registry comes second, or the server's inventory would count it as its own.
	s := newServer(t)
	a := author{cliUser{t, t.TempDir()}, s, imagetest.StartPrivateRegistry(t, "me", "secret")}
	a.run("auth", s.URL, "--api-key", s.Key)
	a.write(".docker/config.json", fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, a.registry.Host, base64.StdEncoding.EncodeToString([]byte("me:secret"))))
	return a
}

// write makes a file in the home, in which REGISTRY stands for the registry.
func (a author) write(name, content string) {
	path := filepath.Join(a.home, name)
	must(a.t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(a.t, os.WriteFile(path, []byte(strings.ReplaceAll(content, "REGISTRY", a.registry.Host)), 0o644))
	must(a.t, os.Chmod(path, 0o644))
}

// build returns the log.
func (a author) build(name string, args ...string) string {
	a.t.Helper()
	r := a.try("", append([]string{"build", "--name", name}, args...)...)
	var result struct{ Name, TemplateID, BuildID string }
	if err := json.Unmarshal([]byte(r.stdout), &result); err != nil || r.status != 0 || result.Name != name || result.BuildID == "" {
		a.t.Fatalf("aenv build %q: %+v", args, r)
	}
	a.t.Log(r.stderr)
	return r.stderr
}

func (a author) statuses(args ...string) (statuses []string, r cliResult) {
	a.t.Helper()
	r = a.try("", args...)
	var results []struct{ Status string }
	if err := json.Unmarshal([]byte(r.stdout), &results); err != nil {
		a.t.Fatalf("aenv %q: %+v", args, r)
	}
	for _, result := range results {
		statuses = append(statuses, result.Status)
	}
	return statuses, r
}

func (a author) templates() (names []string) {
	var list []struct{ Aliases []string }
	a.s.call("GET", "/templates", nil, &list)
	for _, template := range list {
		names = append(names, template.Aliases...)
	}
	slices.Sort(names)
	return names
}

// inside runs a command in a new sandbox.
func (a author) inside(template, command string) string {
	a.t.Helper()
	b := a.s.create(object{"templateID": template})
	defer b.kill()
	return b.run(command)
}

func (a author) shows(log string, texts ...string) {
	a.t.Helper()
	for _, text := range texts {
		if !strings.Contains(log, text) {
			a.t.Errorf("%q is not in:\n%s", text, log)
		}
	}
}

const appDockerfile = `ARG TAG=none
FROM REGISTRY/os:$TAG AS compile
RUN echo "$(id -un) $PWD" >/made

FROM REGISTRY/os:$TAG
ARG WHO=nobody
ENV PATH="/app/it's:$PATH" OLD=$PATH PLAIN='\$x'
COPY --from=compile /made /app/
COPY --chown=$WHO src *.txt /app/
CMD echo "started$WHO" >/tmp/up; sleep 1000
HEALTHCHECK CMD ["grep", "started", "/tmp/up"]
`

func TestBuildAndPull(t *testing.T) {
	slowInLab(t)
	a := newAuthor(t)
	base := imagetest.Debian(t)
	base.Config.Env = []string{"PATH=/opt/bin:/usr/bin"}
	a.registry.Push(t, "os:1", base)

	a.write("list", "\ufeff# images\r\nREGISTRY/absent\r\nREGISTRY/os:1\r\n")
	statuses, r := a.statuses("pull", "-f", "list")
	equal(t, statuses, []string{"failed", "pulled"})
	equal(t, r.status, 1)
	a.shows(r.stderr, "absent:latest failed: list:2: ", "1 pulled, 0 skipped as stored already, 1 failed")
	statuses, _ = a.statuses("pull", "-f", "list")
	equal(t, statuses, []string{"failed", "skipped"})

	a.write("app/Dockerfile", "\ufeff"+strings.ReplaceAll(appDockerfile, "\n", "\r\n"))
	a.write("app/.dockerignore", "**/*.key\r\n")
	for _, name := range []string{"notes.txt", "src/lib/a.py", "src/lib/a.key"} {
		a.write("app/"+name, "")
	}
	a.shows(a.build("app:v1", "app", "--build-arg", "TAG=1"), "app/Dockerfile:9: uploading", "[compile 2/2] RUN echo")
	equal(t, a.templates(), []string{"app", "base"})
	equal(t, a.inside("app:v1", `id -un; pwd; echo "$PATH $OLD $PLAIN"; cat /app/made /tmp/up; stat -c '%n %U' /app/* /app/lib/*`),
		"root\n/\n/app/it's:/opt/bin:/usr/bin /opt/bin:/usr/bin \\$x\nroot /\nstarted\n"+
			"/app/lib nobody\n/app/made root\n/app/notes.txt nobody\n/app/lib/a.py nobody")

	a.write("Dockerfile", "FROM REGISTRY/os:1\n\nRUN echo about to fail; exit 3\n")
	screen := a.terminal("build", "--name", "broken")
	screen.see("[2/2] RUN echo")
	screen.see("  about to fail")
	screen.see("aenv: Dockerfile:3: RUN echo about to fail; exit 3: ")
	screen.ends(1)

	a.run("image", "rm", a.registry.Host+"/os:1")
	statuses, _ = a.statuses("image", "ls", a.registry.Host+"/os:1")
	equal(t, len(statuses), 0)
	a.fails(1, "the server has no image", "image", "rm", a.registry.Host+"/os:1")
}

const fullDockerfile = `FROM REGISTRY/os
RUN echo "$(id -un) $PWD" >/tmp/first
USER root
ARG FROM_IMAGE=arg
WORKDIR sub
ADD owned.tgz /opt
COPY --chmod=u+x <<'EOF' run.sh
echo $0
EOF
COPY --chown=$IMAGE_UID --chmod=600 ["[[]id].txt", "/etc"]
RUN <<EOF
#!/bin/bash
echo "$FROM_IMAGE $RANDOM$RANDOM" >/tmp/second
EOF
`

// rootDockerfile needs its steps to find nothing but what the Dockerfile put there.
const rootDockerfile = `FROM scratch AS files
COPY --from=REGISTRY/os /etc/passwd /theirs
FROM scratch
COPY --from=REGISTRY/os / /
COPY --from=files / /
ENV BASH_ENV=/etc/profile.d/conda.sh
RUN ! grep -E '^user:|:1000:' /etc/passwd /etc/group && echo app:x:1000:1000::/:/bin/sh >>/etc/passwd && echo "run $CONDA$PATH" >/seen
CMD echo "start $CONDA" >>/seen
HEALTHCHECK CMD grep start /seen && echo "ready $CONDA" >>/seen
`

func TestDockerfileSemanticsAndCache(t *testing.T) {
	slow(t)
	a := newAuthor(t)
	base := imagetest.Debian(t).With(imagetest.Dir("srv"), imagetest.File("etc/profile.d/conda.sh", "export CONDA=active PATH=/conda:$PATH\n"))
	base.Config = imagetest.Config{User: "nobody", WorkingDir: "/srv", Env: []string{"FROM_IMAGE=image", "IMAGE_UID=12"}}
	a.registry.Push(t, "os", base)
	a.write("Dockerfile", fullDockerfile)
	a.write("[id].txt", "")
	must(t, exec.Command("tar", "--owner=7", "--group=8", "-C", a.home, "-czf", filepath.Join(a.home, "owned.tgz"), "Dockerfile").Run())

	a.build("full")
	const look = `pwd; echo $FROM_IMAGE; stat -c '%n %u:%g %a' /opt/* * /etc/*id*.txt; cat /tmp/first /tmp/second`
	first := a.inside("full", look)
	a.shows(first, "/srv/sub\nimage\n/opt/Dockerfile 7:8 644\nrun.sh 0:0 744\n/etc/[id].txt 12:12 600\nnobody /srv\narg ")

	a.write("[id].txt", "") // only its time is new
	log := a.build("full")
	equal(t, strings.Contains(log, "uploading"), false)
	a.shows(log, "RUN <<EOF (cached)")
	equal(t, a.inside("full", look), first)
	a.write("Stages", "FROM REGISTRY/os AS one\nRUN cat /proc/sys/kernel/random/uuid >/tmp/id\nFROM REGISTRY/os\nCOPY --from=one /tmp/id /id\nUSER user\n")
	a.build("bare", "-f", "Stages")
	a.shows(a.build("bare", "-f", "Stages"), "COPY --from=one /tmp/id /id (cached)", "USER user (cached)")
	onTop := a.s.startBuild("bare", object{"fromTemplate": "bare", "steps": []object{{"type": "RUN", "args": []string{"sudo cat /id"}}}})
	equal(t, a.s.awaitBuild(onTop, func(b buildStatus) bool { return b.Status != "building" }).Status, "ready")
	equal(t, strings.Contains(a.build("full", "--no-cache"), "(cached)"), false)
	equal(t, a.inside("full", look) == first, false)

	a.write("Dockerfile", rootDockerfile)
	a.build("bare")
	equal(t, a.inside("bare", "readlink /bin; cut -d: -f1,3 /theirs /etc/passwd; cat /seen; echo $CONDA"),
		"usr/bin\nroot:0\nnobody:65534\nroot:0\nnobody:65534\napp:1000\nuser:1001\nrun "+api.DefaultPath+"\nstart \nready \nactive")

	a.write("Dockerfile", "FROM REGISTRY/os\nCMD [\"absent\"]\n")
	a.fails(1, `Dockerfile:2: CMD ["absent"]: the start command failed`, "build", "--name", "full", "--ready-cmd", "false")
	a.write("Dockerfile", "\nFROM REGISTRY/absent\n")
	a.fails(1, "Dockerfile:2: ", "build", "--name", "absent")

	a.write("Dockerfile", "FROM REGISTRY/os AS slow\nRUN echo waiting; sleep 1000\nFROM scratch\nCOPY --from=slow /etc /x\n")
	screen := a.terminal("build", "--name", "never")
	screen.see("  waiting")
	screen.press("\x03")
	screen.ends(128 + int(syscall.SIGINT))
	equal(t, a.templates(), []string{"bare", "base", "full"})
}

func TestPullArchivesAndMovedTags(t *testing.T) {
	slow(t)
	a := newAuthor(t)
	version := func(v string) imagetest.Image { return imagetest.Scratch().With(imagetest.File("version", v)) }

	a.registry.Push(t, "app", version("old"))
	screen := a.terminal("pull", a.registry.Host+"/app")
	screen.see("layer ")
	screen.see("converted")
	screen.see("pulled")
	screen.ends(0)
	a.registry.Push(t, "app", version("new"))
	a.run("pull", a.registry.Host+"/app", "--name", "app", "--disk", "256", "--memory", "512")
	equal(t, a.inside("app", "cat /version"), "new")
	var templates []struct {
		Aliases              []string
		DiskSizeMB, MemoryMB int
	}
	a.s.call("GET", "/templates", nil, &templates)
	a.shows(fmt.Sprint(templates), "{[app] 256 512}")

	saved := imagetest.DockerArchive(t, imagetest.Named{Name: "saved:1", Image: version("saved")})
	a.write("list", saved+" saved\n")
	statuses, _ := a.statuses("pull", "-f", "list")
	equal(t, statuses, []string{"pulled"})
	equal(t, a.inside("saved", "cat /version"), "saved")

	a.run("pull", imagetest.Layout(t, imagetest.Named{Name: "v1", Image: version("layout")}), "--as", "laid:out")
	a.write("Dockerfile", "FROM laid:out\nCMD echo up >/tmp/up\n")
	a.build("laid")
	equal(t, a.inside("laid", "cat /version /tmp/up"), "layoutup")
}
