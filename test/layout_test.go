// Package test holds the rules about the tree as a whole.
package test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// tiers lists the top-level folders. A package imports only from its own folder
// and from lower tiers.
var tiers = [][]string{
	{"test", "cmd"},
	{"cli"},
	{"host", "bench"},
	{"cluster"},
	{"httpapi", "proxy"},
	{"template"},
	{"sandbox"},
	{"snapshot", "image"},
	{"storage", "balloon", "team"},
	{"vmm", "ublk", "pagecache", "ebpf"},
	{"repo"},
	{"layer"},
	{"envd"},
	{"internal"},
}

func place(t *testing.T, pkg string) (folder string, tier int) {
	folder, _, _ = strings.Cut(pkg, "/")
	tier = slices.IndexFunc(tiers, func(folders []string) bool { return slices.Contains(folders, folder) })
	if tier < 0 {
		t.Fatalf("%s has no place in the architecture", pkg)
	}
	return folder, tier
}

func TestImportsPointDown(t *testing.T) {
	out, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "agentenv/...").Output()
	if err != nil || !strings.Contains(string(out), "agentenv/sandbox ") {
		t.Fatalf("go list printed %q, %v", out, err)
	}
	for line := range strings.Lines(string(out)) {
		names := strings.Fields(line)
		pkg := strings.TrimPrefix(names[0], "agentenv/")
		folder, tier := place(t, pkg)
		for _, name := range names[1:] {
			imported, ours := strings.CutPrefix(name, "agentenv/")
			if !ours || imported == "envd/api" { // the contract with the guest is for all
				continue
			}
			switch importedFolder, importedTier := place(t, imported); {
			case importedFolder == folder:
			case importedTier <= tier:
				t.Errorf("%s imports %s, which is not below it", pkg, imported)
			case importedFolder == "envd" && pkg != "cmd/aenv-envd":
				t.Errorf("%s imports %s, which runs only in a guest", pkg, imported)
			}
		}
	}
}
