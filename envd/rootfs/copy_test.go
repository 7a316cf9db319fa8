package rootfs

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"
)

func copyStep(source, dest string) Copy {
	return Copy{Source: source, Dest: dest, IntoDir: strings.HasSuffix(dest, "/"), Owner: Owner{7, 8}}
}

func TestCopyPlacesFiles(t *testing.T) {
	for _, c := range []struct{ name, disk, context, source, dest, want string }{
		{"a file to a name", "", "s/f=1", "s/f", "/p/g", "p/ p/g=1"},
		{"a file over a file", "g=0 other#g", "f=1", "./f", "/g", "g=1 other=0"},
		{"a file to a slash", "", "s/f=1", "s/f", "/p/", "p/ p/f=1"},
		{"a file into a directory", "p/", "f=1", "f", "/p", "p/ p/f=1"},
		{"a file into a link to a directory", "p/ l>/p", "f=1", "f", "/l", "l>/p p/ p/f=1"},
		{"a link stays one", "", "l>absent", "l", "/m", "m>absent"},
		{"a directory merges", "p/keep p/d/f=0", "s/ s/d/ s/d/f=1 s/l>d s/h#s/d/f", "s/", "/p", "p/ p/d/ p/d/f=1 p/h=1 p/keep= p/l>d"},
		{"an empty directory", "", "s/", "s", "/p", "p/"},
		{"a directory that the tar only implies", "", "s/f", "s", "/p", "p/ p/f="},
		{"the whole context", "", "./ f .wh.f", ".", "/p", "p/ p/.wh.f= p/f="},
		{"the whole context, of one file", "", "f", ".", "/p", "p/ p/f="},
		{"through links to directories", "usr/bin/ bin>usr/bin", "r/ r/bin/ r/bin/f", "r", "/", "bin>usr/bin usr/ usr/bin/ usr/bin/f="},
		{"only the source", "", "s2/g s/ s/f t", "s", "/p", "p/ p/f="},
		{"one match", "", "t/a.jar=1", "t/*.jar", "/app.jar", "app.jar=1"},
		{"one match to a slash", "", "t/a.jar", "t/*.jar", "/p/", "p/ p/a.jar="},
		{"several matches", "", "t/a=1 t/b#t/a t/c", "t/?", "/p", "p/ p/a=1 p/b=1 p/c="},
		{"matches keep their paths", "", "s/d/a.js", "s/**/*.js", "/p", "p/ p/d/ p/d/a.js="},
		{"matches that are directories", "", "s/a/ s/a/f s/b", "s/{a,b}", "/p", "p/ p/a/ p/a/f= p/b="},
		{"a name that looks like a glob", "", "s/[id]/ s/[id]/f", "s/[id]", "/p", "p/ p/f="},
		{"an escaped name", "", "s/[id]/ s/[id]/f", `s/\[id\]`, "/p", "p/ p/f="},
	} {
		t.Run(c.name, func(t *testing.T) {
			d := newDisk(t, entries(c.disk)...)
			check(t, d.Copy(copyStep(c.source, c.dest), archive(t, entries(c.context)...)))
			equal(t, d.listing(), c.want)
		})
	}
}

func TestCopyRefusals(t *testing.T) {
	for _, c := range []struct{ disk, context, source, dest, want string }{
		{"", "other", "s", "/p", `no file matches "s"`},
		{"", "other", "s/*", "/p", `no file matches "s/*"`},
		{"", "", "s", "/p", `no file matches "s"`},
		{"p", "a b", "*", "/p", "several files match, and /p is not a directory"},
		{"p", "s/ s/f", "s", "/p", "enter /p: not a directory"},
		{"p", "f", "f", "/p/", "enter /p: not a directory"},
		{"p/f/x", "s/ s/f", "s", "/p", "/p/f is a directory"},
		{"", "t s/ s/f#t", "s", "/p", `hard link to "t"`},
	} {
		d := newDisk(t, entries(c.disk)...)
		refused(t, d.Copy(copyStep(c.source, c.dest), archive(t, entries(c.context)...)), connect.CodeInvalidArgument, c.want)
	}
}

