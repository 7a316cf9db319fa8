package hostmem

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"agentenv/internal/testenv"
)

const mib = 1 << 20

// A host of 8000 MiB, of which 5000 are available and 400 of those mapped or dirty.
var meminfo = fmt.Sprintf("MemTotal: %d kB\nMemAvailable: %d kB\nActive(file): %d kB\nInactive(file): %d kB\nDirty: %d kB\nWritebackTmp: 77 kB\nMapped: %d kB\n",
	8000<<10, 5000<<10, 1000<<10, 1000<<10, 100<<10, 300<<10)

func TestRead(t *testing.T) {
	type files = map[string]any // a number is in MiB
	const (
		v2    = "1 1 0:1 / ROOT/cg rw - cgroup2 cgroup2 rw\n"
		swaps = "Filename Type Size Used Priority\n/dev/zram0 partition 4096000 0 100\n/swap file 2048000 1024000 -2\n"
	)
	v2Stat := fmt.Sprintf("file 1\nfile_mapped %d\nfile_dirty %d\ninactive_file %d\nactive_file %d\n", 60*mib, 40*mib, 100*mib, 200*mib)
	for _, c := range []struct {
		name, cgroup, mounts string
		files                files
		want                 Reading // in MiB
	}{
		{name: "no cgroup is mounted", cgroup: "0::/a\n", want: Reading{8000, 3400, "", 4600, 4800}},
		{"no limit", "0::/a\n", v2, files{"cg/a/memory.max": "max\n"}, Reading{8000, 3400, "", 4600, 4800}},
		{
			"an ancestor's limit", "0::/a/b\n", v2,
			files{"cg/a/b/memory.max": "max\n", "cg/a/memory.max": 1000, "cg/a/memory.current": 900, "cg/a/memory.stat": v2Stat},
			Reading{1000, 700, "cg/a", 300, 350},
		},
		{
			"a larger ancestor has less left", "0::/a/b\n", v2,
			files{
				"cg/a/b/memory.high": 1000, "cg/a/b/memory.current": 100, "cg/a/b/memory.stat": "",
				"cg/a/memory.max": 4000, "cg/a/memory.current": 3950, "cg/a/memory.stat": "",
			},
			Reading{1000, 100, "cg/a/b", 50, 50},
		},
		{
			"the host has less left", "0::/\n", v2, files{"cg/memory.max": 7000, "cg/memory.current": 100, "cg/memory.stat": ""},
			Reading{7000, 100, "cg", 4600, 4800},
		},
		{"over its limit", "0::/\n", v2, files{"cg/memory.high": 100, "cg/memory.current": 150, "cg/memory.stat": ""}, Reading{100, 100, "cg", 0, 0}},
		{
			"a v1 container beside v2, under a limit that it cannot see", "4:memory:/docker/x\n0::/\n",
			v2 + "2 1 0:2 /docker/x ROOT/v1 rw - cgroup cgroup rw,memory\n",
			files{
				"v1/memory.limit_in_bytes": "9223372036854771712\n", "v1/memory.usage_in_bytes": 500,
				"v1/memory.stat": fmt.Sprintf("mapped_file 1\nhierarchical_memory_limit %d\ntotal_mapped_file %d\ntotal_active_file %d\n", 600*mib, 20*mib, 50*mib),
			},
			Reading{600, 470, "v1", 130, 140},
		},
		{
			"swap on disk counts, and zram does not", "0::/\n", v2, files{"proc/meminfo": meminfo + "SwapFree: 1 kB\n", "proc/swaps": swaps},
			Reading{8000, 3400, "", 4600, 5300},
		},
		{
			"a cgroup bounds the swap", "0::/\n", v2,
			files{"proc/meminfo": meminfo + "SwapFree: 1 kB\n", "proc/swaps": swaps, "cg/memory.swap.max": 300, "cg/memory.swap.current": 100},
			Reading{8000, 3400, "", 4600, 4900},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			root := t.TempDir()
			base := files{"proc/meminfo": meminfo, "proc/1/cgroup": c.cgroup, "proc/1/mountinfo": strings.ReplaceAll(c.mounts, "ROOT", root)}
			for _, set := range []files{base, c.files} {
				for name, content := range set {
					if n, ok := content.(int); ok {
						content = fmt.Sprintln(n * mib)
					}
					testenv.Must(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o700))
					testenv.Must(t, os.WriteFile(filepath.Join(root, name), []byte(content.(string)), 0o600))
				}
			}
			testenv.Must(t, os.Symlink("1", filepath.Join(root, "proc/self")))
			m, err := open(filepath.Join(root, "proc"))
			testenv.Must(t, err)
			r, err := m.Read()
			testenv.Must(t, err)
			got := Reading{r.Total / mib, r.Used / mib, strings.TrimPrefix(r.Cgroup, root+"/"), r.Available / mib, r.Obtainable / mib}
			if got != c.want {
				t.Fatalf("got %+v, want %+v", got, c.want)
			}
		})
	}
}

func TestOfProcessSeesWhatIsTouched(t *testing.T) {
	memory, err := unix.Mmap(-1, 0, 128*mib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	testenv.Must(t, err)
	defer func() { testenv.Must(t, unix.Munmap(memory)) }()
	before, err := OfProcess(os.Getpid())
	testenv.Must(t, err)
	for i := 0; i < 64*mib; i += 4096 {
		memory[i] = 1
	}
	after, err := OfProcess(os.Getpid())
	testenv.Must(t, err)
	if grown := (after.Written - before.Written) / mib; grown < 56 || grown > 96 || after.Private <= before.Private || after.CPU <= before.CPU || after.Shared == 0 {
		t.Fatalf("64 MiB took it from %+v to %+v", before, after)
	}
}

func BenchmarkRead(b *testing.B) {
	m, err := Open()
	for err == nil && b.Loop() {
		_, err = m.Read()
	}
	testenv.Must(b, err)
}

func BenchmarkOfProcess(b *testing.B) {
	for b.Loop() {
		if _, err := OfProcess(os.Getpid()); err != nil {
			b.Fatal(err)
		}
	}
}
