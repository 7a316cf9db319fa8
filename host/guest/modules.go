package guest

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// loadOrder returns the files under dir of the named modules and all that they
// need, each after its dependencies. Modules built into the kernel have none.
func loadOrder(dir string, names []string) ([]string, error) {
	dep, err := os.ReadFile(filepath.Join(dir, "modules.dep"))
	if err != nil {
		return nil, err
	}
	builtin, err := os.ReadFile(filepath.Join(dir, "modules.builtin"))
	if err != nil {
		return nil, err
	}
	// A line of modules.dep is a module and everything it needs, last loaded first.
	needs := map[string][]string{}
	for _, path := range strings.Fields(string(builtin)) {
		needs[moduleName(path)] = nil
	}
	for line := range strings.Lines(string(dep)) {
		if path, rest, ok := strings.Cut(line, ":"); ok {
			needs[moduleName(path)] = append([]string{path}, strings.Fields(rest)...)
		}
	}
	var order []string
	for _, name := range names {
		paths, ok := needs[moduleName(name)]
		if !ok {
			return nil, fmt.Errorf("the guest kernel has no module %q", name)
		}
		for _, path := range slices.Backward(paths) {
			if !slices.Contains(order, path) {
				order = append(order, path)
			}
		}
	}
	return order, nil
}

// moduleName is the name that the kernel knows a module's file by.
func moduleName(path string) string {
	return strings.ReplaceAll(strings.TrimSuffix(filepath.Base(path), ".ko"), "-", "_")
}
