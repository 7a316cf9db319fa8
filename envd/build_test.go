package envd_test

import (
	"archive/tar"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"agentenv/envd/api"
)

// tarOf holds the named files, which belong to 7:8 and have their names as contents.
func tarOf(t *testing.T, names ...string) string {
	var out strings.Builder
	w := tar.NewWriter(&out)
	for _, name := range names {
		check(t, w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Uid: 7, Gid: 8, Size: int64(len(name))}))
		_, err := io.WriteString(w, name)
		check(t, err)
	}
	check(t, w.Close())
	return out.String()
}

func (g *guest) post(route, body string) reply {
	g.Helper()
	return g.do("POST", route, body, api.ControlHeader, "1")
}

func (g *guest) copy(step api.Copy, context string) reply {
	g.Helper()
	data, err := json.Marshal(step)
	check(g.T, err)
	return g.post(api.RouteCopy+"?copy="+url.QueryEscape(string(data)), context)
}

// access returns the mode and owner of a file on the disk.
func (g *guest) access(name string) string {
	g.Helper()
	var st syscall.Stat_t
	check(g.T, syscall.Lstat(g.root+name, &st))
	return fmt.Sprintf("%o %d:%d", st.Mode&0o7777, st.Uid, st.Gid)
}

func (m *machine) did(calls ...string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Equal(m.calls[max(0, len(m.calls)-len(calls)):], calls)
}

func TestApplyAndAdaptComeBeforeTheRoot(t *testing.T) {
	g := blankGuest(t)
	for _, route := range []string{api.RouteFreeze, api.RouteCopy, api.RouteExport, api.RouteUser, api.RouteWorkdir} {
		g.post(route, "").want(503, "no root disk")
	}
	g.post(api.RouteApply, tarOf(t, "a/b")).want(204, "")
	g.post(api.RouteAdapt, "").want(204, "")
	equal(t, g.get(g.machine.disk+"/a/b"), "a/b")
	equal(t, exists(g.machine.disk+"/home/user"), true)
	g.post(api.RouteApply, tarOf(t, "cut")[:513]).want(400, `entry \"cut\"`)
	equal(t, g.machine.did("mount", "unmount", "mount", "unmount", "mount", "unmount"), true)

	g.control(api.RouteRoot, nil).want(204, "")
	g.post(api.RouteApply, tarOf(t, "late")).want(400, "already")
	g.post(api.RouteAdapt, "").want(400, "already")
}

func TestASenderThatDoesNotListenStillLearnsWhy(t *testing.T) {
	g := blankGuest(t)
	check(t, syscall.Mount("tmpfs", g.machine.disk, "tmpfs", 0, "size=4k"))
	t.Cleanup(func() { check(t, syscall.Unmount(g.machine.disk, 0)) })
	body := tarOf(t, "fits", "overflows") + strings.Repeat("\x00", 64<<20)
	_, r := g.send("127.0.0.1", api.RouteApply, fmt.Sprintf("%s: 1\r\nContent-Length: %d", api.ControlHeader, len(body)), body)
	resp, err := http.ReadResponse(r, nil)
	check(t, err)
	equal(t, resp.StatusCode, 507)
}

func TestAnAbnormalEndFailsAWholeLayer(t *testing.T) {
	g := blankGuest(t)
	layer := tarOf(t, "f")
	c, r := g.send("127.0.0.1", api.RouteApply, api.ControlHeader+": 1\r\nTransfer-Encoding: chunked", fmt.Sprintf("%x\r\n%s\r\n", len(layer), layer))
	check(t, c.CloseWrite())
	resp, err := http.ReadResponse(r, nil)
	check(t, err)
	equal(t, resp.StatusCode, 400)
}

func TestAFreezeLastsAsLongAsItsConnection(t *testing.T) {
	g := newGuest(t)
	freeze := func() io.Closer {
		c, r := g.send("127.0.0.1", api.RouteFreeze, api.ControlHeader+": 1", "")
		resp, err := http.ReadResponse(r, nil)
		check(t, err)
		equal(t, resp.StatusCode, 101)
		return c
	}
	check(t, freeze().Close())
	freeze()
	equal(t, g.machine.did("freeze", "thaw", "freeze"), true)
	g.init(api.Init{})
	eventually(t, "a restore thaws the disk", func() bool { return g.machine.did("thaw") })
}

