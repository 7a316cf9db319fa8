package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"agentenv/internal/e2b"
)

// send makes a request as it is given, and returns the reply with its body read.
func (s *server) send(method, path, body string, headers ...string) (*http.Response, string) {
	s.t.Helper()
	req, err := http.NewRequestWithContext(s.t.Context(), method, s.URL+path, strings.NewReader(body))
	must(s.t, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host = req.Header.Get("Host")
	resp, err := s.HTTP.Do(req)
	must(s.t, err)
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	must(s.t, err)
	return resp, string(reply)
}

func (s *server) wantError(status int, text, method, path, body string, headers ...string) {
	s.t.Helper()
	resp, reply := s.send(method, path, body, headers...)
	var failure e2b.Error
	if json.Unmarshal([]byte(reply), &failure) != nil || resp.StatusCode != status || failure.Code != status || !strings.Contains(failure.Message, text) {
		s.t.Errorf("%s %.80s %.80s: got %d %.300s, want %d with %q", method, path, body, resp.StatusCode, reply, status, text)
	}
}

func TestBadRequestsChangeNothing(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	b := s.create(nil)
	before := b.info()
	with := func(fields string) string { return `{"templateID":"base",` + fields + `}` }
	for _, c := range []struct {
		status              int
		text, request, body string
	}{
		{400, "templateID is required", "POST /sandboxes", ""},
		{400, "not JSON", "POST /v2/sandboxes", `{"templateID":`},
		{400, "not JSON", "POST /v2/sandboxes", `{"templateID":"base"} trailing`},
		{400, "not UTF-8", "POST /v2/sandboxes", with("\"metadata\":{\"a\":\"\xff\"}")},
		{400, "the body has array", "POST /v2/sandboxes", `[]`},
		{400, "timeout has string", "POST /v2/sandboxes", with(`"timeout":"60"`)},
		{400, "timeout has number 1.5", "POST /v2/sandboxes", with(`"timeout":1.5`)},
		{400, "timeout must be", "POST /v2/sandboxes", with(`"timeout":-1`)},
		{400, "timeout must be", "POST /v2/sandboxes", with(`"timeout":99999999999`)},
		{400, "has number where a string", "POST /v2/sandboxes", with(`"metadata":{"a":1}`)},
		{400, "metadata is", "POST /v2/sandboxes", with(`"metadata":{"a":"` + strings.Repeat("x", 70000) + `"}`)},
		{400, "reserved", "POST /v2/sandboxes", with(`"metadata":{"aenv.imgae":"debian"}`)},
		{400, "whole number", "POST /v2/sandboxes", with(`"metadata":{"aenv.memoryMB":"1G"}`)},
		{400, "memoryMB must be", "POST /v2/sandboxes", with(`"metadata":{"aenv.memoryMB":"99999999"}`)},
		{400, "keeps its disk", "POST /v2/sandboxes", with(`"metadata":{"aenv.diskSizeMB":"100"}`)},
		{400, "names both", "POST /v2/sandboxes", `{"templateID":"mine","metadata":{"aenv.image":"localhost:1/a"}}`},
		{400, "image is required", "POST /sandboxes-cold", `{"cpuCount":1}`},
		{400, "diskSizeMB must be", "POST /sandboxes-cold", `{"image":"localhost:1/a","diskSizeMB":1}`},
		{400, "No Such", "POST /images", `{"image":"No Such"}`},
		{400, "not been uploaded", "POST /images", `{"image":"a","upload":"` + strings.Repeat("0", 64) + `"}`},
		{400, "64 lowercase hex", "PUT /uploads/..%2Fapi-key", "x"},
		{404, "not stored", "DELETE /images?image=nosuch", ""},
		{400, "built-in", "POST /v3/templates", `{"name":"base"}`},
		{400, "the tag", "POST /v3/templates", `{"name":"a","tags":["a b"]}`},
		{400, "cpuCount must be", "POST /v3/templates", `{"name":"a","cpuCount":0}`},
		{404, "build not found", "GET /templates/a/builds/b/status", ""},
		{400, "built-in", "POST /templates/tags", `{"target":"base","tags":["a"]}`},
		{404, "not found", "POST /templates/tags", `{"target":"nosuch","tags":["a"]}`},
		{400, "cannot be removed", "DELETE /templates/tags", `{"name":"a","tags":["default"]}`},
		{404, "not found", "GET /templates/aliases/nosuch", ""},
		{400, "A=…", "POST /v2/sandboxes", with(`"envVars":{"A=B":""}`)},
		{400, "NUL", "POST /v2/sandboxes", with(`"envVars":{"A":"\u0000"}`)},
		{400, "autoResume", "POST /v2/sandboxes", with(`"autoPause":false,"autoResume":{"enabled":true}`)},
		{400, "autoPauseMemory", "POST /v2/sandboxes", with(`"autoPauseMemory":false`)},
		{400, "invalid denied CIDR site.test", "POST /v2/sandboxes", with(`"network":{"denyOut":["site.test"]}`)},
		{400, "denyOut has string", "POST /v2/sandboxes", with(`"network":{"denyOut":"0.0.0.0/0"}`)},
		{400, "ALL_TRAFFIC", "POST /v2/sandboxes", with(`"network":{"allowOut":["site.test"]}`)},
		{400, "network.dnsServers", "POST /v2/sandboxes", with(`"network":{"dnsServers":["192.0.2.1"]}`)},
		{400, "sendLimitMbps must be", "POST /v2/sandboxes", with(`"metadata":{"aenv.sendLimitMbps":"-1"}`)},
		{400, "volumeMounts", "POST /v2/sandboxes", with(`"volumeMounts":[{"name":"a","path":"/a"}]`)},
		{400, "mcp", "POST /v2/sandboxes", with(`"mcp":{"search":{}}`)},
		{400, "cpuCount must be", "POST /v2/sandboxes", with(`"cpuCount":33`)},
		{404, "nosuch", "POST /v2/sandboxes", `{"templateID":"nosuch"}`},
		{404, "does not exist", "POST /v2/sandboxes", `{"templateID":"base:v2"}`},
		{404, "template not found", "POST /v2/sandboxes", `{"templateID":"../../etc"}`},
		{413, "1 MiB", "POST /v2/sandboxes", with(`"padding":"` + strings.Repeat("x", 2<<20) + `"`)},

		{400, "from 3600", "POST /v2/sandboxes", with(`"pausedRetentionSeconds":60`)},
		{400, "from 1 to", "POST /v2/sandboxes", with(`"metadata":{"aenv.pausedRetentionSeconds":"0"}`)},
		{400, "whole number or null", "PUT @/paused-retention", `{"pausedRetentionSeconds":"1h"}`},
		{400, "is required", "PUT @/paused-retention", `{}`},
		{400, "dryRun has string", "POST /storage/gc", `{"dryRun":"yes"}`},
		{400, "keeps its shape", "POST @/connect", `{"cpuCount":31}`},
		{400, "invalid template name", "POST @/snapshots", `{"name":"a b"}`},
		{400, "built-in", "POST @/snapshots", `{"name":"Base"}`},
		{400, "count must be", "POST @/fork", `{"count":0}`},
		{400, "count must be", "POST @/fork", `{"count":101}`},
		{400, "timeout is required", "POST @/timeout", `{}`},
		{409, "already running", "POST @/resume", `{}`},
		{400, "waitDurable", "GET @?waitDurable=soon", ""},
		{400, "invalid denied CIDR", "PUT @/network", `{"denyOut":["192.0.2.0/33"]}`},
		{400, "receiveLimitMbps must be", "PUT @/network", `{"receiveLimitMbps":4294967296}`},
		{400, "network.egressProxy", "PUT @/network", `{"egressProxy":{"address":"192.0.2.1:1080"}}`},
		{404, "not found", "PUT /sandboxes/nosuch/network", `{}`},
		{404, "not found", "GET /sandboxes/nosuch/network", ""},
		{405, "does not take", "PATCH @", ""},
		{404, "not found", "GET /sandboxes/nosuch", ""},
		{404, "not found", "DELETE /sandboxes/%00", ""},
		{404, "no route", "GET /nothing", ""},
		{400, "limit", "GET /v2/sandboxes?limit=0", ""},
		{400, "state", "GET /v2/sandboxes?state=asleep", ""},
		{400, "nextToken", "GET /v2/sandboxes?nextToken=x", ""},
		{400, "metadata", "GET /v2/sandboxes?metadata=novalue", ""},
		{400, "built-in", "DELETE /templates/base", ""},
		{404, "not found", "DELETE /templates/default%2Fnosuch%3Adefault", ""},
		{400, "volumes", "POST /volumes", `{"name":"a"}`},
	} {
		method, path, _ := strings.Cut(strings.Replace(c.request, "@", b.Path(), 1), " ")
		s.wantError(c.status, c.text, method, path, c.body, "X-API-Key", s.Key)
	}
	s.wantError(401, "missing", "DELETE", b.Path(), "")
	s.wantError(401, "wrong", "GET", "/v2/sandboxes", "", "X-API-Key", s.Key+"0")
	s.wantError(401, "signature", "PUT", "/uploads/"+strings.Repeat("0", 64)+"?expires=9999999999&signature=00", "x")
	s.wantError(431, "headers", "GET", "/v2/sandboxes", "", "Padding", strings.Repeat("x", 40000))

	equal(t, s.list(""), []string{b.ID})
	equal(t, b.info(), before)
	_, snapshots := s.send("GET", "/snapshots", "", "X-API-Key", s.Key)
	equal(t, snapshots, "[]")
}

func TestRoutes(t *testing.T) {
	slowInLab(t)
	s := newServer(t)
	status := func(method, path, body string) int {
		resp, _ := s.send(method, path, body, "X-API-Key", s.Key)
		return resp.StatusCode
	}
	// The first form of create, with unknown fields and known ones that ask for nothing.
	old := box{s: s}
	s.call("POST", "/sandboxes", json.RawMessage(`{"templateID":"BASE:default","secure":true,"novel":[1],"mcp":null,"iam":{"tokens":{}},
		"volumeMounts":[],"allow_internet_access":true,"autoPauseMemory":true,"network":{"allowOut":[],"rules":{},"maskRequestHost":""}}`), &old.Sandbox)
	var times struct{ StartedAt, EndAt time.Time }
	s.call("GET", old.Path(), nil, &times)
	equal(t, times.EndAt.Sub(times.StartedAt), 15*time.Second)
	old.resume()

	equal(t, status("POST", old.Path()+"/connect", `{"timeout":3600}`), 200)
	equal(t, status("POST", old.Path()+"/pause", ""), 204)
	for route, want := range map[string]int{"/pause": 409, "/fork": 409, "/snapshots": 404, "/timeout": 404} {
		equal(t, status("POST", old.Path()+route, `{"timeout":60}`), want)
	}
	equal(t, status("POST", old.Path()+"/resume", `{"timeout":3600}`), 201)
	old.pause()
	equal(t, status("POST", "/v2"+old.Path()+"/connect", ""), 201)
	old.pause()

	second, third := s.create(object{"metadata": object{"a b": "c&d"}}), s.create(nil)
	equal(t, s.list("order=asc"), []string{old.ID, second.ID, third.ID})
	equal(t, s.list("metadata=a%252520b%3Dc%252526d"), []string{second.ID})
	equal(t, s.list("state=paused&template=base"), []string{old.ID})
	var running []info
	s.call("GET", "/sandboxes", nil, &running)
	equal(t, len(running), 2)
	resp, _ := s.send("GET", "/v2/sandboxes?limit=1", "", "X-API-Key", s.Key)
	third.kill() // the item that the token names may go between pages
	equal(t, s.list("nextToken="+resp.Header.Get("X-Next-Token")), []string{second.ID, old.ID})

	// A name that is used again stands for the newer snapshot, and tags stand apart.
	for _, step := range [][2]string{{"one", "best"}, {"two", "best"}, {"three", "default/best:v3"}} {
		second.run("echo " + step[0] + " >note")
		second.post("/snapshots", object{"name": step[1]})
	}
	second.kill()
	s.restart()
	equal(t, s.create(object{"templateID": "best:v3"}).run("cat note"), "three")
	equal(t, status("DELETE", "/templates/default%2Fbest%3Av3", ""), 204)
	clone := s.create(object{"templateID": "best"})
	equal(t, status("DELETE", "/templates/best", ""), 204)
	clone.pause()
	clone.resume()
	equal(t, clone.run("cat note"), "two")
}
