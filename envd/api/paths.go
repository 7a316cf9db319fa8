package api

// What envd brings into a guest lies under /dev, where no build step expects to
// keep or to own anything. Disks hold links to these paths, so they never change.
const (
	// Dir is a tmpfs that holds all of it.
	Dir = "/dev/.aenv"
	// ToolsDir is where the tools drive is mounted.
	ToolsDir = Dir + "/tools"
	// Bash and Busybox are static, so they run whatever the disk holds.
	Bash    = ToolsDir + "/" + ToolsBin + "/bash"
	Busybox = ToolsDir + "/" + ToolsBin + "/busybox"
	// ReadyTools is a directory with stand-ins for the programs that the SDKs' ready
	// commands use, for the end of such a command's PATH.
	ReadyTools = Dir + "/ready"
)
