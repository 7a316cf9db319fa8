package httpapi

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/valyala/fasthttp"

	"agentenv/ebpf"
	"agentenv/internal/testenv"
	"agentenv/repo"
	"agentenv/sandbox"
	"agentenv/sandbox/lineage"
	"agentenv/sandbox/machine"
	"agentenv/snapshot"
	"agentenv/storage"
	"agentenv/team"
	"agentenv/template"
	"agentenv/template/build"
	"agentenv/template/images"
	"agentenv/template/uploads"
	"agentenv/vmm"
)

// noLayers serves snapshots that name none.
type noLayers struct{ *storage.Client }

func (noLayers) Staged() ([]string, error) { return nil, nil }

// storedImage is the least that a library takes for an image.
type storedImage []map[string]any

func (storedImage) Title() string { return "" }

func (i storedImage) Pointers() []snapshot.Pointer {
	return []snapshot.Pointer{{Snapshot: i[0]["snapshot"].(string)}}
}

// world is an API on real stores, with the teams red and blue. Their quotas keep them from needing a guest.
type world struct {
	api  fasthttp.RequestHandler
	keys map[string]string // by team
	// names fills in the ids of what the owner has.
	names *strings.Replacer
}

var (
	tiny     = vmm.Shape{CPUs: 1, MemoryMB: 128}
	someHash = strings.Repeat("a", 64)
)

// newWorld gives each owner a thing of every kind.
func newWorld(t *testing.T, image string, owners ...string) *world {
	return newWorldWith(t, func(*Config) {}, image, owners...)
}

func newWorldWith(t *testing.T, adjust func(*Config), image string, owners ...string) *world {
	ctx, dir, must := t.Context(), t.TempDir(), testenv.Must
	r, err := repo.Open(ctx, repo.Config{Dir: filepath.Join(dir, "repo"), Owner: "here"})
	must(t, err)
	records, err := sandbox.OpenRecords(filepath.Join(dir, "records"))
	must(t, err)
	t.Cleanup(func() { must(t, records.Close()) })
	openStore := func() *snapshot.Store {
		store, err := snapshot.Open(snapshot.Config{Repo: r, Layers: noLayers{}, Staged: t.TempDir(), Node: records.Node(), Tokens: records})
		must(t, err)
		must(t, store.Sweep())
		return store
	}
	must(t, openStore().Close()) // a pause is loaded only from a repository that the node has joined before
	store := openStore()
	t.Cleanup(func() { must(t, store.Close()) })

	cfg := Config{Settings: Settings{Shape: tiny, MaxMemoryMB: 1024}, Key: "k", Snapshots: store, Templates: template.New(store)}
	cfg.Teams, err = team.Open(ctx, r)
	must(t, err)
	t.Cleanup(cfg.Teams.Close)
	w := &world{keys: map[string]string{team.Operator: cfg.Key}}
	for _, name := range []string{"red", "blue"} {
		_, w.keys[name], err = cfg.Teams.CreateKey(ctx, name, "")
		must(t, errors.Join(err, cfg.Teams.SetQuota(ctx, name, map[team.Resource]*int{team.MemoryMB: new(0)})))
	}
	for _, owner := range owners {
		snap, err := store.Add(snapshot.Manifest{ID: "pause", Shape: tiny, DiskMB: images.DefaultDiskMB}, nil)
		must(t, errors.Join(err, snap.Durability.Wait(ctx)))
		_, err = cfg.Templates.For(template.Owner{Team: owner}).Put(template.Ref{Name: "saved"}, snap, template.Build{Sandbox: "box"}, "old")
		must(t, err)
		_, err = cfg.Templates.For(template.Owner{Team: owner}).Put(template.Ref{Name: "built"}, snap, template.Build{})
		must(t, err)
		_, err = snapshot.TeamShelf[storedImage](store, repo.Images, owner).Update(snapshot.Key(image), snap, func(i *storedImage) error {
			*i = storedImage{{"name": image, "diskMB": snap.DiskMB, "snapshot": snap.ID}}
			return nil
		})
		must(t, errors.Join(err, records.Import(sandbox.Record{
			ID: "box", Options: sandbox.Options{Team: owner, Request: sandbox.Request{Key: "used", Time: time.Now()}}, Shape: tiny,
			State: sandbox.Paused, Pointer: snapshot.Pointer{Snapshot: snap.ID}, Lineage: lineage.Path{{Node: "box", ID: "box"}},
		}, sandbox.Record{
			ID: "live", Options: sandbox.Options{Team: owner}, State: sandbox.Running, EndAt: time.Now().Add(time.Hour),
		}, sandbox.Record{ID: "killed", Options: sandbox.Options{Team: owner}, State: sandbox.Lost, EndAt: time.Now()})))
	}
	cfg.Sandboxes, err = sandbox.Open(records, store, machine.New(nil, new(ebpf.Network), store, machine.Pools{}), sandbox.Rates{}, cfg.Teams, nil)
	must(t, err)
	cfg.Uploads, err = uploads.Open(filepath.Join(dir, "uploads"))
	must(t, err)
	t.Cleanup(cfg.Uploads.Close)
	cfg.Images = images.New(images.Config{Snapshots: store, Uploads: cfg.Uploads})
	t.Cleanup(cfg.Images.Close)
	cfg.Builds = build.New(build.Config{Catalog: cfg.Templates, Snapshots: store, Images: cfg.Images, Uploads: cfg.Uploads})
	t.Cleanup(cfg.Builds.Close)
	adjust(&cfg)
	w.api = New(ctx, cfg)

	var begun struct{ BuildID string }
	w.names = strings.NewReplacer()
	for _, owner := range owners {
		w.ask(owner, "PUT /uploads/"+someHash+" files")
		w.ask(owner, "DELETE /sandboxes/killed")
		_, reply := ask(w.api, "POST /v3/templates", `{"name":"built"}`, "X-API-Key", w.keys[owner])
		must(t, json.Unmarshal([]byte(reply), &begun))
	}
	w.names = strings.NewReplacer("BUILT", template.IDOf("built"), "BUILD", begun.BuildID, "HASH", someHash, "IMAGE", image)
	return w
}

