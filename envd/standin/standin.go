// Package standin holds the programs that stand in for those an image lacks,
// and knows where a guest has them. None hides a program that the image has, or
// gets later. It has no state.
package standin

import (
	"embed"
	"io/fs"
	"os"
	"path/filepath"

	"agentenv/envd/api"
)

// Converted disks hold links to these paths, so they never change.
const (
	// AppletsDir holds a link to busybox for each of its commands.
	AppletsDir = api.Dir + "/bin"
	// SudoPath is envd itself, setuid. Under this name it runs Sudo.
	SudoPath = api.Dir + "/sudo"
)

// The /etc/profile of Debian and Alpine replaces PATH, and then runs PathScript,
// which takes it back from PathVariable.
const (
	PathVariable   = "AENV_LOGIN_PATH"
	PathScript     = "/etc/profile.d/00-aenv-path.sh"
	PathScriptText = `# Gives a login shell back the PATH that it was started with.
if [ -n "${` + PathVariable + `-}" ]; then export PATH="$` + PathVariable + `"; fi
unset ` + PathVariable + "\n"
)

// RestoresPath reports whether a login shell would run PathScript.
func RestoresPath() bool {
	_, noScript := os.Stat(PathScript)
	_, noProfile := os.Stat("/etc/profile")
	return noScript == nil && noProfile == nil
}

// Search finds the program name in the absolute ones among dirs.
func Search(dirs []string, name string) (string, bool) {
	for _, dir := range dirs {
		if path := filepath.Join(dir, name); filepath.IsAbs(path) && IsProgram(path) {
			return path, true
		}
	}
	return "", false
}

// IsProgram reports whether path leads to a file that somebody may run.
func IsProgram(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
}

//go:embed ready/*.sh
var ready embed.FS

// WriteReadyTools fills dir as api.ReadyTools. The scripts run under bash, and
// find busybox beside it.
func WriteReadyTools(dir, bash string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for _, name := range []string{"curl", "pgrep", "ss"} {
		script, err := fs.ReadFile(ready, "ready/"+name+".sh")
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, name), append([]byte("#!"+bash+"\n"), script...), 0o755); err != nil {
			return err
		}
	}
	return nil
}
