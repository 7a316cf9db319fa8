package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestRetention(t *testing.T) {
	slowInLab(t)
	s := newServer(t, "--paused-retention", "1s")
	must(t, runProgram(s.sdkProgram("test/sdk", python, "retention.py")))

	// Neither running nor a stop of the server counts as paused.
	usual, kept := s.create(nil), s.create(object{"pausedRetentionSeconds": nil})
	kept.pause()
	s.stop()
	time.Sleep(1500 * time.Millisecond)
	s.start()
	equal(t, usual.info().State, "running")
	usual.pause()
	usual.awaitStatus(404)
	equal(t, kept.info().State, "paused")

	// The time goes on across a restart.
	chosen := s.create(object{"timeout": 0, "metadata": object{"aenv.pausedRetentionSeconds": "3"}})
	chosen.awaitState("paused")
	s.restart()
	chosen.awaitStatus(404)
	equal(t, s.list("state=paused"), []string{kept.ID})
}

func cliUpkeep(u cliUser, s *server, id string) {
	t := u.t
	type amount struct{ Objects, Bytes int }
	var usage struct {
		Named, Held, Garbage amount
		Nodes                []struct{ ID string }
		Cache                struct{ UsedBytes, LimitBytes int }
	}
	var freed struct{ Freed amount }
	decode := func(into any, args ...string) { must(t, json.Unmarshal([]byte(u.run(args...)), into)) }

	u.run("pause", id)
	must(t, s.Call(t.Context(), "GET", "/sandboxes/"+id+"?waitDurable=900", nil, nil))
	u.run("gc")
	stray := s.path("repo/layers/stray")
	must(t, os.WriteFile(stray, make([]byte, 1000), 0o600))
	decode(&usage, "df")
	equal(t, usage.Named.Bytes > 1<<20 && usage.Held.Bytes > 0, true)
	equal(t, 0 < usage.Cache.UsedBytes && usage.Cache.UsedBytes <= usage.Cache.LimitBytes, true)
	decode(&freed, "gc", "--dry-run")
	if _, err := os.Stat(stray); err == nil { // the server collects by itself too
		equal(t, usage.Garbage.Bytes >= 1000 && freed.Freed.Bytes >= 1000, true)
	}
	u.run("gc")
	_, err := os.Stat(stray)
	equal(t, os.IsNotExist(err), true)
	equal(t, strings.Contains(u.run("df", "-o", "table"), "this server"), true)
	u.fails(1, "may still be running", "gc", "--forget-node", usage.Nodes[0].ID)
	u.fails(1, "no such node", "gc", "--forget-node", "nonesuch")

	u.run("verify")
	u.fails(1, "nonesuch", "verify", "base", "nonesuch")
	states, err := filepath.Glob(s.path("repo/states/*"))
	must(t, err)
	states = slices.DeleteFunc(states, func(path string) bool { // the base template's is shared with other tests
		_, err := os.Stat(filepath.Join(seeded, "repo/states", filepath.Base(path)))
		return err == nil
	})
	equal(t, len(states), 1)
	whole, err := os.ReadFile(states[0])
	must(t, err)
	must(t, os.WriteFile(states[0], whole[1:], 0o600))
	u.run("verify", "base")
	r := u.try("", "verify", "-o", "table")
	if r.status != 1 || !strings.Contains(r.stdout, filepath.Base(states[0])) || !strings.Contains(r.stdout, id) {
		t.Fatalf("verify said %+v", r)
	}
	must(t, os.WriteFile(states[0], whole, 0o600))
	u.run("verify", id)
}

func TestADamagedManifestHarmsOnlyItsSandbox(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(object{"autoPause": false})
	b.remember("kept", 1)
	before, err := filepath.Glob(s.path("repo/snapshots/*"))
	must(t, err)
	b.pause()
	s.stop()
	manifests, err := filepath.Glob(s.path("repo/snapshots/*"))
	must(t, err)
	manifests = slices.DeleteFunc(manifests, func(path string) bool { return slices.Contains(before, path) })
	equal(t, len(manifests), 1)
	whole, err := os.ReadFile(manifests[0])
	must(t, errors.Join(err, os.WriteFile(manifests[0], whole[:len(whole)/2], 0o600)))

	s.start()
	refused(t, s.try("POST", b.Path()+"/connect", nil), 410, filepath.Base(manifests[0]))
	s.call("POST", "/storage/gc", nil, nil)
	s.stop()
	must(t, os.WriteFile(manifests[0], whole, 0o600))
	s.start()
	b.resume()
	b.recall("kept")
}