// random is what differs from one run to the next.
var random = regexp.MustCompile(`[0-9a-f]{8}-[0-9a-f-]{27}|\?expires=[^"]*`)

// ask sends "METHOD URI BODY KEY", of which the last two may be missing, and returns all of the reply.
func (w *world) ask(as, request string) string {
	parts := append(strings.Fields(w.names.Replace(request)), "", "")
	var c fasthttp.RequestCtx
	c.Request.Header.SetMethod(parts[0])
	c.Request.SetRequestURI(parts[1])
	c.Request.SetBodyString(parts[2])
	c.Request.Header.Set("Idempotency-Key", parts[3])
	c.Request.Header.Set("X-API-Key", w.keys[as])
	w.api(&c)
	return fmt.Sprintf("%d %s %s", c.Response.StatusCode(), c.Response.Header.Peek("X-Total-Running"), random.ReplaceAll(c.Response.Body(), nil))
}

// probes has, for each of a team's routes, requests that name what a world's owner has. The
// owner can tell from each that its things exist, but for those that begin with a hyphen.
var probes = map[string][]string{
	"POST /sandboxes":                      {`/sandboxes {"templateID":"saved"}`},
	"POST /v2/sandboxes":                   {`/v2/sandboxes {"templateID":"BUILT"}`, `/v2/sandboxes {"templateID":"pause"}`, `/v2/sandboxes {} used`},
	"POST /sandboxes-cold":                 {`/sandboxes-cold {"image":"IMAGE"}`},
	"GET /sandboxes":                       {"/sandboxes"},
	"GET /v2/sandboxes":                    {"/v2/sandboxes", "/v2/sandboxes?state=paused"},
	"GET /sandboxes/{id}":                  {"/sandboxes/box", "/sandboxes/box?waitDurable=1"},
	"DELETE /sandboxes/{id}":               {"/sandboxes/box"},
	"POST /sandboxes/{id}/connect":         {"/sandboxes/box/connect"},
	"POST /v2/sandboxes/{id}/connect":      {"/v2/sandboxes/box/connect"},
	"POST /sandboxes/{id}/resume":          {"/sandboxes/box/resume"},
	"POST /sandboxes/{id}/timeout":         {`/sandboxes/live/timeout {"timeout":600}`},
	"POST /sandboxes/{id}/refreshes":       {"/sandboxes/live/refreshes"},
	"PUT /sandboxes/{id}/paused-retention": {`/sandboxes/box/paused-retention {"pausedRetentionSeconds":3600}`},
	"GET /sandboxes/{id}/network":          {"/sandboxes/box/network"},
	"PUT /sandboxes/{id}/network":          {"/sandboxes/box/network"},
	"POST /sandboxes/{id}/pause":           {"/sandboxes/box/pause"},
	"POST /sandboxes/{id}/fork":            {"/sandboxes/box/fork"},
	"POST /sandboxes/{id}/snapshots":       {"/sandboxes/box/snapshots"},
	"POST /sandboxes/{id}/rollback":        {`/sandboxes/box/rollback {"snapshotID":"saved"}`},
	"GET /sandboxes/{id}/logs":             {"/sandboxes/box/logs", "/sandboxes/killed/logs"},
	"GET /v2/sandboxes/{id}/logs":          {"/v2/sandboxes/box/logs", "/v2/sandboxes/killed/logs"},
	"GET /sandboxes/{id}/metrics":          {"/sandboxes/box/metrics"},
	"GET /sandboxes/metrics":               {"-/sandboxes/metrics?sandbox_ids=live"}, // only a guest has any
	"GET /snapshots":                       {"/snapshots", "/snapshots?sandboxID=box"},
	"GET /snapshots/{id:*}":                {"/snapshots/saved", "/snapshots/pause"},
	"POST /snapshots/{id}/export":          {`/snapshots/saved/export {"image":"!"}`},
	"GET /lineage":                         {"/lineage", "/lineage?id=box", "/lineage?id=saved"},

	"GET /templates":                {"/templates"},
	"GET /v2/templates":             {"/v2/templates"},
	"GET /templates/{id}":           {"/templates/BUILT"},
	"GET /templates/aliases/{id:*}": {"/templates/aliases/built"},
	"PATCH /templates/{id}":         {`/templates/built {"public":true}`},
	"PATCH /v2/templates/{id}":      {`/v2/templates/built {"public":true}`},
	"DELETE /templates/{id:*}":      {"/templates/saved", "/templates/BUILT"},
	"GET /templates/{id}/tags":      {"/templates/saved/tags"},
	"POST /templates/tags":          {`/templates/tags {"target":"saved","tags":["new"]}`},
	"DELETE /templates/tags":        {`/templates/tags {"name":"saved","tags":["old"]}`},

	"POST /v3/templates":                        {`/v3/templates {"name":"BUILT"}`},
	"POST /v2/templates":                        {`/v2/templates {"name":"BUILT"}`},
	"GET /templates/{id}/files/{hash}":          {"/templates/BUILT/files/HASH"},
	"POST /v2/templates/{id}/builds/{build}":    {"/v2/templates/BUILT/builds/BUILD"},
	"GET /templates/{id}/builds/{build}/status": {"/templates/BUILT/builds/BUILD/status"},
	"GET /templates/{id}/builds/{build}/logs":   {"/templates/BUILT/builds/BUILD/logs"},
	"PUT /uploads/{hash}":                       {"-/uploads/HASH other"},
	"HEAD /uploads/{hash}":                      {"/uploads/HASH"},

	"POST /images":   {`/images {"image":"IMAGE","upload":"HASH"}`},
	"GET /images":    {"/images", "/images?image=IMAGE"},
	"DELETE /images": {"/images?image=IMAGE"},

	"GET /quota": {"/quota"},
}

