// Command aenv is the server and its tools.
package main

import (
	"os"

	"agentenv/cli"
)

func main() { os.Exit(cli.Main()) }
