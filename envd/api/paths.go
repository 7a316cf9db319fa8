package api

// What envd brings into a guest lies under /dev, the one place that no image
// has files in and that no build step expects to keep or to own.
const (
	// Dir is a tmpfs that holds all of it.
	Dir = "/run/aenv"
	// ToolsDir is where the tools drive is mounted.
	ToolsDir = Dir + "/tools"
	// Bash and Busybox are static, so they run whatever the disk holds.
	Bash    = ToolsDir + "/bin/bash"
	Busybox = ToolsDir + "/bin/busybox"
)
