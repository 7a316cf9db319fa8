package bundle

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"agentenv/internal/testenv"
)

var must = testenv.Must

// tree makes a directory. A name that ends in / is a directory, and content that starts with -> a link.
func tree(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		if target, ok := strings.CutPrefix(content, "->"); ok {
			must(t, os.Symlink(target, path))
		} else if strings.HasSuffix(name, "/") {
			must(t, os.MkdirAll(path, 0o755))
		} else {
			must(t, errors.Join(os.WriteFile(path, []byte(content), 0o644), os.Chmod(path, 0o644)))
		}
	}
	return dir
}

func choose(t *testing.T, dir string, s Selection) (*Bundle, error) {
	c, err := Open(dir, filepath.Join(dir, "Dockerfile.dockerignore"), filepath.Join(dir, ".dockerignore"))
	if err != nil {
		return nil, err
	}
	return c.Select(t.Context(), s)
}

func from(sources ...string) Selection { return Selection{Sources: sources} }

// describe gives a bundle's source and entries, or the error.
func describe(t *testing.T, dir string, s Selection) string {
	b, err := choose(t, dir, s)
	if err != nil {
		return "error: " + strings.ReplaceAll(err.Error(), dir+"/", "")
	} else if b == nil {
		return "nothing"
	}
	var data bytes.Buffer
	must(t, b.WriteTar(t.Context(), &data, io.Discard))
	out := b.Source + ":"
	for in := tar.NewReader(&data); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			return out
		}
		must(t, err)
		content, _ := io.ReadAll(in)
		switch {
		case h.Name == ".":
		case h.Typeflag == tar.TypeDir:
			out += " " + h.Name + "/"
		case h.Linkname != "":
			out += " " + h.Name + "->" + h.Linkname
		default:
			out += fmt.Sprintf(" %s=%s", h.Name, content)
			if h.Mode != 0o644 || h.Uid != 0 {
				out += fmt.Sprintf("(%o %d)", h.Mode, h.Uid)
			}
		}
	}
}

