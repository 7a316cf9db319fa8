package e2e

import (
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"golang.org/x/sys/unix"
)

// metric sums a metric's series that have labels, given as names and values in turn. For a histogram it counts samples.
func (s *server) metric(name string, labels ...string) (sum float64) {
	s.t.Helper()
	req, err := http.NewRequestWithContext(s.t.Context(), "GET", s.URL+"/metrics", nil)
	must(s.t, err)
	req.Header.Set("X-API-Key", s.Key)
	resp, err := s.HTTP.Do(req)
	must(s.t, err)
	defer resp.Body.Close()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(resp.Body)
	must(s.t, err)
	for _, m := range families[name].GetMetric() {
		if hasLabels(m, labels) {
			sum += m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
		}
	}
	return sum
}

func hasLabels(m *dto.Metric, labels []string) bool {
	has := map[string]string{}
	for _, l := range m.GetLabel() {
		has[l.GetName()] = l.GetValue()
	}
	for i := 0; i < len(labels); i += 2 {
		if has[labels[i]] != labels[i+1] {
			return false
		}
	}
	return true
}

// awaitWarm asks for sandboxes, one at a time, until the server keeps one warm.
func (s *server) awaitWarm(fields object) {
	s.t.Helper()
	next, patience := time.Now(), time.Second
	eventually(s.t, func() error {
		if s.metric("aenv_pool_size", "pool", "warm") > 0 {
			return nil
		}
		if time.Now().After(next) {
			s.create(fields).kill()
			patience *= 3 // a create takes the guest that is being warmed
			next = time.Now().Add(patience)
		}
		return fmt.Errorf("no guest is warm")
	})
}

func (s *server) warmHits() float64 {
	return s.metric("aenv_pool_takes_total", "pool", "warm", "result", "hit")
}

// newPoolingServer keeps its pools until the test ends, and then has a restart empty them.
func newPoolingServer(t *testing.T) *server {
	s := newServer(t, "--pool-warm=1", "--pool-idle=1h")
	t.Cleanup(func() {
		if !t.Failed() {
			s.deleteEverything()
			s.stop()
			equal(t, len(vmms(t)), 0)
			s.args = nil
			s.start()
		}
	})
	return s
}

func TestWarmGuestsAreAsNew(t *testing.T) {
	s := newPoolingServer(t)
	s.awaitWarm(nil)
	hits := s.warmHits()
	const facts = `echo $E2B_SANDBOX_ID "$MINE" $(date +%s) $(cat /proc/sys/kernel/random/boot_id) $(ls | wc -l); touch mine`
	before := time.Now()
	a := s.create(object{"envVars": object{"MINE": "a"}})
	equal(t, s.warmHits(), hits+1)
	first := strings.Fields(a.run(facts))
	equal(t, first[:2], []string{a.ID, "a"})
	if at, _ := strconv.ParseInt(first[2], 10, 64); at < before.Unix()-1 || at > time.Now().Unix()+1 {
		t.Errorf("the guest's clock says %d, at %d", at, before.Unix())
	}

	b := s.create(object{"envVars": object{"MINE": "b"}})
	second := strings.Fields(b.run(facts))
	equal(t, []string{second[0], second[1], second[4]}, []string{b.ID, "b", first[4]})
	equal(t, second[3] != first[3], true)
	b.kill()

	// Its first capture must hold what it changed before it had an owner, too.
	a.pause()
	a.awaitDurable()
	a.resume()
	equal(t, a.run("echo $MINE; ls mine"), "a\nmine")

	for _, stage := range [][2]string{{"restore", "vmm"}, {"restore", "guest"}, {"warm_start", "guest"}, {"capture", "cut"}, {"record", "sync"}, {"commit", "store"}} {
		if s.metric("aenv_stage_seconds", "operation", stage[0], "stage", stage[1]) == 0 {
			t.Errorf("%v has no samples", stage)
		}
	}
	equal(t, s.metric("aenv_request_seconds", "route", "/sandboxes/{id}/pause", "status", "2xx"), 1)
}

func TestDeadPoolsFailNoCreate(t *testing.T) {
	slowInLab(t)
	s := newPoolingServer(t)
	s.awaitWarm(nil)
	for _, p := range vmms(t) {
		_ = unix.Kill(p.pid, unix.SIGKILL) // one may have been ending
	}
	equal(t, s.create(nil).run("echo up"), "up")
}

func TestWarmGuestsGoWithTheirSnapshot(t *testing.T) {
	slow(t)
	s := newPoolingServer(t)
	source := s.create(nil)
	source.remember("kept", 1)
	name := source.snapshot()
	source.kill()
	// Another shape starts from the disk alone, as an image does.
	for _, fields := range []object{{"templateID": name}, {"templateID": "base", "metadata": object{"aenv.memoryMB": "384"}}} {
		s.stop()
		s.start()
		s.awaitWarm(fields)
		hits := s.warmHits()
		b := s.create(fields)
		equal(t, s.warmHits(), hits+1)
		if fields["templateID"] != name {
			equal(t, b.info().MemoryMB, 384)
			equal(t, b.run("whoami; pwd"), "user\n/home/user")
			continue
		}
		b.recall("kept")
		b.kill()
		s.awaitWarm(fields)
		s.call("DELETE", "/templates/"+url.PathEscape(name), nil, nil)
		eventually(t, func() error {
			if left := filesInUse(s.path("repo")); len(left) != len(s.idle.repo) {
				return fmt.Errorf("the repository has %v", left)
			}
			return nil
		})
		equal(t, s.metric("aenv_pool_size", "pool", "warm"), 0)
	}
}
