package e2e

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"agentenv/image/imagetest"
	"agentenv/internal/e2b"
)

// operate runs a command with the operator's key, and returns what it prints.
func (s *server) operate(args ...string) string {
	s.t.Helper()
	cmd := s.command(args...)
	cmd.Stderr = s.t.Output()
	out, err := cmd.Output()
	must(s.t, err)
	return strings.TrimSpace(string(out))
}

// newTeam returns the server as a new team sees it, for requests alone. All that it has goes when the test ends.
func (s *server) newTeam(name string) *server {
	s.t.Helper()
	as := func() *server { return &server{t: s.t, Client: e2b.NewClient(s.URL, s.operate("key", "create", name))} }
	s.t.Cleanup(func() {
		if !s.t.Failed() {
			as().deleteEverything()
		}
	})
	return as()
}

func (s *server) used() map[string]int {
	var quota struct{ Used map[string]int }
	s.call("GET", "/quota", nil, &quota)
	return quota.Used
}

func TestTeamsThroughTheSDK(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	own := s.create(nil)
	own.pause()
	red, blue := s.newTeam("red"), s.newTeam("blue")
	s.operate("quota", "set", "red", "--running", "2", "--templates", "2")
	must(t, runProgram(s.sdkProgram("test/sdk", python, "teams.py", "before", red.Key, blue.Key)))
	s.restart()
	must(t, runProgram(s.sdkProgram("test/sdk", python, "teams.py", "after", red.Key, blue.Key)))
	equal(t, s.list(""), []string{own.ID})
	refused(t, red.try("GET", own.Path(), nil), 404, "not found")
	refused(t, red.try("GET", "/metrics", nil), 403, "operator")

	// A revocation is in force at once, and the team's next key finds all that it had.
	had := blue.list("")
	s.operate("key", "revoke", s.operate("key", "ls", "--team", "blue", "-q"))
	refused(t, blue.try("GET", "/v2/sandboxes", nil), 401, "revoked")
	equal(t, s.newTeam("blue").list(""), had)

	shown := s.read("server.log") + s.read("storage.log") + s.read("sandboxes.db") + s.read("repo/teams/teams.json") + s.operate("key", "ls")
	equal(t, strings.Contains(shown, red.Key[4:]) || strings.Contains(shown, blue.Key[4:]), false)
}

func TestAQuotaHoldsAgainstStartsAtOnce(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	red := s.newTeam("red")
	source := red.create(object{"autoResume": object{"enabled": true}})
	paused := source.fork(2)
	for _, b := range paused {
		b.pause()
	}
	s.operate("quota", "set", "red", "--running", "3")

	var starts sync.WaitGroup
	errs := make([]error, 8)
	for i := range errs {
		path := []string{"/v2/sandboxes", source.Path() + "/fork", paused[i/4].Path() + "/connect", "/v2/sandboxes"}[i%4]
		starts.Go(func() { errs[i] = red.try("POST", path, object{"templateID": "base", "timeout": lifetime}) })
	}
	starts.Wait()
	started := 0
	for _, err := range errs {
		if err == nil {
			started++
		} else {
			refused(t, err, 429, "limit on running sandboxes is 3")
		}
	}
	equal(t, []int{started, len(red.list("state=running")), red.used()["runningSandboxes"]}, []int{2, 3, 3})

	// Neither a request nor a rollback wakes a sandbox past the quota, and a crash forgets none of it.
	source.pause()
	s.operate("quota", "set", "red", "--running", "2")
	s.crash()
	s.start()
	refused(t, source.health(), 429, "quota")
	refused(t, red.try("POST", source.Path()+"/rollback", object{"snapshotID": "base"}), 429, "over quota")
	s.operate("quota", "set", "red", "--running", "none")
	must(t, source.health())
	red.deleteEverything()
	equal(t, red.used(), map[string]int{"runningSandboxes": 0, "cpuCount": 0, "memoryMB": 0, "pausedSandboxes": 0, "templates": 0})
}

func TestTeamsShareNoImageAndNoStep(t *testing.T) {
	slow(t)
	registry, logins := imagetest.StartPrivateRegistry(t, "reader", "s3cret"), t.TempDir()
	name := registry.Push(t, "private", imagetest.Scratch().With(imagetest.File("note", "private"))).Ref
	dockerLogin(t, logins, registry)
	t.Setenv("DOCKER_CONFIG", logins)
	s := newServer(t)
	red, blue := s.newTeam("red"), s.newTeam("blue")

	// The server's login is the operator's, and what one team has pulled is no use to another.
	equal(t, s.convert(object{"image": name}).Status, "ready")
	login := object{"type": "registry", "username": registry.Username, "password": registry.Password}
	pulled := red.convert(object{"image": name, "fromImageRegistry": login})
	equal(t, []any{pulled.Error, pulled.reused()[0]}, []any{"", false})
	b := red.fromImage(name)
	equal(t, b.run("cat /note"), "private")
	equal(t, len(blue.images("")), 0)
	refused(t, blue.try("POST", "/sandboxes-cold", object{"image": name}), 403, "")

	// Nor does a team push or stream with that login. It copies what only its own can read, and streams what anyone can.
	export := "/snapshots/" + b.snapshot() + "/export"
	private, public := registry.Host+"/disk", imagetest.StartRegistry(t).Host+"/disk"
	refused(t, red.try("POST", export, object{"image": private}), 403, "")
	red.call("POST", export, object{"image": private, "registry": login}, nil)
	red.call("POST", export, object{"image": public}, nil)
	streams := func(as *server, request object) bool {
		stored := as.convert(request)
		equal(t, stored.Error, "")
		return slices.Contains(stored.streamed(), true)
	}
	equal(t, streams(s, object{"image": private}), true)
	equal(t, streams(red, object{"image": private, "fromImageRegistry": login}), false)
	equal(t, streams(red, object{"image": public}), true)
	equal(t, red.fromImage(public).run("cat /note"), "private")

	// A client chooses its files' hash, so two teams may give the same one to different files.
	const step = "cat /proc/sys/kernel/random/uuid >stamp"
	plan, hash := runSteps(step), strings.Repeat("a", 64)
	plan["steps"] = append(plan["steps"].([]object), object{"type": "COPY", "args": []string{"whose", "/whose"}, "filesHash": hash})
	teams := map[string]*server{"red": red, "blue": blue}
	for name, team := range teams {
		resp, _ := team.send("PUT", "/uploads/"+hash, tarOf(t, "whose", name), "X-API-Key", team.Key)
		equal(t, resp.StatusCode, 204)
	}
	build := func(team *server) (cached bool) {
		status := team.awaitBuild(team.startBuild("app", plan), func(buildStatus) bool { return false })
		equal(t, []string{status.Status, status.Reason.Message}, []string{"ready", ""})
		return status.said("CACHED [1/2] RUN " + step)
	}
	equal(t, []bool{build(red), build(blue), build(red)}, []bool{false, false, true})

	// A collection knows every team's names.
	s.restart()
	s.call("POST", "/storage/gc", nil, nil)
	for name, team := range teams {
		equal(t, team.create(object{"templateID": "app"}).run("cat /whose"), name)
	}
}

func tarOf(t *testing.T, name, text string) string {
	var archive strings.Builder
	zipper := gzip.NewWriter(&archive)
	w := tar.NewWriter(zipper)
	must(t, errors.Join(w.AddFS(fstest.MapFS{name: {Data: []byte(text), Mode: 0o644}}), w.Close(), zipper.Close()))
	return archive.String()
}