func check(t *testing.T, got, want string) {
	t.Helper()
	if got != want && (!strings.HasPrefix(want, "error") || !strings.HasPrefix(got, want)) {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestSourcesAreNamedAsInTheDestination(t *testing.T) {
	dir := tree(t, map[string]string{
		"a.txt": "A", "b.txt": "B", "é [1].md": "E", "empty/": "", "src/main.go": "M", "src/sub/x.go": "X", "src/sub/y.txt": "Y",
		"src/link": "->main.go", "alias": "->src/main.go", "current": "->src/sub", "out": "->" + t.TempDir(), "broken": "->nowhere",
	})
	for _, c := range []struct {
		s    Selection
		want string
	}{
		{from("a.txt"), "a.txt: a.txt=A"},
		{from("/src/main.go"), "main.go: main.go=M"},
		{from("../a.txt"), "a.txt: a.txt=A"},
		{from("src"), ".: link->main.go main.go=M sub/ sub/x.go=X sub/y.txt=Y"},
		{from("empty/"), ".:"},
		{from("a.txt", "src/sub/", "src/main.go"), ".: a.txt=A x.go=X y.txt=Y main.go=M"},
		{from("*.txt"), ".: a.txt=A b.txt=B"},
		{from("a.*"), "a.txt: a.txt=A"},
		{from("*/sub"), ".: x.go=X y.txt=Y"},
		{from("src/*/*.go", "none*"), "x.go: x.go=X"},
		{from("é [[]1].md"), "é [1].md: é [1].md=E"},
		{from("none*"), "nothing"},
		{from("alias"), "alias: alias=M"},
		{from("current"), ".: x.go=X y.txt=Y"},
		{from("missing"), "error: missing is not in the build context"},
		{from("broken"), "error: broken is not in the build context"},
		{from("out"), "error: out leads out of the build context"},
		{from("a["), "error: a[: syntax error in pattern"},
		{Selection{Inline: []File{{"EOF", "hi"}}}, "EOF: EOF=hi"},
		{Selection{Sources: []string{"src"}, Exclude: []string{"**/*.go", "link"}}, ".: sub/ sub/y.txt=Y"},
		{Selection{Sources: []string{"a.*"}, Exclude: []string{"*.txt"}}, "nothing"},
		{Selection{Sources: []string{"a.txt", "src/sub/x.go"}, Parents: true}, ".: a.txt=A src/ src/sub/ src/sub/x.go=X"},
		{Selection{Sources: []string{"./src/./sub/*.txt"}, Parents: true}, ".: sub/ sub/y.txt=Y"},
		{Selection{Sources: []string{"src/**/x.go"}, Parents: true}, ".: src/ src/sub/ src/sub/x.go=X"},
		{Selection{Sources: []string{"a.txt"}, Chmod: "+x,o-r"}, "a.txt: a.txt=A(751 0)"},
		{Selection{Sources: []string{"a.txt"}, Chmod: "rwx"}, "error: --chmod=rwx is not a mode"},
	} {
		check(t, describe(t, dir, c.s), c.want)
	}
}

func TestIgnoreFiles(t *testing.T) {
	const rules = "# secrets\n.*\n**/*.log\n/vendor/\n!vendor/deep/keep\n"
	utf16 := "\xff\xfe" + strings.Join(strings.Split(strings.ReplaceAll(rules, "\n", "\r\n"), ""), "\x00") + "\x00"
	for _, saved := range []string{rules, "\ufeff" + strings.ReplaceAll(rules[10:], "\n", "\r\n"), strings.ReplaceAll(rules, "\n", "\r"), utf16} {
		dir := tree(t, map[string]string{".dockerignore": saved, ".env": "S", "app/a.log": "L", "app/a.py": "A", "peek": "->.env",
			"vendor/big/x": "X", "vendor/deep/drop": "D", "vendor/deep/keep": "K", "vendor/other": "O"})
		check(t, describe(t, dir, from(".")), ".: app/ app/a.py=A peek->.env vendor/ vendor/deep/ vendor/deep/keep=K")
		check(t, describe(t, dir, from("app/*")), "a.py: a.py=A")
		check(t, describe(t, dir, from("vendor")), ".: deep/ deep/keep=K")
		check(t, describe(t, dir, from(".env")), "error: .env is ignored by .dockerignore")
		check(t, describe(t, dir, from("peek")), "error: .env is ignored by .dockerignore")
		check(t, describe(t, dir, from("vendor/big/x")), "error: vendor/big/x is ignored by .dockerignore")
	}
	dir := tree(t, map[string]string{".dockerignore": "a", "Dockerfile.dockerignore": "*\n!a", "a": "A", "b": "B"})
	check(t, describe(t, dir, from(".")), ".: a=A")
	dir = tree(t, map[string]string{".dockerignore": "a\n\n[z\n"})
	check(t, describe(t, dir, from(".")), `error: .dockerignore:3: "[z": syntax error in pattern`)
}

func TestArchivesAreUnpackedByContent(t *testing.T) {
	files := tree(t, map[string]string{"d/f": "F", "d/s": "->f"})
	must(t, os.Link(filepath.Join(files, "d/f"), filepath.Join(files, "d/h")))
	dir := tree(t, map[string]string{"fake.tar.gz": "text", "empty.tar": ""})
	for _, compression := range []string{"--no-auto-compress", "--gzip", "--xz", "--zstd", "--bzip2"} {
		if _, err := exec.LookPath(compression[2:]); err != nil && compression != "--no-auto-compress" {
			t.Log(err)
			continue
		}
		archive := filepath.Join(dir, "archive")
		must(t, exec.Command("tar", compression, "--sort=name", "--owner=7", "-C", files, "-cf", archive, ".").Run())
		add := Selection{Sources: []string{"archive"}, Unpack: true}
		check(t, describe(t, dir, add), ".: d/ d/f=F(644 7) d/h->d/f d/s->f")
		if b, _ := choose(t, dir, add); !b.HasOwners {
			t.Error("its owners were not noticed")
		}
		if b, _ := choose(t, dir, from("archive")); b.Source != "archive" || b.HasOwners {
			t.Errorf("COPY made %+v of an archive", b)
		}
	}
	check(t, describe(t, dir, Selection{Sources: []string{"fake.tar.gz", "empty.tar"}, Unpack: true}), ".: fake.tar.gz=text empty.tar=")

	var data bytes.Buffer
	w := tar.NewWriter(&data)
	must(t, w.WriteHeader(&tar.Header{Name: "../../up", Mode: 0o644}))
	must(t, w.WriteHeader(&tar.Header{Name: "/big", Mode: 0o644, Size: 2}))
	dir = tree(t, map[string]string{"whole": data.String() + "ab" + strings.Repeat("\x00", 510), "cut": data.String() + "a"})
	check(t, describe(t, dir, Selection{Sources: []string{"whole"}, Unpack: true}), ".: up= big=ab")
	check(t, describe(t, dir, Selection{Sources: []string{"cut"}, Unpack: true}), "error: unpack cut: big: unexpected EOF")
}

func TestHashFollowsNamesModesAndContents(t *testing.T) {
	later := time.Now().Add(time.Hour)
	for name, c := range map[string]struct {
		change func() error
		same   bool
	}{
		"time":    {func() error { return os.Chtimes("a", later, later) }, true},
		"ignored": {func() error { return os.WriteFile("x.log", nil, 0o644) }, true},
		"content": {func() error { return os.WriteFile("a", []byte("B"), 0o644) }, false},
		"longer":  {func() error { return os.WriteFile("a", []byte("AA"), 0o644) }, false},
		"mode":    {func() error { return os.Chmod("a", 0o755) }, false},
		"name":    {func() error { return os.Rename("a", "b") }, false},
		"link":    {func() error { return errors.Join(os.Remove("l"), os.Symlink("b", "l")) }, false},
		"new dir": {func() error { return os.Mkdir("d", 0o755) }, false},
	} {
		files := map[string]string{"a": "A", "l": "->a", ".dockerignore": "*.log"}
		t.Chdir(tree(t, files))
		before, err := choose(t, ".", from("."))
		must(t, errors.Join(err, c.change()))
		after, err := choose(t, ".", from("."))
		must(t, err)
		if (before.Hash == after.Hash) != c.same {
			t.Errorf("%s: the hash was %s and is %s", name, before.Hash, after.Hash)
		}
		if err := before.WriteTar(t.Context(), io.Discard, io.Discard); errors.Is(err, ErrChanged) == c.same {
			t.Errorf("%s: writing what was hashed before gave %v", name, err)
		}
		if elsewhere, _ := choose(t, tree(t, files), from(".")); elsewhere.Hash != before.Hash {
			t.Errorf("%s: another checkout has another hash", name)
		}
	}
}

func TestLargeFilesAreStreamed(t *testing.T) {
	dir := tree(t, map[string]string{"big": ""})
	must(t, os.Truncate(filepath.Join(dir, "big"), 64<<20))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	b, err := choose(t, dir, from("."))
	must(t, err)
	must(t, b.WriteTar(t.Context(), io.Discard, io.Discard))
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; b.Size != 64<<20 || allocated > 4<<20 {
		t.Errorf("%d bytes were allocated for a bundle of %d", allocated, b.Size)
	}
}