// belongings describes all that a team has.
func (w *world) belongings(as string) (all []string) {
	for _, path := range []string{"/v2/sandboxes", "/v2/sandboxes/box/logs", "/snapshots", "/templates", "/images", "/templates/BUILT/builds/BUILD/status"} {
		all = append(all, w.ask(as, "GET "+path))
	}
	return all
}

func TestNoRouteCrossesTeams(t *testing.T) {
	registry := httptest.NewServer(http.NotFoundHandler())
	defer registry.Close()
	image := registry.Listener.Addr().String() + "/private:1"
	worlds := func(t *testing.T) (red, operator, empty *world) {
		return newWorld(t, image, "red"), newWorld(t, image, team.Operator), newWorld(t, image)
	}
	red, operator, empty := worlds(t)
	for _, route := range new(server).routes() {
		requests := probes[route.method+" "+route.path]
		if len(requests) == 0 {
			t.Errorf("%s %s has no probe", route.method, route.path)
		}
		for _, request := range requests {
			request, blind := strings.CutPrefix(request, "-")
			request = route.method + " " + request
			t.Run(request, func(t *testing.T) {
				red, operator, empty := red, operator, empty
				if route.method != get {
					red, operator, empty = worlds(t)
				}
				for owner, full := range map[string]*world{"red": red, team.Operator: operator} {
					empty.names = full.names
					before := full.belongings(owner)
					if got, want := full.ask("blue", request), empty.ask("blue", request); got != want {
						t.Errorf("blue gets %s\nand without what %q has, %s", got, owner, want)
					}
					if after := full.belongings(owner); !slices.Equal(before, after) {
						t.Errorf("what %q has was %s\nand is now %s", owner, before, after)
					}
				}
				empty.names = red.names
				if got := red.ask("red", request); got == empty.ask("red", request) && !blind {
					t.Errorf("the probe finds nothing even for its owner: %s", got)
				}
			})
		}
	}
}

