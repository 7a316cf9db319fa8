package build

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/spf13/cobra"

	"agentenv/cli/build/dockerfile"
	"agentenv/cli/internal/session"
	"agentenv/image/imagetest"
	"agentenv/internal/e2b"
	"agentenv/internal/testenv"
)

var must = testenv.Must

func TestMistakesAreFoundBeforeAnythingIsSent(t *testing.T) {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requests.Add(1) }))
	defer server.Close()
	t.Chdir(t.TempDir())
	for name, content := range map[string]string{
		"Dockerfile": "FROM a\nCOPY secret /\n", "secret": "", ".dockerignore": "secret", "late.txt": "a\nb\nC\n", "text.tar": "text",
		"other": "FROM a\nCOPY secret other /\n", "other.dockerignore": "other",
	} {
		must(t, os.WriteFile(name, []byte(content), 0o644))
	}
	for line, want := range map[string]string{
		"build":                                   `"name" not set`,
		"build --name a.b":                        `"a.b" is not a template's name`,
		"build --name a --cpu 0":                  "--cpu must be at least 1",
		"build --name a --build-arg =b":           "has no name",
		"build --name a --no-start --start-cmd b": "none of the others can be",
		"build --name a":                          "Dockerfile:2: secret is ignored by .dockerignore",
		"build --name a -f other":                 "other:2: other is ignored by other.dockerignore",
		"build --name a -f -":                     "<stdin>:1: unknown instruction: NONSENSE",
		"build --name a -f missing":               "open missing: no such file",
		"build --name a Dockerfile":               "name a Dockerfile with -f",
		"build --name a nowhere":                  "nowhere: no such file",
		"pull":                                    "name one image",
		"pull a -f late.txt":                      "name one image",
		"pull a --cpu 2":                          "name one with --name",
		"pull a --as b":                           "is not a path",
		"pull missing.tar":                        "missing.tar: no such file",
		"pull text.tar":                           "not a tar file",
		"pull -f late.txt":                        `late.txt:3: "C" is not an image name`,
		"pull -f late.txt -j 0":                   "--jobs must be at least 1",
		"pull -f late.txt --name a":               "are for one image",
		"image rm a B":                            `"B" is not an image name`,
		"image prune":                             "unknown command",
	} {
		root := &cobra.Command{SilenceErrors: true, SilenceUsage: true}
		session.AddFlags(root)
		root.AddCommand(Commands()...)
		root.SetIn(strings.NewReader("NONSENSE"))
		root.SetArgs(append(strings.Fields(line), "--api-url", server.URL, "--api-key", "key"))
		if err := root.ExecuteContext(t.Context()); err == nil || !strings.Contains(err.Error(), want) || requests.Swap(0) > 0 {
			t.Errorf("aenv %s gave %v, and not %s with no request", line, err, want)
		}
	}
}

func TestLists(t *testing.T) {
	const list = "# tasks\nubuntu\n\n  python:3.12\tpy # the default\ndocker.io/library/ubuntu:latest\nubuntu u:v1"
	want := "2 docker.io/library/ubuntu:latest ,4 docker.io/library/python:3.12 py,6 docker.io/library/ubuntu:latest u:v1,"
	crlf := strings.ReplaceAll(list, "\n", "\r\n")
	for _, saved := range []string{list, "\ufeff" + crlf, "\xff\xfe" + strings.Join(strings.Split(crlf, ""), "\x00") + "\x00"} {
		jobs, err := parseList("list", []byte(saved))
		must(t, err)
		got := ""
		for _, j := range jobs {
			got += fmt.Sprintf("%d %s %s,", j.at.Line, j.name, j.template)
		}
		if got != want {
			t.Errorf("%q gave %s", saved, got)
		}
	}
	for list, want := range map[string][]string{
		"# nothing\n":                 {"list names no image"},
		"a b c\nfine\nUp\na x.y\n":    {"list:1: a line has an image", `list:3: "Up"`, `list:4: "x.y" is not a template's name`},
		"a t\nb T:default\n":          {"list:2: line 1 makes the template T:default too"},
		"./gone.tar":                  {"list:1: stat gone.tar"},
		strings.Repeat("a b c\n", 25): {"list:20:", "and 5 more mistakes"},
	} {
		_, err := parseList("list", []byte(list))
		for _, text := range want {
			if err == nil || !strings.Contains(err.Error(), text) {
				t.Errorf("%q gave %v, without %s", list, err, text)
			}
		}
	}
}

