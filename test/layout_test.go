// Package test holds the rules about the tree as a whole: which way imports point, what
// each package must say of itself, and that the manual and the dashboard name only what exists.
package test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os/exec"
	"path/filepath"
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

// A name and a few words would say no more than the import path does.
const shortestPackageComment = 12

func TestEveryPackageSaysWhatItIsFor(t *testing.T) {
	comments := map[string]string{}
	for path, text := range files(t, ".go") {
		file, err := parser.ParseFile(token.NewFileSet(), path, text, parser.PackageClauseOnly|parser.ParseComments)
		must(t, err)
		dir, comment := filepath.Dir(path), file.Doc.Text()
		switch {
		case ast.IsGenerated(file):
		case comment != "" && comments[dir] != "":
			t.Errorf("%s has a second package comment", path)
		case comment != "" && file.Name.Name != "main" && !strings.HasPrefix(comment, "Package "+file.Name.Name+" "):
			t.Errorf("the comment of %s does not begin with its package's name", path)
		default:
			comments[dir] += comment
		}
	}
	for dir, comment := range comments {
		if len(strings.Fields(comment)) < shortestPackageComment {
			t.Errorf("%s needs a comment that says what it owns and guarantees, and has %q", dir, comment)
		}
	}
}
