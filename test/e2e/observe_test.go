package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

// logged returns the entries of one logger, as the flat objects that E2B's CLI prints.
func (b box) logged(logger string) (entries []map[string]string) {
	b.s.t.Helper()
	var reply struct{ Logs []struct{ Line string } }
	b.s.call("GET", b.Path()+"/logs", nil, &reply)
	for _, log := range reply.Logs {
		var entry map[string]string
		must(b.s.t, json.Unmarshal([]byte(log.Line), &entry))
		if entry["logger"] == logger {
			entries = append(entries, entry)
		}
	}
	return entries
}

func (b box) history() string {
	b.s.t.Helper()
	var messages []string
	for _, entry := range b.logged("host") {
		messages = append(messages, strings.TrimPrefix(entry["message"], "sandbox "))
	}
	return strings.Join(messages, ", ")
}

type sample struct{ CPUCount, MemTotal int }

func (b box) metrics() (samples []sample) {
	b.s.t.Helper()
	b.s.call("GET", b.Path()+"/metrics", nil, &samples)
	return samples
}

// postOnce posts with an Idempotency-Key, and returns the reply to what must succeed.
func (s *server) postOnce(key, path, body string) string {
	s.t.Helper()
	resp, reply := s.send("POST", path, body, "X-API-Key", s.Key, "Idempotency-Key", key)
	if resp.StatusCode != 201 {
		s.t.Fatalf("POST %s: got %d %s", path, resp.StatusCode, reply)
	}
	return reply
}

func TestObserving(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	const (
		create = `{"templateID":"base","timeout":3600,"network":{"maskRequestHost":"app:${PORT}","httpsPorts":[8443,443,8443]}}`
		fork   = `{"timeout":3600}`
	)
	parent, child := box{s: s}, box{s: s}
	created := s.postOnce("create", "/v2/sandboxes", create)
	must(t, json.Unmarshal([]byte(created), &parent.Sandbox))
	equal(t, s.postOnce("create", "/v2/sandboxes", create), created)
	parent.run("echo needle")
	forked := s.postOnce("fork", parent.Path()+"/fork", fork)
	must(t, json.Unmarshal([]byte(forked), &[]any{&struct{ Sandbox any }{&child.Sandbox}}))
	equal(t, s.postOnce("fork", parent.Path()+"/fork", fork), forked)
	equal(t, s.list("order=asc"), []string{parent.ID, child.ID})

	observeThroughSDKs(s, parent)
	ranNeedle := func(b box) bool {
		return slices.ContainsFunc(b.logged("envd"), func(entry map[string]string) bool {
			line, _ := json.Marshal(entry)
			return strings.Contains(string(line), "needle")
		})
	}
	equal(t, ranNeedle(parent), true)
	equal(t, ranNeedle(child), false)

	// What was gathered is still there while paused, and asking resumes nothing.
	parent.post("/timeout", object{"timeout": 0})
	parent.awaitState("paused")
	equal(t, ranNeedle(parent), true)
	equal(t, parent.metrics()[0].CPUCount, parent.info().CPUCount)
	equal(t, parent.history(), "created, snapshot taken, forked, timeout set, expired, paused")
	eventually(t, func() error { return s.onlySampled(child, parent.ID+","+child.ID+",nosuch") })
	resp, _ := s.send("GET", "/v2/sandboxes?limit=1&order=asc", "", "X-API-Key", s.Key)
	equal(t, resp.Header.Get("X-Total-Running"), "1")

	var detail struct{ Network object }
	s.call("GET", child.Path(), nil, &detail)
	equal(t, detail.Network["maskRequestHost"], "app:${PORT}")
	equal[any](t, detail.Network["httpsPorts"], []any{8443.0, 443.0})

	// No retry after a power cut makes a second sandbox.
	parent.awaitDurable()
	s.halt()
	s.start()
	equal(t, s.postOnce("create", "/v2/sandboxes", create), created)
	s.wantError(409, "different request", "POST", "/v2/sandboxes", `{"templateID":"base"}`, "X-API-Key", s.Key, "Idempotency-Key", "create")
	s.wantError(422, child.ID+" (lost)", "POST", parent.Path()+"/fork", fork, "X-API-Key", s.Key, "Idempotency-Key", "fork")
	equal(t, s.list("state=running,paused,lost&order=asc"), []string{parent.ID, child.ID})

	child.kill()
	equal(t, child.history(), "server restarted, lost, killed")
	var failures struct{ Logs []struct{ Fields object } }
	s.call("GET", "/v2"+child.Path()+"/logs?level=error", nil, &failures)
	equal(t, len(failures.Logs), 1)
	equal(t, failures.Logs[0].Fields["cause"], "its host or the node's storage process went down while it was running")
	parent.resume()
	equal(t, parent.history(), "server restarted, resumed")
	equal(t, ranNeedle(parent), true) // from the guest itself
}

// onlySampled checks that of the sandboxes in ids, b alone has a latest sample.
func (s *server) onlySampled(b box, ids string) error {
	var latest struct{ Sandboxes map[string]sample }
	s.call("GET", "/sandboxes/metrics?sandbox_ids="+ids, nil, &latest)
	if len(latest.Sandboxes) != 1 || latest.Sandboxes[b.ID].MemTotal == 0 {
		return fmt.Errorf("the latest samples are %v", latest.Sandboxes)
	}
	return nil
}

func observeThroughSDKs(s *server, b box) {
	eventually(s.t, func() error { return s.onlySampled(b, b.ID) }) // a busy host can make a guest miss one
	script, err := os.ReadFile("../sdk/observe.mjs")                // evaluated, so that it finds each folder's SDK
	must(s.t, err)
	must(s.t, runProgram(s.sdkProgram("test/sdk", python, "observe.py", b.ID)))
	must(s.t, runProgram(s.sdkProgram("test/sdk/node20", node20, "--input-type=module", "-e", string(script), b.ID)))
	must(s.t, runProgram(s.sdkProgram("examples", nodeNewest, "--input-type=module", "-e", string(script), b.ID)))
}