func TestEveryRouteNeedsAKeyAndTheNodesNeedTheOperators(t *testing.T) {
	w, parameter := newWorld(t, ""), regexp.MustCompile(`{.*?}`)
	w.keys["stranger"] = team.NewSecret()
	want := func(status, as string, routes []route) {
		for _, route := range routes {
			request := route.method + " " + parameter.ReplaceAllString(route.path, "red")
			if got := w.ask(as, request); !strings.HasPrefix(got, status) {
				t.Errorf("%s as %s: got %s, want %s", request, as, got, status)
			}
		}
	}
	all := slices.Concat(new(server).routes(), new(node).routes())
	want("401", "nobody", all)
	want("401", "stranger", all)
	want("403", "red", new(node).routes())
}

func TestAnUploadsLinkIsItsKeys(t *testing.T) {
	w := newWorld(t, "")
	var link struct{ URL string }
	var red, blue [1]team.Key
	for request, into := range map[[2]string]any{
		{"red", "/templates/a/files/" + someHash}: &link, {team.Operator, "/keys?team=red"}: &red, {team.Operator, "/keys?team=blue"}: &blue,
	} {
		_, reply := ask(w.api, "GET "+request[1], "", "X-API-Key", w.keys[request[0]])
		testenv.Must(t, json.Unmarshal([]byte(reply), into))
	}
	signed := strings.TrimPrefix(link.URL, "http://")
	for _, step := range [][3]string{
		{"401", "nobody", "PUT " + strings.Replace(signed, red[0].ID, blue[0].ID, 1)},
		{"401", "nobody", "PUT " + strings.Replace(signed, red[0].ID, "", 1)},
		{"401", "nobody", "PUT " + strings.Replace(signed, "/uploads/"+someHash, "/sandboxes/box/network", 1)},
		{"204", "nobody", "PUT " + signed},
		{"204", "red", "HEAD /uploads/HASH"},
		{"404", "blue", "HEAD /uploads/HASH"},
		{"404", team.Operator, "HEAD /uploads/HASH"},
		{"400", team.Operator, "DELETE /keys/" + w.keys["red"]},
		{"204", team.Operator, "DELETE /keys/" + red[0].ID},
		{"401", "nobody", "PUT " + signed},
		{"401", "red", "HEAD /uploads/HASH"},
	} {
		if got := w.ask(step[1], step[2]); !strings.HasPrefix(got, step[0]) {
			t.Errorf("%s as %q: got %s, want %s", step[2], step[1], got, step[0])
		}
	}
}

func TestRepliesAreKeptByTeam(t *testing.T) {
	w := newWorld(t, "")
	for _, as := range []string{"red", "blue", team.Operator} {
		if got := w.ask(as, `POST /v2/sandboxes {"templateID":"of-`+as+`"} same`); !strings.Contains(got, `\"of-`+as+`\"`) {
			t.Errorf("%q got %s", as, got)
		}
	}
}

func TestBadQuotasChangeNothing(t *testing.T) {
	w := newWorld(t, "")
	for request, want := range map[string]string{
		`red {"memoryMB":5,"cpus":1}`: `not \"cpus\"`, `red {"templates":-1}`: "templates must be", `red {"memoryMB":"1G"}`: "400", `green {}`: "404",
	} {
		if got := w.ask(team.Operator, "PATCH /quotas/"+request); !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", request, got, want)
		}
	}
	if got := w.ask("red", "GET /quota"); !strings.Contains(got, `"limits":{"memoryMB":0}`) {
		t.Errorf("the quota is %s", got)
	}
}
