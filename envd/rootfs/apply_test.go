package rootfs

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"
)

func TestApplyLayers(t *testing.T) {
	for _, c := range []struct{ name, lower, upper, want string }{
		{"whiteouts", "a/b/c d e>a", ".wh.a .wh.e .wh.absent", "d="},
		{"a whiteout spares its own layer", "a=old d/old", "a=new d/new .wh.a .wh.d", "a=new d/ d/new="},
		{"opaque first", "d/old d/s/old", "d/.wh..wh..opq d/s/new", "d/ d/s/ d/s/new="},
		{"opaque last", "d/old d/s/old", "d/s/new d/.wh..wh..opq", "d/ d/s/ d/s/new="},
		{"an opaque root", "a b/c", "n .wh..wh..opq", "n="},
		{"opaque keeps a link to what it hides", "d/old=x", "d/new#d/old d/.wh..wh..opq", "d/ d/new=x"},
		{"whiteouts under what replaced a directory", "a/x b/x t/x", "a>t b=f a/.wh.x b/.wh.x", "a>t b=f t/ t/x="},
		{"a whiteout through a lower link", "usr/lib/x lib>usr/lib", "lib/.wh.x", "lib>usr/lib usr/ usr/lib/"},
		{"changes of type", "a/x b c>a d/x", "a=f b/ c/ d>b", "a=f b/ c/ d>b"},
		{"a file replaces a link, not its target", "a=1 b>a", "b=2", "a=1 b=2"},
		{"a file leaves its other names", "a=1 b#a", "a=2", "a=2 b=1"},
		{"the last of two entries wins", "", "a=1 a=2 a#a", "a=2"},
		{"implied directories", "f", "f/x p/q/r", "f/ f/x= p/ p/q/ p/q/r="},
		{"links resolve in the root", "abs>/real up>../../real", "abs/a up/b ../../c /d", "abs>/real c= d= real/ real/a= real/b= up>../../real"},
		{"a hard link resolves in the root", "real/a=1 l>/real", "b#../l/a", "b=1 l>/real real/ real/a=1"},
		{"the way to the parent is replaced", "d/self>.", "d/self/self/ d/self/x", "d/ d/self/ d/self/x="},
		{"old Docker's bookkeeping", "", ".wh..wh.aufs .wh..wh.plnk/ .wh..wh.plnk/1.2", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			d := newDisk(t, entries(c.lower)...)
			d.apply(entries(c.upper)...)
			equal(t, d.listing(), c.want)
		})
	}
}

func TestApplyKeepsAttributes(t *testing.T) {
	note := func(name string) map[string]string { return map[string]string{xattrPrefix + name: "1"} }
	long := strings.Repeat("é/", 200) + "end"
	d := newDisk(t, entry{Header: tar.Header{Name: "bin/", Mode: 0o700, PAXRecords: note("trusted.old")}})
	d.apply(
		entry{Header: tar.Header{Typeflag: tar.TypeXGlobalHeader, PAXRecords: map[string]string{"comment": "x"}}},
		entry{Header: tar.Header{Name: "./", Mode: 0o751, ModTime: epoch}},
		entry{Header: tar.Header{Name: "bin/", Mode: 0o3775, Gid: 9, ModTime: epoch, PAXRecords: note("trusted.new")}},
		ping, file("bin/implied/f", "", 0), file(long, "far", 0o644),
		entry{Header: tar.Header{Name: "bin/ping6", Typeflag: tar.TypeLink, Linkname: "bin/ping"}},
		entry{Header: tar.Header{Name: "link", Typeflag: tar.TypeSymlink, Linkname: "bin/ping", Uid: 5, ModTime: epoch, PAXRecords: note("user.x")}},
		entry{Header: tar.Header{Name: "char", Typeflag: tar.TypeChar, Mode: 0o666, Devmajor: 240, Devminor: 300}},
		entry{Header: tar.Header{Name: "block", Typeflag: tar.TypeBlock, Mode: 0o660, Devmajor: 240}},
		entry{Header: tar.Header{Name: "fifo", Typeflag: tar.TypeFifo, Mode: 0o622}},
	)
	for name, want := range map[string]string{".": "751 0:0", "bin": "3775 0:9", "bin/ping6": "6751 3000000:8", "bin/implied": "755 0:0", "link": "777 5:0"} {
		equal(t, name+" "+d.access(name), name+" "+want)
	}
	for _, name := range []string{".", "bin", "bin/ping", "link"} {
		equal(t, d.stat(name).Mtim.Nano(), epoch.UnixNano())
	}
	equal(t, d.xattr("bin/ping", "security.capability"), netRaw)
	equal(t, d.xattr("bin", "trusted.old")+","+d.xattr("bin", "trusted.new"), ",1")
	equal(t, d.stat("bin/ping").Nlink, 2)
	equal(t, d.stat("char").Rdev, unix.Mkdev(240, 300))
	equal(t, [3]uint32{d.stat("char").Mode, d.stat("block").Mode, d.stat("fifo").Mode}, [3]uint32{unix.S_IFCHR | 0o666, unix.S_IFBLK | 0o660, unix.S_IFIFO | 0o622})
	equal(t, d.read(long), "far")
}

