package client

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"agentenv/envd/proto/processpb"
)

// guestWith is a sandbox in which every path is of this type.
func guestWith(kind, route string, serve http.HandlerFunc) routes {
	return routes{
		"GET /sandboxes/a":                 says(`{"state":"running"}`),
		"POST /sandboxes/a/connect":        says(`{"sandboxID":"a"}`),
		"POST /filesystem.Filesystem/Stat": says(`{"entry":{"name":"../evil","path":"/../evil","mode":2541,"type":"FILE_TYPE_` + kind + `"}}`),
		route:                              serve,
	}
}

func guestSending(archive []byte, status int) routes {
	return guestWith("DIRECTORY", "POST /process.Process/Start", func(w http.ResponseWriter, _ *http.Request) {
		events := []map[string]any{{"start": map[string]int{"pid": 7}}}
		for chunk := range slices.Chunk(archive, 32<<10) {
			events = append(events, map[string]any{"data": map[string][]byte{"stdout": chunk}})
		}
		for _, event := range append(events, map[string]any{"end": map[string]int{"exitCode": status}}) {
			var response processpb.StartResponse
			text, _ := json.Marshal(map[string]any{"event": event})
			if err := protojson.Unmarshal(text, &response); err != nil {
				panic(err)
			}
			message, _ := proto.Marshal(&response)
			_, _ = w.Write(append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...))
		}
	})
}

// tarOf takes entries like dir/, file, symlink->target, hardlink=>target and fifo|.
func tarOf(t *testing.T, entries ...string) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, entry := range entries {
		h := &tar.Header{Name: entry, Typeflag: tar.TypeReg, Mode: 0o4755, Size: 3}
		for mark, kind := range map[string]byte{"->": tar.TypeSymlink, "=>": tar.TypeLink, "|": tar.TypeFifo} {
			if name, target, ok := strings.Cut(entry, mark); ok {
				h = &tar.Header{Name: name, Linkname: target, Typeflag: kind}
			}
		}
		if strings.HasSuffix(entry, "/") {
			h = &tar.Header{Name: entry, Typeflag: tar.TypeDir}
		}
		must(t, w.WriteHeader(h))
		_, err := w.Write([]byte("new")[:h.Size])
		must(t, err)
	}
	must(t, w.Close())
	return archive.Bytes()
}

// lookAround lists all that is in the working directory, in tarOf's terms and with contents.
func lookAround(t *testing.T) (found []string) {
	must(t, filepath.Walk(".", func(name string, info fs.FileInfo, err error) error {
		must(t, err)
		equal(t, info.Mode()&fs.ModeSetuid, 0)
		if target, err := os.Readlink(name); err == nil {
			found = append(found, name+"->"+target)
		} else if content, err := os.ReadFile(name); err == nil {
			found = append(found, name+":"+string(content))
		} else if name != "." {
			found = append(found, name+"/")
		}
		return nil
	}))
	return found
}

// prepare makes a destination, to, with a neighbour that nothing may touch.
func prepare(t *testing.T) (before []string) {
	t.Chdir(t.TempDir())
	must(t, os.Mkdir("to", 0o755))
	must(t, os.WriteFile("to/mine", []byte("old"), 0o644))
	must(t, os.WriteFile("secret", []byte("old"), 0o644))
	must(t, os.Symlink("..", "to/up"))
	return lookAround(t)
}

func TestAFailedDownloadLeavesNothing(t *testing.T) {
	many := []string{"./"}
	for i := range 300 {
		many = append(many, fmt.Sprint(i, "/"))
	}
	whole := tarOf(t, "./", "a", "b")
	for name, c := range map[string]struct {
		guest routes
		want  string
	}{
		"a name above":             {guestSending(tarOf(t, "./", "a", "../../secret"), 0), "outside"},
		"a name beside":            {guestSending(tarOf(t, "./", "../other"), 0), "outside"},
		"an absolute name":         {guestSending(tarOf(t, "./", filepath.Join(t.TempDir(), "x")), 0), "outside"},
		"through its own link":     {guestSending(tarOf(t, "./", "l->.", "l/x"), 0), "outside"},
		"over its own link":        {guestSending(tarOf(t, "./", "l->a", "l"), 0), "exists"},
		"a directory over a link":  {guestSending(tarOf(t, "./", "l->.", "l/"), 0), "exists"},
		"through a link of ours":   {guestSending(tarOf(t, "./", "a", "up/", "up/secret"), 0), "not here"},
		"a hard link to outside":   {guestSending(tarOf(t, "./", "h=>../../secret"), 0), "outside"},
		"a link for the top":       {guestSending(tarOf(t, ".->."), 0), "in place of the directory"},
		"nothing":                  {guestSending(nil, 0), "sent nothing"},
		"cut short":                {guestSending(whole[:4*512+1], 0), "cut short"},
		"a whole tar that failed":  {guestSending(whole, 1), "status 1"},
		"too many entries":         {guestSending(tarOf(t, many...), 0), "--max-mb"},
		"too much after the end":   {guestSending(append(slices.Clone(whole), make([]byte, 2<<20)...), 0), "--max-mb"},
		"a file that is too large": {guestWith("FILE", "GET /files", says(strings.Repeat("x", 1<<20+1))), "--max-mb"},
		"a file that is cut short": {guestWith("FILE", "GET /files", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "10")
			fmt.Fprint(w, "half")
		}), "cut short"},
	} {
		t.Run(name, func(t *testing.T) {
			before, remote := prepare(t), "dir/."
			if c.guest["GET /files"] != nil {
				remote = "mine"
			}
			_, err := c.guest.run(t, "download", "--force", "--max-mb", "1", "a", remote, "to")
			failsWith(t, err, c.want)
			equal(t, lookAround(t), before)
		})
	}
}

func TestDownloadKeepsOnlyLinksThatStayInside(t *testing.T) {
	prepare(t)
	_, err := guestSending(tarOf(t,
		"./", "d/", "f", "d/in->../f", "d/top->..", "hard=>f",
		"abs->/etc", "out->../mine", "d/out->../../mine", "sly->d/top/..", "moved=>d/top", "fifo|",
	), 0).run(t, "download", "a", "dir", "to")
	must(t, err)
	equal(t, lookAround(t), []string{
		"secret:old", "to/", "to/dir/", "to/dir/d/", "to/dir/d/in->../f", "to/dir/d/top->..", "to/dir/f:new", "to/dir/hard:new", "to/mine:old", "to/up->..",
	})
}

func TestDownloadReplacesOnlyByForce(t *testing.T) {
	before, guest := prepare(t), guestSending(tarOf(t, "./", "a", "mine", "up"), 0)
	_, err := guest.run(t, "download", "a", "dir/.", "to")
	failsWith(t, err, "to/mine exists")
	equal(t, lookAround(t), before)
	_, err = guest.run(t, "download", "-f", "a", "dir/.", "to")
	must(t, err)
	equal(t, lookAround(t), []string{"secret:old", "to/", "to/a:new", "to/mine:new", "to/up:new"})
}

func TestADownloadHasTheNameThatWasTyped(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, local := range []string{".", "new/", "other"} {
		_, err := guestWith("FILE", "GET /files", says("new")).run(t, "download", "a", "/tmp/typed", local)
		must(t, err)
	}
	equal(t, lookAround(t), []string{"new/", "new/typed:new", "other:new", "typed:new"})
}
