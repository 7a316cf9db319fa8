package envd_test

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"agentenv/envd/api"
)

const (
	octets = "application/octet-stream"
	form   = "multipart/form-data; boundary=cut"
)

// parts builds a form from pairs of Content-Disposition parameters and content.
func parts(pairs ...string) string {
	var body string
	for i := 0; i < len(pairs); i += 2 {
		body += "--cut\r\nContent-Disposition: form-data; " + pairs[i] + "\r\n\r\n" + pairs[i+1] + "\r\n"
	}
	return body + "--cut--\r\n"
}

func (g *guest) upload(query, kind, body string, headers ...string) reply {
	g.Helper()
	return g.do("POST", "/files?"+query, body, append(headers, "Content-Type", kind)...)
}

func signed(path, op, user, token, expiry string) string {
	query := url.Values{"path": {path}, "signature": {api.Signature(path, op, user, token, expiry)}}
	if user != "" {
		query.Set("username", user)
	}
	if expiry != "" {
		query.Set("signature_expiration", expiry)
	}
	return "/files?" + query.Encode()
}

func gzipped(t *testing.T, text string) string {
	var out strings.Builder
	zw := gzip.NewWriter(&out)
	_, err := io.WriteString(zw, text)
	check(t, errors.Join(err, zw.Close()))
	return out.String()
}

func TestUpload(t *testing.T) {
	g := newGuest(t)
	large := strings.Repeat("0123456789", 50_000)
	r := g.upload("", form, parts(`name="file"; filename="a/b/%22one%22"`, large, `name="note"`, "skipped", `name="file"; filename="`+g.home+`/two"`, ""))
	equal(t, r.want(200, "").body, fmt.Sprintf(`[{"name":"\"one\"","path":"%s/a/b/\"one\"","type":"file"},{"name":"two","path":"%[1]s/two","type":"file"}]`, g.home))
	equal(t, g.get(g.home+`/a/b/"one"`) == large, true)
	equal(t, summary(g.stat("two")), "two FILE 644 -rw-r--r-- user:staff")
	equal(t, g.stat("a/b").Owner, "user")

	check(t, os.Link(g.home+"/two", g.home+"/alias"))
	g.upload("path=two", form, parts(`name="file"`, "a long one")).want(200, "")
	g.upload("username=root&path=home/two", octets, "short").want(200, "")
	equal(t, g.get(g.home+"/alias"), "short")
	equal(t, g.stat("two").Owner, "root")

	g.upload("path=two", octets, gzipped(t, large), "Content-Encoding", "gzip").want(200, "")
	equal(t, g.get(g.home+"/two") == large, true)
	g.upload("path=two", form, gzipped(t, parts(`name="file"`, "form")), "Content-Encoding", "gzip").want(200, "")
	equal(t, g.get(g.home+"/two"), "form")
}

func TestBadUpload(t *testing.T) {
	g := newGuest(t)
	check(t, unix.Mkfifo(g.home+"/fifo", 0o600))
	one := parts(`name="file"; filename="x"`, "content")
	g.upload("path=~", octets, "").want(400, "is a directory")
	g.upload("path=fifo", octets, "").want(400, "not a regular file")
	g.upload("path=fifo/x", octets, "").want(400, "not a directory")
	g.upload("", octets, "").want(400, "path parameter")
	g.upload("path=x", "text/plain", "").want(400, "content type")
	g.upload("path=x&username=nobody", octets, "").want(401, "invalid username: 'nobody'")
	g.upload("path=x", octets, "", "Content-Encoding", "br").want(400, "encoding")
	g.upload("path=x", octets, "this is not gzip", "Content-Encoding", "gzip").want(400, "gzip")
	g.upload("path=x", octets, gzipped(t, "cut short")[:20], "Content-Encoding", "gzip").want(400, "unexpected EOF")
	g.upload("", form, parts(`name="file"`, "")).want(400, "filename")
	g.upload("", form, parts(`name="file"; filename="x"`, "", `name="file"; filename="~/x"`, "")).want(400, "twice")
	g.upload("", form, one[:len(one)-14]).want(400, "unexpected EOF")
	g.upload("", form, "").want(400, "multipart")
}

func TestFullDisk(t *testing.T) {
	g := newGuest(t)
	check(t, unix.Mount("tmpfs", g.home, "tmpfs", 0, "size=1m"))
	defer func() { check(t, unix.Unmount(g.home, 0)) }()
	// send writes the whole request before anything is read, as Python's client does.
	const size = 32 << 20
	_, r := g.send("127.0.0.1", "/files?path=x", fmt.Sprintf("Content-Type: %s\r\nContent-Length: %d", octets, size), strings.Repeat("x", size))
	status, err := r.ReadString('\n')
	check(t, err)
	equal(t, status, "HTTP/1.1 507 Insufficient Storage\r\n")

	g.do("POST", "/files/compose", `{"source_paths":["x"],"destination":"y"}`).want(507, "no space")
	left, err := os.ReadDir(g.home)
	check(t, err)
	equal(t, len(left), 1)
}

