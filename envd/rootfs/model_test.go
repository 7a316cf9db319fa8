package rootfs

import (
	"archive/tar"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"testing"
	"time"
)

// model is a disk as the OCI specification describes it: a layer's whiteouts
// take effect first, and then its entries. Hard links share a value.
type model map[string]*entry

func (m model) removeBelow(dir string) {
	maps.DeleteFunc(m, func(name string, _ *entry) bool { return strings.HasPrefix(name, dir+"/") })
}

func (m model) isDir(name string) bool { return m[name] != nil && m[name].Typeflag == tar.TypeDir }

// layerMaker invents a layer, and applies it to the model as it goes.
type layerMaker struct {
	*rand.Rand
	model   model
	entries []entry
	// whiteouts may come anywhere from the given place in entries on.
	whiteouts map[string]int
}

var modelNames = []string{"a", "b", "c"}

// fill makes dir's part of the layer. from is just after the last entry on the
// way to it that replaced something other than a directory.
func (l *layerMaker) fill(dir string, lower model, depth, from int) {
	if l.IntN(6) == 0 {
		l.whiteouts[path.Join(dir, opaqueName)] = from
		l.model.removeBelow(dir)
	}
	for _, i := range l.Perm(len(modelNames)) {
		name := dir + "/" + modelNames[i]
		if l.IntN(5) == 0 {
			l.whiteouts[path.Join(dir, whiteoutPrefix+modelNames[i])] = from
			delete(l.model, name)
			l.model.removeBelow(name)
		}
		switch choice := l.IntN(10); {
		case choice < 5 && depth > 0:
			inner := from
			if choice > 0 || !l.model.isDir(name) { // a directory that is there need not be listed
				l.add(name, tar.TypeDir)
			}
			if lower[name] != nil && !lower.isDir(name) {
				inner = len(l.entries)
			}
			l.fill(name, lower, depth-1, inner)
		case choice < 8:
			l.add(name, []byte{tar.TypeReg, tar.TypeReg, tar.TypeSymlink, tar.TypeFifo}[l.IntN(4)])
		}
	}
}

func (l *layerMaker) add(name string, kind byte) {
	e := entry{Header: tar.Header{
		Name: name, Typeflag: kind, Mode: l.Int64N(0o10000), Uid: l.IntN(3), Gid: l.IntN(3), ModTime: time.Unix(1+l.Int64N(1e9), l.Int64N(1e9)),
	}}
	switch kind {
	case tar.TypeReg:
		e.text = fmt.Sprint(l.Int())
	case tar.TypeSymlink:
		e.Linkname, e.Mode = "/"+modelNames[l.IntN(len(modelNames))], 0o777
	}
	if kind != tar.TypeDir {
		l.model.removeBelow(name)
	}
	l.model[name], l.entries = &e, append(l.entries, e)
}

// link gives some file, of any layer, a new name in some directory.
func (l *layerMaker) link() {
	names := slices.Sorted(maps.Keys(l.model))
	old, dir := names[l.IntN(len(names))], names[l.IntN(len(names))]
	if name := fmt.Sprintf("%s/link%d", dir, l.Int()); !l.model.isDir(old) && l.model.isDir(dir) {
		l.model[name] = l.model[old]
		l.entries = append(l.entries, entry{Header: tar.Header{Name: name, Typeflag: tar.TypeLink, Linkname: old}})
	}
}

func randomLayer(r *rand.Rand, m model) (layer []entry) {
	l := &layerMaker{Rand: r, model: m, whiteouts: map[string]int{}}
	l.add(".", tar.TypeDir)
	l.fill(".", maps.Clone(m), 3, 0)
	for range 10 {
		l.link()
	}
	before := make([][]entry, len(l.entries)+1)
	for _, name := range slices.Sorted(maps.Keys(l.whiteouts)) {
		at := l.whiteouts[name] + r.IntN(len(before)-l.whiteouts[name])
		before[at] = append(before[at], file(name, "", 0))
	}
	for i, e := range l.entries {
		layer = append(append(layer, before[i]...), e)
	}
	return append(layer, before[len(l.entries)]...)
}

func (d *disk) mustMatch(m model) {
	tree, inodes := d.tree(), map[*entry]uint64{}
	tree["."] = "/"
	equal(d.t, len(tree), len(m))
	links := map[*entry]uint64{}
	for _, e := range m {
		links[e]++
	}
	for name, e := range m {
		st := d.stat(name)
		content := map[byte]string{tar.TypeDir: "/", tar.TypeReg: "=" + e.text, tar.TypeSymlink: ">" + e.Linkname, tar.TypeFifo: "|"}[e.Typeflag]
		equal(d.t, fmt.Sprint(name, tree[path.Clean(name)], " ", d.access(name), " ", st.Mtim.Nano()),
			fmt.Sprintf("%s%s %o %d:%d %d", name, content, e.Mode, e.Uid, e.Gid, e.ModTime.UnixNano()))
		if first, ok := inodes[e]; ok && first != st.Ino || !isDir(st) && st.Nlink != links[e] {
			d.t.Fatalf("%s is linked wrongly", name)
		}
		inodes[e] = st.Ino
	}
}

func TestApplyAgreesWithTheModel(t *testing.T) {
	for seed := range uint64(100) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r, m, d := rand.New(rand.NewPCG(seed, 0)), model{}, newDisk(t)
			for range 6 {
				d.apply(randomLayer(r, m)...)
				d.mustMatch(m)
			}
		})
	}
}