func TestApplyKeepsHoles(t *testing.T) {
	const size = 100 << 20 // more than the disk holds
	dir := t.TempDir()
	f, err := os.Create(dir + "/sparse")
	check(t, err)
	_, err = f.WriteAt([]byte("middle"), 1<<20-3)
	check(t, err, f.Truncate(size), f.Close())
	for _, format := range []string{"--format=gnu", "--sparse-version=0.1", "--sparse-version=1.0"} {
		layer, err := exec.Command("tar", "-cS", "--format=posix", format, "-f-", "-C", dir, "sparse").Output()
		d := newDisk(t)
		check(t, err, d.Apply(bytes.NewReader(layer)), exec.Command("cmp", dir+"/sparse", d.Dir+"/sparse").Run())
		equal(t, d.stat("sparse").Blocks*512, 2*blockSize)
	}
}

func TestApplyRefusesBadLayers(t *testing.T) {
	whole := archive(t, entry{tar.Header{Name: "first", Format: tar.FormatUSTAR}, "1"}, entry{tar.Header{Name: "second", Format: tar.FormatUSTAR}, strings.Repeat("x", 2000)}).Bytes()
	garbled := bytes.Clone(whole)
	garbled[1024]++
	listed := func(listing string) io.Reader { return archive(t, entries(listing)...) }
	for want, layer := range map[string]io.Reader{
		`entry "second": the tar is cut off`:           bytes.NewReader(whole[:2000]),
		`after entry "first": unexpected EOF`:          bytes.NewReader(whole[:1100]),
		`after entry "first": archive/tar: invalid`:    bytes.NewReader(garbled),
		`after entry "second": the digest is wrong`:    io.MultiReader(bytes.NewReader(whole), iotest.ErrReader(errors.New("the digest is wrong"))),
		"malformed at its start":                       strings.NewReader(strings.Repeat("no tar ", 100)),
		`entry "l": lstat /absent: no such file`:       listed("l#absent"),
		`entry "l": link /d /l`:                        listed("d/ l#d"),
		`entry "f/x": enter /f: not a directory`:       listed("f f/x"),
		`entry "a/x": enter /a: too many levels`:       listed("a>b b>a a/x"),
		`entry "d/.wh...": it is a whiteout`:           listed("d/.wh..."),
		`entry ".": the root must be a directory`:      listed("."),
		"name too long":                                listed(strings.Repeat("n", 256)),
		`entry "odd": its type 'Z' is unknown`:         archive(t, entry{Header: tar.Header{Name: "odd", Typeflag: 'Z'}}),
		`entry "big": Linux has no owner 4294967295:0`: archive(t, entry{Header: tar.Header{Name: "big", Uid: 1<<32 - 1}}),
	} {
		refused(t, newDisk(t).Apply(layer), connect.CodeInvalidArgument, want)
	}
	// Some builders write no end to a tar, nor the padding of its last file.
	check(t, newDisk(t).Apply(bytes.NewReader(whole[:3*512+2000])), newDisk(t).Apply(bytes.NewReader(nil)))
}

// stream makes a layer of count files as it is read, and calls each before every one.
func stream(count, size int, each func(i int)) io.ReadCloser {
	r, w := io.Pipe()
	go func() {
		layer, data := tar.NewWriter(w), make([]byte, size)
		for i := range count {
			each(i)
			// A failure shows at the other end.
			_ = layer.WriteHeader(&tar.Header{Name: fmt.Sprintf("directory-%d/file-%d", i/10, i), Size: int64(size)})
			_, _ = layer.Write(data)
		}
		w.CloseWithError(layer.Close())
	}()
	return r
}

func TestApplyFillsTheDisk(t *testing.T) {
	d, layer := newDisk(t), stream(100, 1<<20, func(int) {})
	defer layer.Close()
	refused(t, d.Apply(layer), connect.CodeResourceExhausted, `the disk is full: entry "directory-8/file-80"`)
	equal(t, d.drops, 80<<20/cacheBudget)
}

func TestApplyHoldsNoListOfFiles(t *testing.T) {
	const count = 30_000
	var heap []uint64
	check(t, newDisk(t).Apply(stream(count, 0, func(i int) {
		if i == 1000 || i == count-1 {
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			heap = append(heap, stats.HeapAlloc)
		}
	})))
	if heap[1] > heap[0]+4*count {
		t.Errorf("the heap grew from %d to %d bytes", heap[0], heap[1])
	}
}