func TestCopySetsOwnersAndModes(t *testing.T) {
	d := newDisk(t, entries("p/etc/")...)
	context := append(entries("./ etc/ etc/f new/ new/f l>new"), ping)
	check(t, d.Copy(copyStep(".", "/p"), archive(t, context...)))
	step := copyStep(".", "/made/q")
	step.Mode = new(uint32(0o710))
	check(t, d.Copy(step, archive(t, context...)), d.Copy(copyStep("?", "/two"), archive(t, entries("a b")...)))
	for name, want := range map[string]string{
		"p": "755 0:0", "p/etc": "755 0:0", "p/etc/f": "644 7:8", "p/new": "755 7:8", "p/l": "777 7:8", "p/bin/ping": "6751 7:8",
		"made": "755 7:8", "made/q": "710 7:8", "made/q/new/f": "710 7:8", "two": "755 7:8",
	} {
		equal(t, name+" "+d.access(name), name+" "+want)
	}
	equal(t, d.stat("p/new").Mtim.Nano(), epoch.UnixNano())
	equal(t, d.stat("p/etc").Mtim.Nano() > epoch.UnixNano(), true)
}

func TestANamedOwnerGetsDirectoriesThatExist(t *testing.T) {
	d := newDisk(t, entries("p/a/b/ p/a/old p/other/ p/l>/elsewhere elsewhere/")...)
	step := copyStep("s", "/p")
	step.OwnExisting = true
	check(t, d.Copy(step, archive(t, entries("s/ s/a/ s/a/b/ s/l/ s/l/f")...)))
	for name, want := range map[string]string{
		"p": "755 0:0", "p/a": "755 7:8", "p/a/b": "755 7:8", "p/a/old": "644 0:0", "p/other": "755 0:0",
		"elsewhere": "755 0:0", "elsewhere/f": "644 7:8",
	} {
		equal(t, name+" "+d.access(name), name+" "+want)
	}
}

func TestCopyAndExportSeeBeneathMounts(t *testing.T) {
	d := newDisk(t, entries("hostname=theirs")...)
	shown := t.TempDir() + "/shown"
	check(t, os.WriteFile(shown, []byte("ours"), 0o644), unix.Mount(shown, d.Dir+"/hostname", "", unix.MS_BIND, ""))
	var exported bytes.Buffer
	check(t, d.Export("/", &exported), d.Copy(copyStep("f", "/hostname"), archive(t, entries("f=new")...)), unix.Unmount(d.Dir+"/hostname", 0))
	check(t, d.Copy(copyStep("/", "/old"), &exported))
	equal(t, d.listing(), "hostname=new old/ old/hostname=theirs")
}

func TestExportFeedsCopy(t *testing.T) {
	from := newDisk(t, append(entries("lost+found/ out/a.so=1 out/b.so>a.so out/d/f=2 out/d/g#out/d/f out/d/l>f link>/out/d gone>absent"), ping)...)
	carry := func(source, dest string) *disk {
		var exported bytes.Buffer
		to, step := newDisk(t), Copy{Source: source, Dest: dest, KeepOwner: true}
		check(t, from.Export(source, &exported), to.Copy(step, &exported))
		return to
	}
	equal(t, carry("/out/*.so", "/p").listing(), "p/ p/a.so=1 p/b.so=1")
	equal(t, carry("/out/*", "/p").listing(), "p/ p/a.so=1 p/b.so=1 p/f=2 p/g=2 p/l>f")
	equal(t, carry("/o*/d/f", "/p").listing(), "p=2")
	equal(t, carry("/link/", "/p").listing(), "p/ p/f=2 p/g=2 p/l>f")
	equal(t, carry("/link/g", "/p").listing(), "p=2")
	equal(t, carry("/gone", "/p").listing(), "p>absent")
	for _, unmatched := range []string{"/out/*.a", "/out/?.a", "/out/a.s[x]", "/absent/*"} {
		equal(t, carry(unmatched, "/p").listing(), "")
	}

	all := carry("/", "/")
	equal(t, all.listing(), strings.Replace(from.listing(), "lost+found/ ", "", 1))
	equal(t, all.access("bin/ping"), "6751 3000000:8")
	equal(t, all.xattr("bin/ping", "security.capability"), netRaw)
	equal(t, all.stat("out/d/g").Nlink, 2)

	var exported bytes.Buffer
	refused(t, from.Export("/out/a.a", &exported), connect.CodeInvalidArgument, `no file matches "/out/a.a"`)
	refused(t, from.Export(`/out/\*.a`, &exported), connect.CodeInvalidArgument, "no file matches")
	refused(t, from.Export("/out/[", &exported), connect.CodeInvalidArgument, "syntax error")
	equal(t, exported.Len(), 0)
}
