package e2e

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"agentenv/repo/seaweed"
)

// inventory is everything that a server could leave behind.
type inventory struct {
	processes []string // by name
	host      []string // links, routes, nftables tables, block devices and mounts
	handles   []string // namespaces, and deleted files, that the processes hold open
	pins      []string // eBPF programs, maps and links
	repo      []string
	working   []string // staged files, writable layers and exported disks
}

func (i inventory) differs(want inventory) error {
	if reflect.DeepEqual(i, want) {
		return nil
	}
	return fmt.Errorf("left over: %q; missing: %q", i.without(want), want.without(i))
}

func (i inventory) items() []string {
	return slices.Concat(i.processes, i.host, i.handles, i.pins, i.repo, i.working)
}

func (i inventory) without(other inventory) []string {
	items := i.items()
	for _, item := range other.items() {
		if at := slices.Index(items, item); at >= 0 {
			items = slices.Delete(items, at, at+1)
		}
	}
	return items
}

func isSandboxLink(item string) bool {
	return strings.HasPrefix(item, "link veth") || strings.HasPrefix(item, "device ")
}

func isLinkPin(pin string) bool { return strings.Contains(pin, "/links/") }

func takeInventory(t testing.TB, s *server) (i inventory) {
	for _, p := range descendants(t) {
		if p.name == "docker-registry" { // the test's own
			continue
		}
		i.processes = append(i.processes, p.name)
		fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.pid))
		for _, fd := range fds {
			target, _ := os.Readlink(fd)
			if strings.HasPrefix(target, "net:") || strings.HasPrefix(target, "mnt:") || strings.HasSuffix(target, "(deleted)") {
				i.handles = append(i.handles, target)
			}
		}
	}
	slices.Sort(i.processes)
	slices.Sort(i.handles)
	i.host = hostObjects(t, s.home)
	i.pins = filesUnder(s.path("run/bpf"))
	i.repo = filesInUse(s.path("repo"))
	disks, _ := os.ReadDir(s.path("run/fuse"))
	for _, disk := range disks {
		if strings.HasPrefix(disk.Name(), "disk-") {
			i.working = append(i.working, disk.Name())
		}
	}
	vms, _ := os.ReadDir(s.path("run/staging/vms"))
	for _, vm := range vms {
		i.working = append(i.working, vm.Name())
	}
	i.working = slices.Concat(i.working, filesUnder(s.path("work")), filesUnder(s.path("run/staging")), filesUnder(s.path("uploads/partial")))
	return i
}

// filesInUse leaves out of a repository its nodes' own bookkeeping, the teams, the blanks, and what only describes a layer that is there.
func filesInUse(repo string) []string {
	files, blanks := filesUnder(repo), filesOfBlanks(repo)
	return slices.DeleteFunc(slices.Clone(files), func(file string) bool {
		switch kind, name, _ := strings.Cut(file[1:], "/"); kind {
		case "traces":
			return slices.Contains(files, "/layers/"+name)
		case "derived":
			var entry struct{ Layer string }
			data, _ := os.ReadFile(repo + file)
			return json.Unmarshal(data, &entry) == nil && slices.Contains(files, "/layers/"+entry.Layer)
		case "nodes", "pins", "teams", "meta":
			return true
		}
		return file == "/id" || file == "/claims/collected" || slices.Contains(blanks, file)
	})
}

// filesOfBlanks lists what is kept, by design, for each shape that has been used.
func filesOfBlanks(repo string) (files []string) {
	read := func(file string, into any) {
		data, _ := os.ReadFile(repo + file)
		_ = json.Unmarshal(data, into) // what cannot be read stays in the inventory
		files = append(files, file)
	}
	for _, name := range filesUnder(repo + "/blanks") {
		var record struct{ Pointers []struct{ Snapshot string } }
		read("/blanks"+name, &record)
		for _, blank := range record.Pointers {
			var manifest struct{ Memory []string }
			read("/snapshots/"+blank.Snapshot+".json", &manifest)
			files = append(files, "/states/"+blank.Snapshot)
			for _, layer := range manifest.Memory {
				files = append(files, "/layers/"+layer)
			}
		}
	}
	return files
}

func hostObjects(t testing.TB, home string) (objects []string) {
	links, _ := netlink.LinkList() // a list that changes while it is read is read again by the caller
	for _, link := range links {
		objects = append(objects, "link "+link.Type())
	}
	routes, _ := netlink.RouteList(nil, netlink.FAMILY_V4)
	for _, route := range routes {
		objects = append(objects, "route "+route.Dst.String())
	}
	tables, err := new(nftables.Conn).ListTables()
	must(t, err)
	for _, table := range tables {
		objects = append(objects, "table "+table.Name)
	}
	devices, _ := filepath.Glob("/sys/class/ublk-char/*")
	for _, device := range devices {
		objects = append(objects, "device "+device)
	}
	mounts, err := os.ReadFile("/proc/self/mounts")
	must(t, err)
	for line := range strings.Lines(strings.ReplaceAll(string(mounts), `\040`, " ")) {
		if _, rest, ours := strings.Cut(line, home); ours {
			objects = append(objects, "mount "+strings.Fields(rest)[0])
		}
	}
	slices.Sort(objects) // a start after a crash keeps some mounts, and makes others again
	return objects
}

func filesUnder(dir string) (files []string) {
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, strings.TrimPrefix(path, dir))
		}
		return nil
	})
	return files
}

type process struct {
	pid  int
	name string
}

// descendants lists the live processes that this one started, or that those did.
func descendants(t testing.TB) []process {
	entries, err := os.ReadDir("/proc")
	must(t, err)
	children := map[int][]process{}
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		if err != nil {
			continue
		}
		_, rest, _ := strings.Cut(string(stat), "(")
		end := strings.LastIndexByte(rest, ')')
		fields := strings.Fields(rest[end+1:])
		const state, parentPID, threads = 0, 1, 17
		if parent, _ := strconv.Atoi(fields[parentPID]); fields[state] != "Z" || fields[threads] != "1" {
			children[parent] = append(children[parent], process{pid, rest[:end]})
		}
	}
	found := slices.DeleteFunc(children[os.Getpid()], func(p process) bool { return p.name == seaweed.Program }) // every test shares it
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].pid]...)
	}
	return found
}

// kernelStacks tells a guest that has hung from one that waits for the host.
func kernelStacks(processes []process) string {
	var text strings.Builder
	for _, p := range processes {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stack", p.pid))
		for _, thread := range threads {
			stack, _ := os.ReadFile(thread)
			fmt.Fprintf(&text, "%s: %s\n", thread, strings.Join(strings.Fields(strings.ReplaceAll(string(stack), "[<0>]", "")), " "))
		}
	}
	return text.String()
}

// vmms lists the running VMMs.
func vmms(t testing.TB) []process {
	return slices.DeleteFunc(descendants(t), func(p process) bool {
		return p.name != "firecracker" && !strings.HasPrefix(p.name, "qemu")
	})
}
