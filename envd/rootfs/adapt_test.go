package rootfs

import (
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"agentenv/envd/api"
	"agentenv/envd/standin"
)

// adapted checks what holds for every image: its files stay, and once is enough.
func adapted(t *testing.T, image ...entry) *disk {
	d := newDisk(t, image...)
	before := d.tree()
	check(t, d.Adapt())
	after := d.tree()
	for name, old := range before {
		appendable := slices.Contains([]string{"etc/passwd", "etc/group", "etc/shadow", "etc/hosts"}, name)
		if after[name] != old && (!appendable || !strings.HasPrefix(after[name], old)) {
			t.Errorf("%s changed from %q to %q", name, old, after[name])
		}
	}
	once := d.listing()
	check(t, d.Adapt())
	equal(t, d.listing(), once)
	return d
}

func TestAdaptScratch(t *testing.T) {
	d := adapted(t)
	equal(t, d.read("etc/passwd"), "root:*:0:0::/root:/bin/bash\nuser:*:1000:1000::/home/user:/bin/bash\n")
	equal(t, d.read("etc/group"), "root:x:0:\nuser:x:1000:\n")
	equal(t, d.read("etc/sudoers.d/aenv"), "user ALL=(ALL:ALL) NOPASSWD: ALL\n")
	for name, want := range map[string]string{"tmp": "1777 0:0", "root": "700 0:0", "home": "755 0:0", "home/user": "755 1000:1000", "etc/sudoers.d/aenv": "440 0:0"} {
		equal(t, name+" "+d.access(name), name+" "+want)
	}
	tree := d.tree()
	equal(t, tree["bin/bash"]+tree["bin/sh"]+tree["usr/bin/env"]+tree["usr/bin/sudo"],
		">/dev/.aenv/tools/bin/bash>/dev/.aenv/tools/bin/bash>/dev/.aenv/bin/env>/dev/.aenv/sudo")
	equal(t, tree["etc/shadow"], "")
}

func TestAdaptAFullImage(t *testing.T) {
	d := adapted(t, append(entries("bin>usr/bin usr/bin/sh>dash etc/resolv.conf>../run/absent etc/hostname=theirs etc/hosts>/var/x/hosts etc/gshadow "+
		"etc/skel/.profile=p etc/skel/.bash_logout etc/skel/.config/l>x tmp>var/tmp"),
		file("usr/local/bin/bash", "", 0o755), file("usr/bin/sudo", "real", 0o4755),
		file("etc/passwd", "root:x:0:0::/root:/bin/sh\nubuntu:x:1000:1000::/home/ubuntu:/bin/sh", 0o644),
		file("etc/group", "root:x:0:\nubuntu:x:1000:\nusers:x:1001:", 0o644), file("etc/shadow", "root:*:1::::::", 0o640))...)
	equal(t, d.read("etc/passwd"), "root:x:0:0::/root:/bin/sh\nubuntu:x:1000:1000::/home/ubuntu:/bin/sh\nuser:x:1002:1002::/home/user:/bin/bash\n")
	equal(t, d.read("etc/group"), "root:x:0:\nubuntu:x:1000:\nusers:x:1001:\nuser:x:1002:\n")
	equal(t, d.read("etc/shadow"), "root:*:1::::::\nuser:*::0:99999:7:::\n")
	equal(t, d.access("etc/shadow")+", "+d.access("home/user/.profile"), "640 0:0, 644 1002:1002")
	tree := d.tree()
	equal(t, tree["usr/bin/bash"], ">/usr/local/bin/bash")
	equal(t, tree["home/user/.profile"]+tree["home/user/.bash_logout"]+tree["home/user/.config/l"], "=p>x")
	equal(t, strings.Contains(tree["var/x/hosts"], "localhost"), true)
	equal(t, tree[standin.PathScript[1:]], "="+standin.PathScriptText)
}

func TestAdaptKeepsTheImagesUser(t *testing.T) {
	const passwd = "root:x:0:0::/root:/bin/sh\nuser:x:5:6::/home/mine:/bin/sh\n"
	d := adapted(t, append(entries("bin>usr/bin"), file("etc/passwd", passwd, 0o644))...)
	equal(t, d.read("etc/passwd"), passwd)
	equal(t, d.access("home/mine"), "755 5:6")
	equal(t, d.tree()["usr/bin/bash"], ">"+api.Bash)
}

func TestAddUser(t *testing.T) {
	d := newDisk(t, file("etc/group", "app:x:50:\n", 0o644))
	for _, spec := range []string{"root", "12", "12:13", "app", "app", "web.1:web.1", "12:ops"} {
		check(t, d.AddUser(spec))
	}
	for _, spec := range []string{"", "a b", "a\nb", "a/b", "..", "-a", "new:", "new:a:b", "4294967295", strings.Repeat("n", 33)} {
		refused(t, d.AddUser(spec), connect.CodeInvalidArgument, "cannot be a")
	}
	equal(t, d.read("etc/passwd"), "app:*:1000:50::/home/app:/bin/bash\nweb.1:*:1001:1001::/home/web.1:/bin/bash\n")
	equal(t, d.read("etc/group"), "app:x:50:\nweb.1:x:1001:\nops:x:1002:\n")
	equal(t, d.access("home/app"), "755 1000:50")
}

func TestMakeDir(t *testing.T) {
	d := newDisk(t, entries("a/ l>a/gone f")...)
	check(t, d.MakeDir("/l/b", Owner{7, 8}))
	equal(t, d.access("a")+", "+d.access("a/gone")+", "+d.access("a/gone/b"), "755 0:0, 755 7:8, 755 7:8")
	refused(t, d.MakeDir("/f/x", Owner{}), connect.CodeInvalidArgument, "/f: not a directory")
}
