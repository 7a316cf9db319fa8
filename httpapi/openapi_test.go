package httpapi

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"agentenv/internal/testenv"
)

// pathParameter is left nameless, since the file's names are for people.
var pathParameter = regexp.MustCompile(`\{[^}]*\}`)

func TestTheOpenAPIFileHasEveryRouteAndNoOther(t *testing.T) {
	data, err := os.ReadFile("../docs/openapi.yaml")
	testenv.Must(t, err)
	var file struct{ Paths map[string]map[string]any }
	testenv.Must(t, yaml.Unmarshal(data, &file))
	described := map[string]bool{}
	for path, item := range file.Paths {
		delete(item, "parameters")
		if strings.HasPrefix(path, "/nodes") { // a scheduler's
			continue
		}
		for method := range item {
			described[strings.ToUpper(method)+" "+pathParameter.ReplaceAllString(path, "{}")] = true
		}
	}
	for _, r := range slices.Concat(new(server).routes(), new(node).routes(), new(node).probes()) {
		name := r.method + " " + pathParameter.ReplaceAllString(r.path, "{}")
		if !described[name] {
			t.Errorf("docs/openapi.yaml lacks %s %s", r.method, r.path)
		}
		delete(described, name)
	}
	for name := range described {
		t.Errorf("docs/openapi.yaml has %s, which is not served", name)
	}
}