func TestAnArchiveNamesItsImage(t *testing.T) {
	named := func(name string) imagetest.Named { return imagetest.Named{Name: name, Image: imagetest.Scratch()} }
	two := imagetest.DockerArchive(t, named("a:1"), named("b:2"))
	layout := imagetest.Layout(t, named("v1"))
	t.Chdir(t.TempDir())
	must(t, errors.Join(os.WriteFile("ubuntu", nil, 0o644), os.Symlink(layout, "layout")))
	for _, c := range []struct{ text, as, want string }{
		{imagetest.DockerArchive(t, named("a:1")), "", "docker.io/library/a:1 true"},
		{two, "", "b:2: pull one with --as"},
		{two, "b:2", "docker.io/library/b:2 true"},
		{layout, "", "does not name its image"},
		{"layout", "task", "docker.io/library/task:latest true"},
		{"ubuntu", "", "docker.io/library/ubuntu:latest false"},
		{"app:v1.tar", "", "docker.io/library/app:v1.tar false"},
	} {
		s, err := findSource(c.text, "", c.as)
		got := fmt.Sprint(s.name, " ", s.path != "")
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s as %q gave %s, want %s", c.text, c.as, got, c.want)
		}
	}
}

func TestFlagsOverrideTheStartAndReadyCommands(t *testing.T) {
	for _, c := range []struct {
		o          buildOptions
		file, want [2]string
	}{
		{buildOptions{}, [2]string{"cmd", "check"}, [2]string{"cmd", "check"}},
		{buildOptions{}, [2]string{"cmd", ""}, [2]string{"cmd", "sleep 1 || true"}},
		{buildOptions{}, [2]string{"", "check"}, [2]string{}},
		{buildOptions{noStart: true}, [2]string{"cmd", "check"}, [2]string{}},
		{buildOptions{startCmd: "s"}, [2]string{"cmd", "check"}, [2]string{"s", "check"}},
		{buildOptions{readyCmd: "r"}, [2]string{"cmd", "check"}, [2]string{"cmd", "r"}},
	} {
		plan := dockerfile.Plan{Start: dockerfile.Command{Script: c.file[0]}, Ready: dockerfile.Command{Script: c.file[1]}}
		c.o.override(&plan)
		if got := [2]string{plan.Start.Script, plan.Ready.Script}; got != c.want {
			t.Errorf("%+v on %q gave %q", c.o, c.file, got)
		}
	}
}

func TestBuildArgsMayComeFromTheEnvironment(t *testing.T) {
	args, err := buildArgs([]string{"A=b=c,d", "EMPTY=", "SET", "UNSET"}, func(name string) (string, bool) { return "env", name == "SET" })
	must(t, err)
	if !reflect.DeepEqual(args, map[string]string{"A": "b=c,d", "EMPTY": "", "SET": "env"}) {
		t.Errorf("got %v", args)
	}
}

func TestAGuestCannotDriveTheTerminal(t *testing.T) {
	var out strings.Builder
	newDisplay(&out).sayf("%s", "\x1b[1;31mred\x1b[0m\té\r\n10%\r100%\n\x1b]0;title\a\n")
	if want := "red\té\n100%\n\\x1b]0;title\\a\n"; out.String() != want {
		t.Errorf("got %q, want %q", &out, want)
	}
}

// Whatever a server stored would be taken for the real files by every later build.
func TestAFailedUploadIsCutOff(t *testing.T) {
	received := make(chan error, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodHead {
			w.WriteHeader(http.StatusNotFound)
			return
		}
		_, err := io.Copy(io.Discard, r.Body)
		received <- err
	}))
	defer server.Close()
	cause := errors.New("the disk failed")
	r := remote{e2b.NewClient(server.URL, "key"), newDisplay(io.Discard)}
	err := r.upload(t.Context(), parcel{hash: "0", write: func(_ context.Context, w, _ io.Writer) error {
		_, err := w.Write(make([]byte, 1<<20))
		return errors.Join(err, cause)
	}})
	if !errors.Is(err, cause) || <-received == nil {
		t.Errorf("the upload gave %v, or the server took it for whole", err)
	}
}
