package vmm

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// instructions matches the flags that stand for instructions or saved registers. The kernel's
// other flags come and go with its release and the microcode, and no guest depends on them.
var instructions = regexp.MustCompile(`^(s?sse\w*|pni|avx\w*|amx_\w+|xsave\w*|bmi\d|fma4?|f16c|v?aes|v?pclmulqdq|sha_ni|gfni|adx|abm|popcnt|movbe|` +
	`rdrand|rdseed|rdpid|rdtscp|fsgsbase|clflushopt|clwb|clzero|movdiri|movdir64b|serialize|pku|smap|smep|umip|pcid|invpcid|pdpe1gb|la57)$`)

// HostCPU is this machine's, as Abilities has it.
var HostCPU = sync.OnceValue(func() string {
	info, _ := os.ReadFile("/proc/cpuinfo") // with none, nothing is promised or asked for
	return describeCPU(string(info))
})

func describeCPU(info string) string {
	first, _, _ := strings.Cut(info, "\n\n")
	var words []string
	for line := range strings.Lines(first) {
		switch name, value, _ := strings.Cut(line, ":"); strings.TrimSpace(name) {
		case "vendor_id":
			words = append(words, strings.TrimSpace(value))
		case "flags":
			words = append(words, slices.DeleteFunc(strings.Fields(value), func(flag string) bool { return !instructions.MatchString(flag) })...)
		}
	}
	slices.Sort(words)
	return strings.Join(words, " ")
}
