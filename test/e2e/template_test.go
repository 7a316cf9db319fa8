package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"agentenv/image/imagetest"
)

func TestTemplatesThroughTheSDK(t *testing.T) {
	slowInLab(t)
	s, registry := newServer(t), imagetest.StartPrivateRegistry(t, "reader", "s3cret")
	image := registry.Push(t, "debian", imagetest.Debian(t)).Ref
	if address, _, _ := strings.Cut(image, "/"); s.cluster != nil {
		s.cluster.share(t, address)
	}
	cmd := s.sdkProgram("test/sdk", python, "templates.py", image, registry.Username, registry.Password)
	if !testing.Short() {
		cmd.Args = append(cmd.Args, "full")
	}
	must(t, runProgram(cmd))
	s.restart()
	equal(t, s.create(object{"templateID": "child:stable"}).run("cat who"), "root")
}

type buildStatus struct {
	Status     string
	LogEntries []struct{ Message string }
	Reason     struct{ Message, Step string }
}

// startBuild returns the path of the build's status.
func (s *server) startBuild(name string, plan object) string {
	s.t.Helper()
	var ids struct{ TemplateID, BuildID string }
	s.call("POST", "/v3/templates", object{"name": name}, &ids)
	path := fmt.Sprintf("/templates/%s/builds/%s", ids.TemplateID, ids.BuildID)
	s.call("POST", "/v2"+path, plan, nil)
	return path + "/status"
}

func (s *server) awaitBuild(path string, until func(buildStatus) bool) (status buildStatus) {
	s.t.Helper()
	eventually(s.t, func() error {
		if s.call("GET", path, nil, &status); status.Status == "building" && !until(status) {
			return errors.New("it is still building")
		}
		return nil
	})
	return status
}

func (b buildStatus) said(text string) bool {
	return strings.Contains(fmt.Sprint(b.LogEntries), "{"+text+"}")
}

func runSteps(commands ...string) object {
	var steps []object
	for _, command := range commands {
		steps = append(steps, object{"type": "RUN", "args": []string{command}})
	}
	return object{"fromTemplate": "base", "steps": steps}
}

func TestInterruptedBuilds(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	ended := func(buildStatus) bool { return false }
	const good = "sleep 86400 & echo good >note" // its child must not hold the step up
	status := s.awaitBuild(s.startBuild("mine", runSteps(good, "echo why >&2; false")), ended)
	equal(t, []any{status.Status, status.Reason.Step, status.said("why")}, []any{"error", "2", true})

	// The log is live, the failed build's good step is cached, and deleting the template ends its build.
	endless := runSteps(good, "echo begun; sleep 86400")
	begun := func(b buildStatus) bool { return b.said("begun") }
	path := s.startBuild("mine", endless)
	status = s.awaitBuild(path, begun)
	equal(t, []any{status.Status, status.said("CACHED [1/2] RUN " + good)}, []any{"building", true})
	refused(t, s.try("GET", "/templates/aliases/mine", nil), 404, "mine")
	s.call("DELETE", "/templates/mine", nil, nil)
	eventually(t, func() error { return takeInventory(t, s).differs(s.idle) })

	// A stop ends a build too, and leaves the name with the build before it.
	done := s.startBuild("mine", runSteps(good))
	equal(t, s.awaitBuild(done, ended).Status, "ready")
	path = s.startBuild("mine", endless)
	s.awaitBuild(path, begun)
	s.restart()
	refused(t, s.try("GET", path, nil), 404, "restarts")
	equal(t, s.awaitBuild(done, ended).Status, "ready")
	equal(t, s.create(object{"templateID": "mine"}).run("cat note"), "good")
}