func TestMetadata(t *testing.T) {
	g := newGuest(t)
	g.upload("path=x", octets, "", "X-Metadata-Owner", "Me", "X-Metadata-Old", "").want(200, `"metadata":{"old":"","owner":"Me"}`)
	equal(t, g.stat("x").Metadata, map[string]string{"owner": "Me", "old": ""})
	longest := strings.Repeat("k", 246)
	g.upload("path=x", octets, "", "X-Metadata-"+longest, "v").want(200, "")
	for _, header := range [][]string{{"X-Metadata-k" + longest, "v"}, {"X-Metadata-", "v"}, {"X-Metadata-K", "é"}, {"X-Metadata-K", strings.Repeat("v", 4096)}} {
		g.upload("path=x", octets, "", header...).want(400, "metadata")
	}
	equal(t, g.stat("x").Metadata, map[string]string{longest: "v"})
	g.upload("path=x", octets, "").want(200, `"type":"file"}`)
	equal(t, g.stat("x").Metadata, nil)
}

func TestDownload(t *testing.T) {
	g := newGuest(t)
	g.put(g.home+"/a b.txt", "0123456789")
	get := func(headers ...string) reply { return g.do("GET", "/files?path=a+b.txt", "", headers...) }
	r := get("Accept-Encoding", "gzip, deflate").want(200, "0123456789")
	equal(t, []string{r.header.Get("Content-Disposition"), r.header.Get("Content-Length")}, []string{`inline; filename="a b.txt"`, "10"})
	equal(t, get("Range", "bytes=2-4", "Accept-Encoding", "gzip").want(206, "").body, "234")
	get("Range", "bytes=20-").want(416, "")
	get("If-Modified-Since", r.header.Get("Last-Modified")).want(304, "")
	for _, accept := range []string{"gzip", "*, identity;q=0"} {
		r = get("Accept-Encoding", accept).want(200, "")
		equal(t, r.header.Get("Content-Encoding"), "gzip")
		zr, err := gzip.NewReader(strings.NewReader(r.body))
		check(t, err)
		text, err := io.ReadAll(zr)
		check(t, err)
		equal(t, string(text), "0123456789")
	}
	get("Accept-Encoding", "br, *;q=0").want(406, "encoding")

	g.do("GET", "/files?path=/proc/version", "").want(200, "Linux version")
	g.do("GET", "/files?path=absent", "").want(404, `"code":404`)
	g.do("GET", "/files", "").want(400, "is a directory")
	g.do("GET", "/files?path=/dev/zero", "").want(400, "not a regular file")
}

func TestSignedURLs(t *testing.T) {
	g := newGuest(t)
	do := func(method, path string) reply {
		return g.do(method, path, "hello", "X-Access-Token", "", "Content-Type", octets)
	}
	future, past := fmt.Sprint(time.Now().Unix()+3600), "1000"
	do("POST", signed("hello.txt", "write", "", token, future)).want(200, "")
	vector := "/files?path=hello.txt&username=user&signature=" + url.QueryEscape("v1_gUtH/s9YCJWgCizjfUxuWfhFE4QSydOWEIIvfLwDr6E")
	do("GET", vector).want(200, "hello")

	do("POST", vector).want(401, "invalid signature")
	do("GET", strings.Replace(vector, "=user", "=root", 1)).want(401, "invalid signature")
	do("GET", vector+"&signature_expiration="+future).want(401, "invalid signature")
	do("GET", signed("hello.txt", "read", "", "wrong", past)).want(401, "invalid signature")
	do("GET", signed("hello.txt", "read", "", token, past)).want(401, "signature is already expired")
	do("GET", "/files?path=hello.txt").want(401, "missing signature query parameter")
	g.do("GET", vector, "", "X-Access-Token", "wrong").want(401, "access token")
}

func TestCompose(t *testing.T) {
	g := newGuest(t)
	g.put(g.home+"/1", "one ")
	g.put(g.home+"/2", "two")
	compose := func(body string) reply { return g.do("POST", "/files/compose", body) }
	compose(`{"source_paths":["1","absent"],"destination":"all"}`).want(404, "absent")
	compose(`{"source_paths":["1","~"],"destination":"all"}`).want(400, "is a directory")
	compose(`{"source_paths":["1","2"],"destination":"2"}`).want(400, "is the destination")
	compose(`{"destination":"all"}`).want(400, "source_paths")
	compose(`{"source_paths":["1","2"],"destination":"d/all"}`).want(200, `{"name":"all"`)
	equal(t, g.get(g.home+"/d/all"), "one two")
	equal(t, summary(g.stat("d/all")), "all FILE 644 -rw-r--r-- user:staff")
	left, err := os.ReadDir(g.home)
	check(t, err)
	equal(t, len(left), 1)
}
