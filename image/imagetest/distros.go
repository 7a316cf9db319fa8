package imagetest

import (
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"agentenv/envd/api"
)

// These images are made of this machine's programs. None is a distribution's
// own: each copies only the traits that make such an image hard to start.

const (
	defaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

	// Like Debian's and Alpine's, it replaces the PATH that it was given.
	profile = "export " + defaultPath + `
for script in /etc/profile.d/*.sh; do
	if [ -r "$script" ]; then . "$script"; fi
done
`
)

var programs = strings.Fields(`bash dash cat chmod chown cp cut date echo env false grep gzip head id install ln ls mkdir mv
	pwd readlink rm sed sha256sum sleep sort stat tail tar touch tr true uname wc whoami`)

// Debian is one layer with this machine's bash, dash, grep, sed, tar, common coreutils
// and their libraries, under a merged /usr. Its only accounts are root and nobody.
func Debian(t testing.TB) Image {
	t.Helper()
	layer := Layer{
		Dir("etc"), Dir("home"), Dir("root").Mode(0o700), Dir("tmp").Mode(0o1777), Dir("var"),
		Dir("usr"), Dir("usr/bin"), Dir("usr/sbin"), Dir("usr/lib"), Dir("usr/lib64"), Dir("usr/local"), Dir("usr/local/bin"),
		Symlink("bin", "usr/bin"), Symlink("sbin", "usr/sbin"), Symlink("lib", "usr/lib"), Symlink("lib64", "usr/lib64"),
		Symlink("usr/bin/sh", "dash"), osRelease("debian"), File("etc/profile", profile),
	}
	layer = append(layer, accounts("/bin/bash")...)
	return Image{
		Config: Config{Env: []string{defaultPath}, Cmd: []string{"bash"}},
		Layers: []Layer{append(layer, hostPrograms(t)...)},
	}
}

// UbuntuLike is Debian under a second layer in which, as in Ubuntu 24.04, the
// user ubuntu has taken uid 1000.
func UbuntuLike(t testing.TB) Image {
	t.Helper()
	return Debian(t).With(append(accounts("/bin/bash", account{"ubuntu", "1000"}),
		osRelease("ubuntu"), Dir("home/ubuntu").Owner(1000, 1000).Mode(0o750))...)
}

// AlpineLike has busybox, no bash, and a profile that resets PATH. It takes
// busybox from the tools drive in AENV_GUEST_DIR.
func AlpineLike(t testing.TB) Image {
	t.Helper()
	layer := Layer{
		Dir("bin"), Dir("etc"), Dir("home"), Dir("root").Mode(0o700), Dir("tmp").Mode(0o1777),
		Dir("usr"), Dir("usr/bin"), Dir("usr/local"), Dir("usr/local/bin"), Dir("var"),
		File("bin/busybox", busybox(t)).Mode(0o755), Symlink("usr/bin/env", "/bin/busybox"),
		osRelease("alpine"), File("etc/profile", profile), File("etc/hosts", "127.0.0.1\tlocalhost localhost.localdomain\n"),
	}
	for _, name := range append([]string{"sh", "ash"}, programs...) {
		if name != "bash" && name != "dash" && name != "env" {
			layer = append(layer, Symlink("bin/"+name, "/bin/busybox"))
		}
	}
	return Image{
		Config: Config{Env: []string{defaultPath}, Cmd: []string{"/bin/sh"}},
		Layers: []Layer{append(layer, accounts("/bin/sh")...)},
	}
}

// DistrolessLike has no program and no shadow file, and runs as nonroot, by number.
func DistrolessLike() Image {
	layer := Layer{
		Dir("bin"), Dir("etc"), Dir("home"), Dir("home/nonroot").Owner(65532, 65532).Mode(0o700),
		Dir("root").Mode(0o700), Dir("tmp").Mode(0o1777), osRelease("distroless"),
	}
	return Image{
		Config: Config{Env: []string{defaultPath}, User: "65532", WorkingDir: "/home/nonroot"},
		Layers: []Layer{append(layer, accounts("/sbin/nologin", account{"nonroot", "65532"})[:2]...)},
	}
}

// Scratch has only /hello.txt, which says "hello\n".
func Scratch() Image { return Image{Layers: []Layer{{File("hello.txt", "hello\n")}}} }

func osRelease(id string) Entry {
	return File("etc/os-release", "ID="+id+"\nPRETTY_NAME=\"A test image that resembles "+id+"\"\n")
}

type account struct{ name, id string }

// accounts returns passwd, group and shadow.
func accounts(shell string, more ...account) []Entry {
	passwd := "root:x:0:0:root:/root:" + shell + "\nnobody:x:65534:65534:nobody:/nonexistent:/sbin/nologin\n"
	group := "root:x:0:\nnogroup:x:65534:\n"
	shadow := "root:*:19000:0:99999:7:::\nnobody:*:19000:0:99999:7:::\n"
	for _, a := range more {
		passwd += a.name + ":x:" + a.id + ":" + a.id + "::/home/" + a.name + ":" + shell + "\n"
		group += a.name + ":x:" + a.id + ":\n"
		shadow += a.name + ":!:19000:0:99999:7:::\n"
	}
	return []Entry{File("etc/passwd", passwd), File("etc/group", group), File("etc/shadow", shadow).Mode(0o640)}
}

var library = regexp.MustCompile(`(/\S+) \(0x`)

func hostPrograms(t testing.TB) (layer Layer) {
	t.Helper()
	var paths []string
	for _, name := range programs {
		paths = append(paths, "/bin/"+name)
		layer = append(layer, hostFile(t, "usr/bin/"+name, "/bin/"+name))
	}
	out, err := exec.Command("ldd", paths...).Output()
	must(t, err)
	seen := []string{"usr/lib", "usr/lib64"}
	for _, match := range library.FindAllStringSubmatch(string(out), -1) {
		name := "usr" + strings.TrimPrefix(match[1], "/usr")
		if dir := path.Dir(name); !slices.Contains(seen, dir) {
			seen, layer = append(seen, dir), append(layer, Dir(dir))
		}
		if !slices.Contains(seen, name) {
			seen, layer = append(seen, name), append(layer, hostFile(t, name, match[1]))
		}
	}
	return layer
}

func hostFile(t testing.TB, name, source string) Entry {
	t.Helper()
	data, err := os.ReadFile(source)
	must(t, err)
	return File(name, string(data)).Mode(0o755)
}

func busybox(t testing.TB) string {
	t.Helper()
	drives, _ := filepath.Glob(filepath.Join(os.Getenv("AENV_GUEST_DIR"), "tools-*.ext4"))
	if len(drives) == 0 {
		t.Fatal("AENV_GUEST_DIR holds no tools drive: run `make test`, or set it to .cache/guest after that")
	}
	out, err := exec.Command("/sbin/debugfs", "-R", "cat "+path.Join("/", api.ToolsBin, "busybox"), drives[0]).Output()
	if err != nil || len(out) == 0 {
		t.Fatalf("read busybox from %s: %d bytes, %v", drives[0], len(out), err)
	}
	return string(out)
}
