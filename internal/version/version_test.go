package version

import (
	"runtime"
	"runtime/debug"
	"testing"
)

func TestAReleaseBeatsWhatGoRecorded(t *testing.T) {
	checkout := debug.BuildInfo{Main: debug.Module{Version: "v0.1.0+dirty"}, Settings: []debug.BuildSetting{
		{Key: "vcs.revision", Value: "0123456789abcdef"}, {Key: "vcs.modified", Value: "true"},
	}}
	for _, c := range []struct {
		release string
		info    debug.BuildInfo
		want    string
	}{
		{"", debug.BuildInfo{}, "devel ("},
		{"", debug.BuildInfo{Main: debug.Module{Version: "(devel)"}}, "devel ("},
		{"", checkout, "v0.1.0+dirty (commit 0123456789ab, modified, "},
		{"v2.0.0", checkout, "v2.0.0 (commit 0123456789ab, modified, "},
	} {
		want := c.want + runtime.Version() + ", " + runtime.GOOS + "/" + runtime.GOARCH + ")"
		if got := describe(c.release, &c.info).String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