func TestCopyLooksUpItsNames(t *testing.T) {
	g := newGuest(t)
	context := tarOf(t, "f")
	g.copy(api.Copy{Source: "f", Dest: "in/"}, context).want(204, "")
	equal(t, g.access(g.home+"/in/f"), "644 1234:2345")

	g.init(api.Init{DefaultWorkdir: "/work"})
	for want, step := range map[string]api.Copy{
		"600 0:77":      {Owner: "root:extra", Mode: "0600"},
		"4755 55:55":    {Owner: "55", Mode: "4755"},
		"644 1234:2345": {Owner: "user", KeepOwner: true},
		"644 7:8":       {KeepOwner: true},
	} {
		step.Source, step.Dest = "f", "."
		g.copy(step, context).want(204, "")
		equal(t, g.access("/work/f"), want)
	}
	g.copy(api.Copy{Source: "f", Owner: "user:nobody"}, context).want(400, `no user or group \"user:nobody\"`)
	g.copy(api.Copy{Source: "f", Mode: "u+x"}, context).want(400, "octal")
	g.post(api.RouteCopy, context).want(400, "copy parameter")

	exported := g.post(api.RouteExport+"?path=/work/*", "").want(200, "work/f").body
	g.copy(api.Copy{Source: "/work/*", Dest: "/again"}, exported).want(204, "")
	equal(t, g.get(g.root+"/again"), "f")
	g.copy(api.Copy{Source: "/work/*.a", Dest: "/none/"}, g.post(api.RouteExport+"?path=/work/*.a", "").want(200, "").body).want(204, "")
	equal(t, exists(g.root+"/none"), false)

	check(t, os.Mkdir(g.root+"/work/sub", 0o755))
	exported = g.post(api.RouteExport+"?path=/work", "").want(200, "work/sub").body
	for _, c := range []struct{ owner, want string }{{"", "755 0:0"}, {"55", "755 55:55"}} {
		g.copy(api.Copy{Source: "/work", Dest: "/work", Owner: c.owner}, exported).want(204, "")
		equal(t, g.access("/work/sub"), c.want)
	}
	g.post(api.RouteExport+"?path=/absent", "").want(400, "no file matches")
	g.post(api.RouteExport+"?path=work", "").want(400, "not absolute")
}

func TestUserAndWorkdir(t *testing.T) {
	g := newGuest(t)
	g.post(api.RouteUser+"?name=app:extra", "").want(204, "")
	g.post(api.RouteUser+"?name=a+b", "").want(400, "user's name")
	g.init(api.Init{DefaultUser: "app:extra"})
	g.post(api.RouteWorkdir+"?path=/etc/new/dir", "").want(204, "")
	equal(t, []string{g.access("/etc"), g.access("/etc/new"), g.access("/etc/new/dir")}, []string{"755 0:0", "755 1000:77", "755 1000:77"})
	g.post(api.RouteWorkdir+"?path=/etc/passwd", "").want(400, "not a directory")
	g.post(api.RouteWorkdir+"?path=new", "").want(400, "not absolute")
}

func TestTheRootGetsTheDefaultsThatItLacks(t *testing.T) {
	for user, want := range map[string]string{"42": "42:0", "42:43": "42:43", "user:extra": "1234:77", "app": "1000:1000", "app:ops": "1000:1001"} {
		g := blankGuest(t)
		g.init(api.Init{DefaultUser: user, DefaultWorkdir: "/app/src"})
		g.control(api.RouteRoot, nil).want(204, "")
		equal(t, g.access("/app/src"), "755 "+want)
	}
}

func (g *guest) events() (events []api.Event) {
	g.Helper()
	check(g.T, json.Unmarshal([]byte(g.post(api.RouteEvents, "").want(200, "").body), &events))
	return events
}

func TestEventsAndEndingWithTheProcess(t *testing.T) {
	g := newGuest(t)
	check(t, syscall.Mkfifo(g.home+"/hold", 0o644))
	// The child holds the output until the test is over.
	defer func() { check(t, os.WriteFile(g.home+"/hold", nil, 0)) }()
	const script = "cat hold & exit 3"
	resp := g.sendStream("127.0.0.1", "/process.Process/Start", api.EndWithProcessHeader+": 1\r\n",
		`{"process":{"cmd":"sh","args":["-c","`+script+`"],"envs":{"SECRET":"x"}}}`)
	_, err := io.Copy(io.Discard, resp.Body)
	check(t, err)
	g.sendStream("127.0.0.1", "/process.Process/Start", "", `{"process":{"cmd":"absent"}}`)

	g.init(api.Init{})
	events := g.events()
	equal(t, len(events), 3)
	pid := events[0].Fields["pid"]
	equal(t, events[0].Fields, map[string]string{"command": "sh -c " + script, "pid": pid, "user": "user"})
	equal(t, events[1].Fields, map[string]string{"command": "sh -c " + script, "pid": pid, "exit": "3", "status": "exit status 3"})
	equal(t, events[2].Level+": "+events[2].Message, "error: process did not start")

	g.control(api.RouteInit, api.Init{Clock: api.Clock{UnixNano: 1}, Entropy: []byte("x"), SandboxID: "fork"}).want(204, "")
	equal(t, g.events(), []api.Event{})
}
