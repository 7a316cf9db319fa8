package vmm

import (
	"errors"
	"strings"
	"testing"
)

func TestAbilities(t *testing.T) {
	const info = "processor\t: 0\nvendor_id\t: GenuineIntel\nflags\t\t: fpu pti sse4_2 avx2 md_clear hypervisor aes\nvmx flags\t: avx512f\n\nflags\t: amx_tile\n"
	host := Abilities{map[string][]string{"firecracker": {"1.16.1"}, "qemu": nil}, describeCPU(info)}
	if want := "GenuineIntel aes avx2 sse4_2"; host.CPU != want {
		t.Fatalf("the CPU is %q, want %q", host.CPU, want)
	}
	for needs, lacks := range map[Needs]string{
		{}:                                  "",
		{"qemu", "7.2", ""}:                 "",
		{"firecracker", "1.16.1", host.CPU}: "",
		{"firecracker", "1.16.1", "GenuineIntel aes"}:          "",
		{"firecracker", "1.17.0", host.CPU}:                    "firecracker 1.17.0",
		{"other", "1", ""}:                                     "other 1",
		{"firecracker", "1.16.1", "GenuineIntel avx2 avx512f"}: "a CPU with avx512f",
		{"firecracker", "1.16.1", "AuthenticAMD aes"}:          "a CPU with AuthenticAMD",
	} {
		err := host.Check(needs)
		if unmet, _ := errors.AsType[*Unmet](err); lacks == "" && err != nil ||
			lacks != "" && (!errors.Is(err, ErrCannotRestore) || unmet.Needs != needs || !strings.HasSuffix(err.Error(), "it lacks "+lacks)) {
			t.Errorf("%+v gave %v, want it to lack %q", needs, err, lacks)
		}
	}
}
