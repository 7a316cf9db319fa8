// Package version says which build of aenv is running. It knows only what the linker and the
// go command recorded, so it builds everywhere and reads no file.
package version

import (
	"cmp"
	"runtime"
	"runtime/debug"
	"strings"
)

// release is set for a release: -ldflags '-X agentenv/internal/version.release=v1.2.3'.
var release string

// Build describes a program.
type Build struct {
	// Version is the release, or else what Go derived from the checkout's tags, or else "devel".
	Version string `json:"version"`
	// Commit is empty unless the build was in a git checkout, and Modified says that this had changes.
	Commit   string `json:"commit"`
	Modified bool   `json:"modified"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

// This describes the running program.
func This() Build {
	info, _ := debug.ReadBuildInfo()
	return describe(release, cmp.Or(info, new(debug.BuildInfo)))
}

func describe(release string, info *debug.BuildInfo) Build {
	b := Build{
		Version: cmp.Or(release, strings.Trim(info.Main.Version, "()"), "devel"),
		Go:      runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH,
	}
	for _, s := range info.Settings {
		switch s.Key {
		case "vcs.revision":
			b.Commit = s.Value
		case "vcs.modified":
			b.Modified = s.Value == "true"
		}
	}
	return b
}

// String is one line, whose first word is the version.
func (b Build) String() string {
	var about []string
	if b.Commit != "" {
		about = append(about, "commit "+b.Commit[:min(12, len(b.Commit))])
	}
	if b.Modified {
		about = append(about, "modified")
	}
	return b.Version + " (" + strings.Join(append(about, b.Go, b.Platform), ", ") + ")"
}
