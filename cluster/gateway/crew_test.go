package gateway

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"agentenv/internal/e2b"
	"agentenv/internal/testenv"
)

func TestATeamsBuildsAndUploadsMeetFromAnyGateway(t *testing.T) {
	r := newRig(t, 5)
	other := r.addGateway()
	testenv.Eventually(t, other.Ready)
	check := func(workshop *fake) {
		t.Helper()
		for _, f := range []*front{r.front, other} {
			for _, route := range []string{"POST /v3/templates", "PUT /uploads/h", "POST /v2/templates/t/builds/b", "GET /templates/t/builds/b/logs", "POST /images", "GET /templates"} {
				f.ask(route, `{"image":"a","upload":"h"}`, headerKey, teamKey).is(t, 200, workshop.ID)
			}
		}
	}
	crew := r.crewOf("research")
	check(crew[0])
	crew[0].crash()
	check(crew[1])
}

func TestABuildIsFoundAfterItsWorkshopHasChanged(t *testing.T) {
	r := newRig(t, crewSize+2)
	builder, status := r.crewOf("")[0], "GET /templates/t/builds/b/status"
	r.onAll(status, refusing(404, "build not found"))
	r.onAll("GET /templates/t/builds/b/logs", refusing(404, "build not found"))
	r.onAll("GET /templates/t/builds/none/status", refusing(404, "build not found"))
	builder.on(status, saying(200, "building"))
	builder.on("GET /templates/t/builds/b/logs", saying(200, "a line"))
	builder.drain()
	r.ask("POST /v3/templates", "{}").is(t, 200)
	equal(t, builder.got("POST /v3/templates"), 0)

	r.ask("GET /templates/t/builds/b/logs", "").is(t, 200, "a line")
	before := builder.got(status)
	r.ask(status, "").is(t, 200, "building")
	equal(t, builder.got(status), before+1)
	r.ask("GET /templates/t/builds/none/status", "").is(t, 404, "build not found")
	builder.crash()
	r.ask(status, "").is(t, 503, "unreachable", builder.ID)
}

func TestAnUploadsURLLeadsBackToItsNode(t *testing.T) {
	r := newRig(t, 4)
	r.onAll("GET /templates/t/files/h", func(w http.ResponseWriter, req *http.Request) {
		say(w, 201, map[string]any{"present": false, "url": "https://" + req.Host + "/uploads/h?signature=s"})
	})
	var reply struct{ URL string }
	must(t, json.Unmarshal([]byte(r.ask("GET /templates/t/files/h", "", headerKey, teamKey).is(t, 201, `"present":false`).body), &reply))
	uri, ours := strings.CutPrefix(reply.URL, r.url)
	equal(t, ours, true)
	r.ask("PUT "+uri, "data", headerKey, "").is(t, 200, r.crewOf("research")[0].ID)
	r.ask("PUT /uploads/h?signature=s&node=0", "data", headerKey, "").is(t, 401, "ask for another")
	r.ask("PUT /uploads/h", "data", headerKey, "").is(t, 401, "is missing")
	r.ask("GET /templates/t/files/h", "", "X-Forwarded-Proto", "https").is(t, 201, `"https://`)
}

func TestAnUploadIsStreamed(t *testing.T) {
	r := newRig(t, 1)
	data := make([]byte, 9<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	broken := make(chan error, 1)
	r.onAll("PUT /uploads/h", func(w http.ResponseWriter, req *http.Request) {
		sum := sha256.New()
		if _, err := io.Copy(sum, req.Body); err != nil {
			broken <- err
		}
		say(w, 200, fmt.Sprintf("%x of %d", sum.Sum(nil), req.ContentLength))
	})
	r.askWith(t.Context(), "PUT /uploads/h", bytes.NewReader(data)).is(t, 200, fmt.Sprintf("%x of %d", sha256.Sum256(data), len(data)))
	r.askWith(t.Context(), "PUT /uploads/h", io.MultiReader(bytes.NewReader(data))).is(t, 200, fmt.Sprintf("%x of -1", sha256.Sum256(data)))
	r.ask("PUT /uploads/h", "").is(t, 200, fmt.Sprintf("%x of 0", sha256.Sum256(nil)))

	r.askWith(t.Context(), "PUT /uploads/h", io.MultiReader(bytes.NewReader(data), iotest.ErrReader(errors.New("unreadable")))).is(t, 0, "unreadable")
	<-broken

	r.onAll("PUT /uploads/h", refusing(413, "too large"))
	r.askWith(t.Context(), "PUT /uploads/h", bytes.NewReader(data)).is(t, 413, "too large")
	r.onAll("PUT /uploads/h", func(w http.ResponseWriter, req *http.Request) {
		_, _ = io.CopyN(io.Discard, req.Body, 1<<20)
		refusing(413, "the disk has filled")(w, req)
	})
	r.askWith(t.Context(), "PUT /uploads/h", bytes.NewReader(data)).is(t, 413, "the disk has filled")
	r.onAll("PUT /uploads/h", hangingUp)
	r.askWith(t.Context(), "PUT /uploads/h", bytes.NewReader(data)).is(t, 503, "did not answer")
}

func TestPullsAreSpreadOverTheCrewAndListedFromAllOfIt(t *testing.T) {
	r := newRig(t, crewSize+2)
	pullers := map[string]bool{}
	for i := range 40 {
		a := r.ask("POST /images", fmt.Sprintf(`{"image":"image%d"}`, i)).is(t, 200)
		r.ask("POST /images", fmt.Sprintf(`{"image":"docker.io/library/image%d:latest"}`, i)).is(t, 200, a.body)
		pullers[a.body] = true
	}
	crew, pulls := r.crewOf(""), 0
	for _, n := range crew {
		pulls += n.got("POST /images")
	}
	if pulls != 80 || len(pullers) < 3 {
		t.Fatalf("the crew had %d pulls, on %d nodes", pulls, len(pullers))
	}

	stored := []imageView{{"a", 1, "ready", at(1)}, {"b", 1, "ready", at(1)}}
	r.onAll("GET /images", saying(200, stored))
	crew[3].on("GET /images", saying(200, []imageView{{"a", 1, "converting", at(2)}, {"a", 2, "error", at(0)}, {"b", 1, "error", at(0)}}))
	crew[0].crash()
	a := r.ask("GET /images", "").is(t, 200)
	want, _ := json.Marshal([]imageView{{"a", 1, "converting", at(2)}, {"a", 2, "error", at(0)}, stored[1]})
	equal(t, a.body, string(want))
	equal(t, a.header.Get(e2b.HeaderUnreachable), crew[0].ID)
}

func TestADeletionEndsTheWorkOnEveryNodeOfTheCrew(t *testing.T) {
	r := newRig(t, 3)
	for _, route := range []string{"DELETE /images", "DELETE /templates/t"} {
		r.onAll(route, refusing(404, "there is none"))
		r.ask(route, "").is(t, 404, "there is none")
		r.crewOf("")[2].on(route, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(204) })
		r.ask(route, "").is(t, 204)
		equal(t, r.allGot(route), 6)
	}
	r.ask("DELETE /templates/t:default", "").is(t, 200)
	equal(t, r.allGot("DELETE /templates/t:default"), 1)
}
